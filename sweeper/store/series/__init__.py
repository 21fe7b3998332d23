"""Reads what runs logged, and joins it into curves and final values."""
