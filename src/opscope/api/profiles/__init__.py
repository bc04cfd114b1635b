"""`profile`, for PyTorch."""
