"""Getting a machine from each cloud, and giving it back."""
