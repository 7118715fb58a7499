"""Runs a matrix of cases and compares it with earlier runs."""
