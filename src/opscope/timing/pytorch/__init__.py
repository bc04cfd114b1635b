"""Records the profile of a PyTorch model."""
