"""A file for each algorithm, named as in the settings: its loss, and `make_loss`."""
