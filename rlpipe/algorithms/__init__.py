"""A file for each algorithm: its loss, beside its equations, and its trainer factory."""
