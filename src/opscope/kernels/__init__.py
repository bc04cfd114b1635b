"""Checked entry points to the native code, and their equals in torch ops."""
