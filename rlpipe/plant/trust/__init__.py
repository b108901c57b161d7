"""Scoring a policy in the model, and deciding whether that score can be trusted."""
