"""Plain tables: finding their columns and cutting them into episodes."""
