"""A stored workload as sums and as spans of time, in columns, since it may be huge."""
