"""How an update is computed on this machine."""
