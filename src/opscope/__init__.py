"""See what every op of a PyTorch model computed and what it cost."""
