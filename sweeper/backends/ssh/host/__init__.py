"""Runs on an SSH host."""
