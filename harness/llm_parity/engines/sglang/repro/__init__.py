"""repro.py for SGLang's Python class."""
