"""Real faults of vLLM: some live in the pinned release, and others re-made from their reports."""
