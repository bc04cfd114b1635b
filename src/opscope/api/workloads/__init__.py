"""The `comm` commands."""
