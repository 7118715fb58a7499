"""Step 1: a case and an engine give a capture. No reference is loaded."""
