"""One identity for an op, one selector, and one tracker that knows which op is running."""
