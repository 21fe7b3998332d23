"""Reads config files and overrides, and composes them as Hydra would."""
