"""Holds the places where a sweep can run. It imports nothing, since a machine's set-up loads it before any install."""
