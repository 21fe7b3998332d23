"""Runs a sweep with a controller, one Ray actor per GPU, and their child processes. It knows nothing about clouds."""
