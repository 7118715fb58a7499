"""All that the worker knows of vLLM. What differs between its releases is in `versions`."""
