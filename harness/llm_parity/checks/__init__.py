"""One file for each check: measurements in, findings out, no I/O."""
