"""repro.py for vLLM's Python class."""
