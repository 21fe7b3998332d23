"""Holds the code that runs inside a training process. It imports nothing heavy that the training code has not."""
