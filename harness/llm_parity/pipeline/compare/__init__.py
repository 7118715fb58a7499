"""`parity compare`: one checkpoint on two engines."""
