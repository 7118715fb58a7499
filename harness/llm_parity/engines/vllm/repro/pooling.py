"""Asks for embeddings or scores, and compares them with sentence-transformers'."""

from typing import Any

import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from vllm import LLM

from llm_parity.engines.repro.parts.judging import is_fault


def pooled(llm: LLM, task: str, inputs: list[Any]) -> torch.Tensor:
    options = {"tokenization_kwargs": {"truncate_prompt_tokens": -1}}
    if task == "score":
        queries, texts = map(list, zip(*inputs, strict=True))
        return torch.tensor([[output.outputs.score] for output in llm.score(queries, texts, **options)])
    return torch.stack([output.outputs.data for output in llm.encode(inputs, pooling_task=task, **options)]).float()


def expected(model: str, task: str, inputs: list[Any], dtype: torch.dtype, **options: Any) -> torch.Tensor:
    options |= {"device": "cpu", "model_kwargs": {"dtype": dtype, "use_kernels": False}}
    if task == "embed":
        return SentenceTransformer(model, **options).encode(inputs, convert_to_tensor=True).float()
    scores = CrossEncoder(model, **options).predict(inputs, apply_softmax=task == "classify", convert_to_tensor=True)
    return scores.float().reshape(len(inputs), -1)


def pooling_faults(served: torch.Tensor, exact: torch.Tensor, rounded: torch.Tensor, unit: float, limit: float) -> int:
    if served.shape != exact.shape:
        print(f"vLLM gives {served.shape[1]} values, and sentence-transformers {exact.shape[1]} <-- FAULT")
        return 1
    noise = (rounded - exact).norm(dim=1) + unit * exact.norm(dim=1)
    return sum(is_fault("the output", ratio, limit) for ratio in (served - exact).norm(dim=1) / noise)
