"""Runs one session of a sweep, wherever that is: its controller, claims, search and messages."""
