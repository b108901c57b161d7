"""Comparing settings over several seeds."""
