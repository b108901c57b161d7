"""Controllers that are fitted to a log or trained in its model."""
