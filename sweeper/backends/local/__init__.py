"""Runs a sweep on this machine, alone or as one of several workers."""
