"""Runs inside the actor that owns a GPU: starts, measures and ends its attempts."""
