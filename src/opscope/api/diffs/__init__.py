"""`diff` and `compare`."""
