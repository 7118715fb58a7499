"""Writes repro.py for a fault of vLLM's."""
