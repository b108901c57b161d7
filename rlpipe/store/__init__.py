"""Artifacts, checkpoints, locks and the registry."""
