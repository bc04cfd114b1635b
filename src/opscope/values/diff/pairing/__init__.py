"""Finds each tensor's counterpart: across names, fused ops, tokens, rounds and shards."""
