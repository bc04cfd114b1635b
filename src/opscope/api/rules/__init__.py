"""Running under precision rules."""
