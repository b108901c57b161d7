"""Logs in, one checked and packed dataset out."""
