"""The diff: pairs two runs' tensors, measures them, and names the first op at fault."""
