"""Defines `sweeper.env`, the environment variables that each run gets."""

Env = dict[str, str]
