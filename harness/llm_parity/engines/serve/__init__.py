"""The user's own serve command, started as it is, with the probes inside."""
