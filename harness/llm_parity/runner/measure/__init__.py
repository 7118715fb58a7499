"""Step 2: a capture and the reference give measurements. No engine runs."""
