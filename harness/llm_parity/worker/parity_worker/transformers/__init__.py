"""transformers' `generate` as an engine."""
