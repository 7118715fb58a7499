"""Bugs from public reports that were listed before the harness ran on any of them."""
