"""Quantisation: what a config declares, how the files store it, and how values are rounded."""
