"""What runs beside a trainer's updates."""
