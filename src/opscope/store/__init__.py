"""The run folder: writing it and reading it. Only `Run.tensor` imports torch."""
