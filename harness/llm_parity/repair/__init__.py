"""Writes a mended copy of a checkpoint or adapter."""
