"""What a policy sees and does."""
