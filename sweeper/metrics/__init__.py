"""Reading metrics from what a run prints."""
