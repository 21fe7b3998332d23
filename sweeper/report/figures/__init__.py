"""Describes the report's figures as data, and draws them."""
