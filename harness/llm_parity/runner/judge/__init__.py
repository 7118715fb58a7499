"""Step 3: measurements and limits give a result. It needs neither the engine nor the reference's model."""
