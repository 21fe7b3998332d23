"""Implements `sweeper bench`. Each machine gets a small sweep of its own, which a `RoundScheduler` runs."""
