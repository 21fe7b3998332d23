"""Vast's marketplace: its API, its offers, and renting exactly one of them."""
