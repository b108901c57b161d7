"""Several processes that share each update's batch."""
