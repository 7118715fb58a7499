"""Prints the longest text that SGLang streams, and its whole reply, where a stop string has a split character."""

import json
import sys

import sglang
import torch

if __name__ == "__main__":
    on_cpu = {} if torch.cuda.is_available() else {"device": "cpu", "attention_backend": "torch_native"}
    engine = sglang.Engine(model_path=sys.argv[1], max_total_tokens=1024, disable_cuda_graph=True, **on_cpu)
    request = {"prompt": "Go", "sampling_params": {"temperature": 0, "regex": "to x京京 at once", "stop": "x京京"}}
    streamed = max((chunk["text"] for chunk in engine.generate(**request, stream=True)), key=len)
    print(json.dumps([streamed, engine.generate(**request)["text"]]), flush=True)
    engine.shutdown()
