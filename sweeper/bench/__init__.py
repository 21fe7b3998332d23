"""`sweeper bench`. Each machine gets a small sweep of its own, whose controller follows a `Conductor`."""
