"""transformers' own `generate` as an engine."""
