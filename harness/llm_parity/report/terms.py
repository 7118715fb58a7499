"""What the page's own terms mean, in a few words each."""

from llm_parity.records.pooling import POOLING
from llm_parity.records.report import CaseResult

_FORMATS = {
    "as-is": "the checkpoint's own files, untouched",
    "safetensors": "the same tensors, saved again as safetensors",
    "sharded": "the same tensors, split over several files",
    "bin": "the same tensors, in PyTorch's .bin files",
    "lora": "the model with a LoRA adapter on it",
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
_EAGER = "the engine ran with its compiler off, so this says nothing of compiled mode"
_FLOOR = "the error that transformers itself makes in this dtype. A healthy engine is at about 1 times the floor"


def format_meaning(name: str) -> str:
    return _FORMATS.get(name, "a quantised copy of the checkpoint")


def terms_of(case: CaseResult) -> list[tuple[str, str]]:
    scenario = (_OF_POOLING if POOLING in case.checks else _SCENARIOS).get(case.scenario, "a scenario")
    terms = [(case.format, format_meaning(case.format)), (case.scenario, scenario)]
    terms.append((f"level: {case.coverage.level}", _LEVELS[case.coverage.level]))
    if case.eager_only and case.coverage.level != "none":
        terms.append(("eager", _EAGER))
    if case.metrics:
        terms.append(("noise floor", _FLOOR))
    if "kl" in case.metrics:
        terms.append(("KL", "how far the two sides' probabilities are apart; 0 where they are equal"))
    return terms
