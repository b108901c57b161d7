"""The dynamics that are fitted to a log."""
