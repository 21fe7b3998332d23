"""Submits, finds, requeues and cancels jobs through Slurm's own commands."""
