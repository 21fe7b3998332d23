"""Finds the mistakes in a loaded sweep before it runs."""
