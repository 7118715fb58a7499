"""Engines behind an HTTP API."""
