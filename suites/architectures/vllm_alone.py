"""Prints vLLM's tokens for a prompt with images, and its likeliest next ones, in float32. It uses no harness."""

import json
import os
import sys

from PIL import Image

if __name__ == "__main__":
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM, SamplingParams

    folder, prompt, *paths = sys.argv[1:]
    small = {"kv_cache_memory_bytes": 2**28, "gpu_memory_utilization": 0.2, "skip_mm_profiling": True}
    llm = LLM(folder, dtype="float32", enforce_eager=True, **small)
    request = {"prompt": prompt, "multi_modal_data": {"image": [Image.open(path) for path in paths]}}
    (reply,) = llm.generate(request, SamplingParams(temperature=0, max_tokens=1, logprobs=20))
    top = [(token, item.logprob) for token, item in reply.outputs[0].logprobs[0].items()]
    print(json.dumps([reply.prompt_token_ids, top]), flush=True)
