"""Compares the layers of a compiled engine, through its KV cache and its final hidden state."""
