"""Prints how far SGLang's log-probabilities are from transformers' in float32: as it is, and with a change.

It runs in SGLang's environment, and needs nothing of the harness. Its arguments are a folder, and the change as JSON.
"""

import json
import sys

import sglang
import torch
from transformers import AutoModelForCausalLM

PROMPT = list(range(3, 103))


def expected(folder, config=None, zeroed=None):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **config or {})
    with torch.no_grad():
        if zeroed:
            model.get_parameter(zeroed).zero_()
        return model(torch.tensor([PROMPT])).logits[0, -1].log_softmax(-1)


if __name__ == "__main__":
    folder, change = sys.argv[1], json.loads(sys.argv[2])
    sides = expected(folder), expected(folder, **change)
    on_cpu = {} if torch.cuda.is_available() else {"device": "cpu", "attention_backend": "torch_native"}
    engine = sglang.Engine(model_path=folder, dtype="float32", max_total_tokens=1024, disable_cuda_graph=True, **on_cpu)
    once = {"temperature": 0, "max_new_tokens": 1}
    reply = engine.generate(input_ids=PROMPT, sampling_params=once, return_logprob=True, top_logprobs_num=20)
    values, tokens, _ = zip(*reply["meta_info"]["output_top_logprobs"][0], strict=True)
    print(json.dumps([float((side[list(tokens)] - torch.tensor(values)).abs().max()) for side in sides]), flush=True)
    engine.shutdown()
