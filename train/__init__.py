"""Trains the networks of the double-descent study. Start reading at `ddd.py`."""
