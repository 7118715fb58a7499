"""Writes repro.py, a script that shows a fault without llm-parity. Each engine adds how it is driven."""
