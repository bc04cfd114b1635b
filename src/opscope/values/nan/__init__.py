"""Finds the op that first made a NaN or an Inf. docs/nan.md has the rules."""
