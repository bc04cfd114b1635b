"""`dump`: recording values."""
