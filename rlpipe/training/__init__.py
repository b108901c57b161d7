"""What every trainer factory shares."""
