"""Sends chats with images, and compares the tokens and log-probabilities with transformers'."""

from typing import Any

import torch
from transformers.image_utils import load_image
from vllm import LLM, SamplingParams

from llm_parity.engines.repro.parts.judging import is_fault


def answer(llm: LLM, request: dict[str, Any]) -> Any:
    sampling = SamplingParams(temperature=0, max_tokens=request["max_tokens"], logprobs=10, ignore_eos=True)
    if request["text"] is None:
        return llm.chat(request["messages"], sampling)[0]
    images = [load_image(url) for url in request["images"]]
    return llm.generate({"prompt": request["text"], "multi_modal_data": {"image": images}}, sampling)[0]


def with_decoded_images(message: dict[str, Any]) -> dict[str, Any]:
    parts = message["content"]
    parts = [{"type": "text", "text": parts}] if isinstance(parts, str) else parts
    decoded = [{"type": "image", "image": load_image(p["image_url"]["url"])} if "image_url" in p else p for p in parts]
    return message | {"content": decoded}


def inputs_for(processor: Any, request: dict[str, Any]) -> Any:
    if request["text"] is None:
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        return processor.apply_chat_template(list(map(with_decoded_images, request["messages"])), **options)
    images = [load_image(url) for url in request["images"]]
    inputs = processor(text=[request["text"]], images=[images], return_tensors="pt")
    inputs.pop("labels", None)
    return inputs


def forced_logprobs(model: Any, inputs: Any, tokens: list[int]) -> torch.Tensor:
    """Have transformers decode the engine's tokens, and return a row for each."""
    start = inputs["input_ids"].shape[1]
    generated = model.generate(
        **inputs.to(model.dtype),
        max_new_tokens=len(tokens),
        do_sample=False,
        eos_token_id=None,
        prefix_allowed_tokens_fn=lambda _, so_far: [tokens[len(so_far) - start]],
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.cat(generated.logits).double().log_softmax(-1)


def image_faults(
    llm: LLM, request: dict[str, Any], processor: Any, models: list[Any], unit: float, limit: float
) -> int:
    """`models` are transformers' in float32, and in the engine's dtype."""
    served, wanted = answer(llm, request), inputs_for(processor, request)["input_ids"][0].tolist()
    if served.prompt_token_ids != wanted:
        print(f"The prompts differ <-- FAULT\nvLLM: {served.prompt_token_ids}\ntransformers: {wanted}")
        return 1
    output, ratios = served.outputs[0], []
    exact, rounded = (forced_logprobs(m, inputs_for(processor, request), list(output.token_ids)) for m in models)
    for step, top in enumerate(output.logprobs):
        logprobs, right = torch.tensor([item.logprob for item in top.values()]), exact[step, list(top)]
        ratios.append((logprobs - right).norm() / ((rounded[step, list(top)] - right).norm() + unit))
    return is_fault("log-probabilities", torch.stack(ratios).mean(), limit)
