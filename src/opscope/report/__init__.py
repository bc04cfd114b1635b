"""Renderers: they display data and compute nothing."""
