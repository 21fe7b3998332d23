"""Decides which run starts where, and estimates how long a sweep takes. It uses no clock, Ray or disk."""
