"""Measuring candidates beside their rivals, and the gate that judges them."""
