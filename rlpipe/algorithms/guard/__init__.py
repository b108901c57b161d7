"""Fine-tuning that stays near a proven policy."""
