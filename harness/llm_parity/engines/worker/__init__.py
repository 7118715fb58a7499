"""Runs in the engine's environment, as scripts: nothing here may import the harness."""
