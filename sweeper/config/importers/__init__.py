"""Reading sweeps that were written for something else: Hydra apps, W&B files and command lines."""
