"""The truth and the twin: loading them, and running them."""
