"""Prompts and scenarios: what the engine is asked to do."""
