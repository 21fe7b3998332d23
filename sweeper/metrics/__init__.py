"""Reads metrics from what a run prints, and from its TensorBoard event files."""
