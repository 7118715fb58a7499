"""The names that the statements of repro.py may use, on SGLang."""
# ruff: noqa: F401

from llm_parity.engines.sglang.repro.driving import EngineWithCalls, RecordingInScheduler, adapter_name, generate
from llm_parity.engines.sglang.repro.requests import complete_on_sglang
from llm_parity.engines.sglang.repro.text import text_faults
