"""Everything that runs on a rented machine."""
