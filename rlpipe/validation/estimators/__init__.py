"""Scoring a policy from the log alone."""
