"""Cases without llm-parity: the bare engine, or the usual way, which also runs `generate` in transformers."""

import gc
import json
import os
import sys
from pathlib import Path
from typing import Any


def run_engine(case: dict[str, Any]) -> None:
    from vllm import LLM, SamplingParams
    from vllm.lora.request import LoRARequest

    engine = LLM(**case["arguments"])
    adapter = LoRARequest("adapter", 1, case["adapter"]) if case["adapter"] else None
    for batch in case["batches"]:
        engine.generate(
            [{"prompt_token_ids": request["token_ids"]} for request in batch],
            [SamplingParams(logprobs=5, **request["sampling"]) for request in batch],
            lora_request=adapter,
        )


def run_transformers(case: dict[str, Any], cores: set[int]) -> None:
    import torch
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    # The engine has pinned this process to its own cores.
    os.sched_setaffinity(0, cores)
    torch.set_num_threads(len(cores))
    model = AutoModelForCausalLM.from_pretrained(case["arguments"]["model"], dtype=case["arguments"]["dtype"])
    model = PeftModel.from_pretrained(model, case["adapter"]) if case["adapter"] else model
    for request in (request for batch in case["batches"] for request in batch):
        count, ids = request["sampling"]["max_tokens"], torch.tensor([request["token_ids"]], device=model.device)
        settings = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False, "output_logits": True}
        model.generate(input_ids=ids, return_dict_in_generate=True, **settings)


def main(cases: list[dict[str, Any]], with_transformers: bool) -> None:
    os.environ.update(cases[0]["environment"])
    cores = os.sched_getaffinity(0)
    for number, case in enumerate(cases):
        if number:
            gc.collect()  # It frees the last engine.
            os.sched_setaffinity(0, cores)
        run_engine(case)
        if with_transformers:
            run_transformers(case, cores)
    os._exit(0)  # vLLM takes seconds to shut down, which nobody has to wait for.


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()), with_transformers=sys.argv[2] == "usual")
