"""The names that the statements of repro.py may use, on vLLM."""
# ruff: noqa: F401

from transformers import AutoProcessor
from vllm import LLM

from llm_parity.engines.vllm.repro.generating import generate, generate_step_by_step, in_batches, lora_request
from llm_parity.engines.vllm.repro.images import answer, image_faults
from llm_parity.engines.vllm.repro.pooling import expected, pooled, pooling_faults
from llm_parity.engines.vllm.repro.text import text_faults
from llm_parity.engines.vllm.repro.weights import weight_faults
