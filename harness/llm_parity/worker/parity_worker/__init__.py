"""Drives and probes an engine from inside its environment. It imports nothing of the harness, and needs Python 3.10."""
