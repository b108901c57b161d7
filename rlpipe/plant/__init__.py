"""A plant that is known from its log alone: its model, its controllers and the judge."""
