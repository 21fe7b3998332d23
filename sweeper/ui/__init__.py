"""Serves the live page: the report's sections, kept up to date from the sweep's folder."""
