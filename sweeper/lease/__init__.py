"""The life of a lease: its budget, and renting, following and releasing its machines."""
