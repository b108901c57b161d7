"""How the service protects the plant: unfit readings, oscillation, and a worse record."""
