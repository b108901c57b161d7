"""Offline-to-online reinforcement learning: from a controller's logs to a validated policy."""
