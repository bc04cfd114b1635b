"""The sections of workloads, predictions and plans."""
