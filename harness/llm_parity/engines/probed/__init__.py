"""The harness's end of an engine that runs in a worker, with probes inside."""
