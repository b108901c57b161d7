"""Rollouts, fitted Q evaluation, statistics and the gate."""
