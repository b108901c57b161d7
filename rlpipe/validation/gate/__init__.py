"""Deciding whether a candidate may go into service."""
