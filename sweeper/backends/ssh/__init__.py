"""Runs a sweep on machines that the user can reach by SSH."""
