"""repro.py for a fault in what a server's API returns."""
