"""A small seeded model of every architecture that vLLM and transformers share."""
