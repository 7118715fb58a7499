"""Searches for what a fault needs."""
