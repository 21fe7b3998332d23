"""Makes figures, a page and tables from a sweep folder. Import modules singly, as the plotting ones are slow."""
