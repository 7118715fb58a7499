"""`sglang.Engine`, with a way in for the probes. Importing this imports SGLang."""

from sglang.srt.entrypoints.engine import Engine

from .ranks import run_scheduler_with_probes


class SglangEngine(Engine):
    """It takes the same arguments, and does nothing else until llm-parity calls it."""

    run_scheduler_process_func = staticmethod(run_scheduler_with_probes)
