"""What runs in the engine's environment: scripts, and the package `parity_worker` beside them.

A script's folder goes onto the engine's import path, so every name here starts with `parity_`.
"""
