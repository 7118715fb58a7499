"""What the page's own terms mean, in a few words each."""

from llm_parity.records.pooling import POOLING
from llm_parity.records.report import CaseResult

_FORMATS = {
    "as-is": "the checkpoint's own files, untouched",
    "safetensors": "the same tensors, saved again as safetensors",
    "sharded": "the same tensors, split over several files",
    "bin": "the same tensors, in PyTorch's .bin files",
    "lora": "the model with a LoRA adapter: yours if you gave one, or else a random one that only tests the engine",
    "bnb-inflight": "the checkpoint, which the engine quantises to 4 bits as it loads",
    "gguf": "a copy converted to GGUF",
}
_SCENARIOS = {
    "standard": "a workload made for this model: prompts, chats, sampling, the prefix cache, chunks and long prompts",
    "plain": "all prompts in one batch, decoded greedily",
    "long": "one long prompt",
    "chat": "chats, through the chat template",
    "stop": "requests with stop strings and stop tokens",
    "batch": "the prompts together, and then each alone",
    "prefix-cache": "requests that share a prefix, which the engine caches",
    "chunked-prefill": "prompts that the engine reads in pieces",
    "mixed-adapters": "the base model and two adapters in one batch",
    "sampled": "tokens drawn at random, by their probability",
    "compiled": "all prompts in one batch, with the engine's compiler on",
    "prompt-logprobs": "requests for the prompt's own log-probabilities",
    "adapter-reload": "one adapter put in another's place",
    "speculative": "tokens drafted ahead, and then verified",
    "pressure": "requests that come and go in a cache that is too small",
    "multi-turn": "a conversation that holds the engine's own replies",
    "images": "chats with images of several sizes and kinds",
    "weight-reload": "the weights put into an engine that was running on others",
}
_OF_POOLING = {
    "standard": "texts of mixed lengths in one batch, some of them alone, and one at the length limit",
    "plain": "all texts in one batch",
    "compiled": "all texts in one batch, with the engine's compiler on",
}
_LEVELS = {
    "blocks": "each block of each layer was compared, and so were the outputs",
    "layers": "each layer was compared, some or all only as a whole",
    "outputs": "what the engine returns was compared, and no layer",
    "text": "only the generated text was compared",
    "none": "nothing was compared",
}
_CHECKS: dict[str, tuple[str, str | None]] = {
    "checkpoint": ("the files are whole, and agree with each other", None),
    "text": ("both sides make the same tokens of a text, and stop alike", None),
    "scenario": ("the engine took the path that the scenario is for", None),
    "tokens": ("the engine chose the reference's tokens, but for near-ties", "margin_score"),
    "logits": ("its log-probabilities are the reference's", "logprob_score"),
    "layer-logits": ("its hidden state is the reference's after each layer", "depth_score"),
    "layers": ("each block computes what transformers' does from the same input", "block_score"),
    "weights": ("the engine holds what the files have, whether or not those are right", "weight_score"),
    "gibberish": ("its output is finite, and is no noise", None),
    "api": ("the replies of its API are right", None),
    "images": ("the processor, the vision tower and the positions are transformers'", "pixel_levels"),
    "pooling": ("its vectors or scores are the reference's", "pooling_score"),
}
"""What a pass of each says, and its main metric."""
TABLE_LEGEND = (
    "KL ÷ floor and the worst block are errors as multiples of transformers' own in this dtype. "
    "A healthy engine is at about 1."
)
_EAGER = "the engine ran with its compiler off, so this says nothing of compiled mode"
_TEST_ADAPTER = "the model with a random test adapter. It tests the engine, and says nothing of any fine-tune"
_FLOOR = "the error that transformers itself makes in this dtype. A healthy engine is at about 1 times the floor"


def format_meaning(name: str) -> str:
    return _FORMATS.get(name, "a quantised copy of the checkpoint")


def checks_of(case: CaseResult) -> list[list[str]]:
    """Return a row for each check: its name, its state, what it tests, and its score beside the limit."""
    rows = []
    for name, state in case.checks.items():
        meaning, metric = _CHECKS.get(name, ("", None))
        rows.append([name, state, meaning, with_limit(case, metric or "")])
    return rows


def with_limit(case: CaseResult, metric: str) -> str:
    score, limit = case.metrics.get(metric), (case.evidence.limits or {}).get(metric)
    return "" if score is None else f"{score:.3g}" + (f" (limit {limit:.3g})" if limit else "")


def terms_of(case: CaseResult) -> list[tuple[str, str]]:
    scenario = (_OF_POOLING if POOLING in case.checks else _SCENARIOS).get(case.scenario, "a scenario")
    is_seeded = case.format == "lora" and all(checkpoint.role != "adapter" for checkpoint in case.checkpoints)
    terms = [(case.format, _TEST_ADAPTER if is_seeded else format_meaning(case.format)), (case.scenario, scenario)]
    terms.append((f"level: {case.coverage.level}", _LEVELS[case.coverage.level]))
    if case.eager_only and case.coverage.level != "none":
        terms.append(("eager", _EAGER))
    if case.metrics:
        terms.append(("noise floor", _FLOOR))
    if "kl" in case.metrics:
        terms.append(("KL", "how far the two sides' probabilities are apart; 0 where they are equal"))
    return terms
