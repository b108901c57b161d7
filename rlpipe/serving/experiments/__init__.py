"""Probes and trials: what a person starts, and the service carries out on the plant."""
