"""Expands a config's axes into points, and builds a run for each."""
