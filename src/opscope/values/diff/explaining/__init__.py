"""Finds the kernel and the cause behind a difference."""
