"""After the verdict: likely causes, and what a report shows of the measurements."""
