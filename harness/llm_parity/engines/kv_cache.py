"""How much KV cache an engine gets, and how much of the model's context that holds."""

from llm_parity.engines.protocol import Deployment

_LEAST_BYTES, _MOST_BYTES = 2**28, 2**32
"""A small cache leaves the reference room."""
_MOST_TOKENS = 2**18
_STEP = 1024
_SPARE_TOKENS = 512


def context_that_fits(deployment: Deployment, sequences: int = 1) -> int:
    """Return the context, or else as much of it as the cache holds so many times. The workload always fits."""
    held = _MOST_BYTES // (sequences * _bytes_of_a_token(deployment)) // _STEP * _STEP
    return min(deployment.context, max(held, _rounded_up(deployment.least_length, _STEP)))


def cache_bytes(deployment: Deployment, context: int) -> int:
    """Return a size that holds one whole context, and all requests at once if they are not too many."""
    per_token = _bytes_of_a_token(deployment)
    needed = max(per_token * (context + _SPARE_TOKENS), min(per_token * deployment.total_tokens, _MOST_BYTES))
    return _rounded_up(needed, _LEAST_BYTES)  # So that most workloads can share an engine.


def cache_tokens(deployment: Deployment, context: int) -> int:
    return min(cache_bytes(deployment, context) // _bytes_of_a_token(deployment), max(2 * context, _MOST_TOKENS))


def _rounded_up(value: int, step: int) -> int:
    return -(-value // step) * step


def _bytes_of_a_token(deployment: Deployment) -> int:
    config = deployment.original.text_config
    hidden = config.get("hidden_size") or config.get("n_embd") or 4096
    heads = config.get("num_attention_heads") or 1
    width = (config.get("num_key_value_heads") or heads) * (config.get("head_dim") or hidden // heads)
    layers = config.get("num_hidden_layers") or config.get("n_layer") or 32
    return int(2 * layers * width * (4 if deployment.dtype == "float32" else 2))
