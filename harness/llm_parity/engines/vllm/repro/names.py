"""The names that the statements of repro.py may use, on vLLM."""
# ruff: noqa: F401

from vllm import LLM

from llm_parity.engines.vllm.repro.generating import generate, generate_step_by_step, in_batches, lora_request
from llm_parity.engines.vllm.repro.text import text_faults
from llm_parity.engines.vllm.repro.weights import weight_faults
