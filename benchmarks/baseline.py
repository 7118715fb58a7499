"""One case without llm-parity: the bare engine, or the usual way, which also runs `generate` in transformers."""

import json
import os
import sys
from pathlib import Path
from typing import Any


def main(case: dict[str, Any], with_transformers: bool) -> None:
    os.environ.update(case["environment"])
    cores = os.sched_getaffinity(0)
    import torch
    from vllm import LLM, SamplingParams
    from vllm.lora.request import LoRARequest

    prompts, adapter, count = case["prompts"], case["adapter"], case["max_tokens"]
    engine = LLM(**case["arguments"])
    engine.generate(
        [{"prompt_token_ids": ids} for ids in prompts],
        SamplingParams(temperature=0, max_tokens=count, logprobs=5, ignore_eos=True),
        lora_request=LoRARequest("adapter", 1, adapter) if adapter else None,
    )
    if with_transformers:
        from peft import PeftModel
        from transformers import AutoModelForCausalLM

        # The engine has pinned this process to its own cores.
        os.sched_setaffinity(0, cores)
        torch.set_num_threads(len(cores))
        model = AutoModelForCausalLM.from_pretrained(case["arguments"]["model"], dtype=case["arguments"]["dtype"])
        model = PeftModel.from_pretrained(model, adapter) if adapter else model
        for ids in prompts:
            settings = {"max_new_tokens": count, "min_new_tokens": count, "do_sample": False, "output_logits": True}
            model.generate(input_ids=torch.tensor([ids], device=model.device), return_dict_in_generate=True, **settings)
    os._exit(0)  # vLLM takes seconds to shut down, which nobody has to wait for.


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()), with_transformers=sys.argv[2] == "usual")
