"""Typed settings, and the reading of a pipeline file."""
