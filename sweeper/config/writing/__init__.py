"""Writes a sweep back as a config file, for `sweeper export`."""
