"""`inspect`: one table of values, time, precision and traffic."""
