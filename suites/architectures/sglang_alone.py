"""Prints SGLang's likeliest tokens after a prompt, in float32. It runs in SGLang's environment, with no harness."""

import json
import sys

import sglang
import torch

if __name__ == "__main__":
    folder, prompt = sys.argv[1], json.loads(sys.argv[2])
    on_cpu = {} if torch.cuda.is_available() else {"device": "cpu", "attention_backend": "torch_native"}
    engine = sglang.Engine(model_path=folder, dtype="float32", max_total_tokens=1024, disable_cuda_graph=True, **on_cpu)
    once = {"temperature": 0, "max_new_tokens": 1}
    reply = engine.generate(input_ids=prompt, sampling_params=once, return_logprob=True, top_logprobs_num=20)
    print(json.dumps([(token, value) for value, token, _ in reply["meta_info"]["output_top_logprobs"][0]]), flush=True)
    engine.shutdown()
