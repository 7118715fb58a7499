"""Writes a fixed copy of a checkpoint or adapter."""
