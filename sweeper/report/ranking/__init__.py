"""Ranks a sweep's configs, and says how far the ranking can be trusted."""
