"""The user's own `vllm serve`, started as it is, with the probes inside."""
