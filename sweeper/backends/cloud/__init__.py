"""Runs a sweep on rented machines: one lease, or a fleet."""
