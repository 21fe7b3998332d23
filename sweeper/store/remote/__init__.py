"""Defines the records of work on machines with disks of their own. `store/leases.py` reads and writes them."""
