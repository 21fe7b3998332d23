"""Submits, finds, requeues and cancels jobs through Slurm's own commands.

A job asks `squeue` for its time left and requeues itself, so the login node keeps no state but the folder. Slurm's
commands are called directly: submitit sends a pickled function through `srun`, handles the signals itself, and needs
accounting to learn a job's state.
"""
