"""Looks for faults that no fixed prompt shows."""
