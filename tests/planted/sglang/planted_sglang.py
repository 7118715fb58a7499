"""An SGLang plugin that changes a loaded model's arithmetic. The JSON file PLANTED_FILE is read at every step."""

import functools
import json
import os
from pathlib import Path
from types import SimpleNamespace


def _planted(kind):
    faults = json.loads(Path(os.environ["PLANTED_FILE"]).read_text() or "[]")
    return [fault for fault in faults if fault["kind"] == kind]


def register():
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.model_executor.model_runner import ModelRunner

    forward, flush, scales = ModelRunner.forward, Scheduler.flush_cache, {}

    def faulty_forward(runner, batch, *args, **options):
        if not hasattr(runner, "planted"):
            runner.planted = True
            for name, module in runner.model.named_modules():
                module.register_forward_hook(functools.partial(_scaled, scales, name), prepend=True)
        if _planted("crash"):
            raise KeyError("planted.weight")
        scales.clear()
        scales.update({fault["module"]: fault["by"] for fault in _planted("output_scale")})
        return forward(runner, batch, *args, **options)

    def init_and_feign_graphs(scheduler, *args, **options):
        init(scheduler, *args, **options)
        if _planted("seems_to_have_graphs"):  # A CPU has none. It is never replayed, and the harness does not know.
            runner = scheduler.tp_worker.model_runner
            runner.decode_cuda_graph_runner = SimpleNamespace(can_run_graph=lambda batch: False)

    init, Scheduler.__init__, ModelRunner.forward = Scheduler.__init__, init_and_feign_graphs, faulty_forward
    Scheduler.flush_cache = lambda *args, **options: bool(_planted("cache_kept")) or flush(*args, **options)


def _scaled(scales, name, module, args, output):
    if name in scales:
        return (output[0] * scales[name], *output[1:]) if isinstance(output, tuple) else output * scales[name]
