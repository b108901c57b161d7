"""A file for each algorithm, named as in the settings: its loss and its `make_trainer`."""
