"""The user's code: its files, its imports, its version and its requirements."""
