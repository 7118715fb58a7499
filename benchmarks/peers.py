"""The rules that other projects use, written from their published descriptions. Each says whether it passes."""

from collections.abc import Callable
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Pair:
    """One request's logits, a row for each generated token."""

    tokens: torch.Tensor
    engine: torch.Tensor
    reference: torch.Tensor
    """The twin's, teacher-forced. Up to a differing token, `generate` gives the same."""

    @property
    def parts_at(self) -> int | None:
        differing = (self.reference.argmax(1) != self.tokens).nonzero()
        return int(differing[0]) if len(differing) else None


def exact_text(pairs: list[Pair]) -> bool:
    return all(pair.parts_at is None for pair in pairs)


def vllm_top_five(pairs: list[Pair]) -> bool:
    return all(
        pair.tokens[at] in pair.reference[at].topk(5).indices
        and pair.reference[at].argmax() in pair.engine[at].topk(5).indices
        for pair in pairs
        if (at := pair.parts_at) is not None
    )


def sglang_logprobs(pairs: list[Pair]) -> bool:
    for pair in pairs:
        shared = slice(None if pair.parts_at is None else pair.parts_at + 1)
        ours, theirs = (logits[shared].log_softmax(-1).topk(5).values for logits in (pair.engine, pair.reference))
        gaps = (ours - theirs).abs().amax(1)
        if not (gaps[0] <= 0.05 and (gaps[1:] <= 0.06).all()):
            return False
    return True


def llama_cpp_nmse(pairs: list[Pair]) -> bool:
    return all((pair.engine[0] - pair.reference[0]).square().mean() / pair.reference[0].var() < 0.01 for pair in pairs)


def nemo_rl_ratio(pairs: list[Pair]) -> bool:
    gaps = [(p.engine.log_softmax(-1) - p.reference.log_softmax(-1)).gather(1, p.tokens[:, None]) for p in pairs]
    return bool(torch.cat(gaps).abs().exp().mean() <= 1.05)


PEERS: dict[str, Callable[[list[Pair]], bool]] = {
    "Exact greedy text": exact_text,
    "vLLM: top 5 at the first difference": vllm_top_five,
    "SGLang: top-5 log-probabilities": sglang_logprobs,
    "llama.cpp: NMSE of the last logits": llama_cpp_nmse,
    "NeMo-RL: mean probability ratio": nemo_rl_ratio,
}
