"""Proposes and prunes runs. It works on numbers alone, and keeps nothing that a sweep folder cannot rebuild."""
