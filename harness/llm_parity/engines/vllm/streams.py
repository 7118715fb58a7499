"""Where vLLM's residual stream means something else than transformers', and nothing in its modules shows it."""

from llm_parity.engines.protocol import Deployment


def why_streams_differ(deployment: Deployment) -> str | None:
    config = deployment.model.config.get("text_config") or deployment.model.config
    is_scaled = "kv_lora_rank" in config and config.get("routed_scaling_factor") not in (None, 1)
    if is_scaled and deployment.dtype == "float16":
        return "in float16, vLLM scales this model's residual stream down so that it does not overflow"
    return None
