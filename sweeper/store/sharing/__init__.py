"""Holds the records through which several workers share a sweep."""
