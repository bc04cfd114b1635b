"""Profiling, dumping and comparing llama.cpp."""
