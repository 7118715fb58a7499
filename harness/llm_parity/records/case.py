"""A case: one checkpoint, in one format, on one engine, under one workload."""

from typing import Any

from pydantic import Field

from llm_parity.records.base import Record, stored_only_if_set

DTYPES = ("bfloat16", "float16", "float32")
CHECKS = ("checkpoint", "text", "scenario", "tokens", "logits", "layer-logits", "layers", "weights", "gibberish")


class Prompt(Record):
    """Exactly one of the first three fields is set."""

    prompt: str | None = None
    messages: tuple[dict[str, Any], ...] | None = None
    token_ids: tuple[int, ...] | None = None
    tools: tuple[dict[str, Any], ...] = stored_only_if_set(())
    chat_template_kwargs: dict[str, Any] | None = stored_only_if_set(None)

    @property
    def chat_options(self) -> dict[str, Any]:
        """What goes to the template beside the messages, as OpenAI's API and vLLM name it."""
        options = {"tools": list(self.tools), "chat_template_kwargs": self.chat_template_kwargs}
        return {name: value for name, value in options.items() if value}


class Request(Record):
    token_ids: tuple[int, ...]
    max_tokens: int
    adapter: int | None = None
    """Which of the case's adapters, or None for the base model."""
    batch: int = 0
    """Requests with the same number are sent together; lower numbers go first."""
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0
    stop: tuple[str, ...] = ()
    stop_at_eos: bool = False
    prompt_logprobs: bool = False
    arrives_at: int = stored_only_if_set(0)
    """How many steps the engine has taken on its batch by then."""
    aborted: bool = stored_only_if_set(False)
    """The engine is asked for more than `max_tokens`, and is told to drop the request once it has given those."""
    turn: int = stored_only_if_set(0)
    """How many of the engine's own replies its prompt holds."""
    in_place: bool = stored_only_if_set(False)
    """Its adapter is written over the last such one's files, and loaded again under the same name and number."""


class Workload(Record):
    requests: tuple[Request, ...]
    warm_cache: bool = False
    """The prefix cache is kept from one batch to the next."""
    chunk_tokens: int | None = None
    compiled: bool = False
    one_adapter_name: bool = False
    """Each adapter takes the place of the last, under the same name."""
    adapter_slots: int | None = None
    """How many adapters the engine holds at once. By default, as many as the requests use."""
    cache_tokens: int | None = stored_only_if_set(None)
    """Only so much of the KV cache is left free."""
    speculative: bool = stored_only_if_set(False)
    reloaded: bool = stored_only_if_set(False)
    """The engine starts on other weights, runs the requests, and only then gets the model's."""

    def batches(self) -> list[list[int]]:
        """Request indexes, batch by batch."""
        numbers = sorted({request.batch for request in self.requests})
        return [[index for index, r in enumerate(self.requests) if r.batch == number] for number in numbers]

    @property
    def longest(self) -> int:
        return max(len(request.token_ids) + request.max_tokens for request in self.requests)

    @property
    def adapters(self) -> list[int]:
        return sorted({request.adapter for request in self.requests if request.adapter is not None})


class Case(Record):
    """All that is needed to run a case again."""

    model: str
    revision: str | None = None
    trust_remote_code: bool = False
    format: str = "as-is"
    adapters: tuple[str, ...] = ()
    base: str | None = None
    reference: str | None = None
    reference_format: str | None = None
    reference_device: str | None = None
    engine: str = "vllm"
    engine_python: str | None = None
    engine_args: dict[str, Any] = Field(default_factory=dict)
    engine_env: dict[str, str] = Field(default_factory=dict)
    served_model: str | None = None
    launch: str | None = None
    dtype: str | None = None
    scenario: str = "plain"
    prompts: tuple[Prompt, ...] = ()
    prompts_file: str | None = None
    prompt_notes: tuple[str, ...] = stored_only_if_set(())
    """How the file was read, where that is not plain to see."""
    max_tokens: int = Field(default=32, ge=1)
    require: tuple[str, ...] = ()
    no_install: bool = False
    timeout: float = Field(default=900, gt=0)
    workload: Workload | None = None
    """Given by rerun, bisect and fuzz in place of the scenario's own."""
    name: str | None = None
    """What the case's id calls the model."""
    engine_name: str | None = None
    stand_in_for: str | None = None

    @property
    def ranks(self) -> int:
        return self._parallel_size("tensor")

    @property
    def gpu_count(self) -> int:
        return self.ranks * self._parallel_size("pipeline") * self._parallel_size("data")

    @property
    def is_compiled(self) -> bool:
        asked = self.workload.compiled if self.workload else self.scenario == "compiled"
        return asked or self.engine_args.get("enforce_eager") is False

    def _parallel_size(self, kind: str) -> int:
        size = self.engine_args.get(f"{kind}_parallel_size", 1)
        return size if isinstance(size, int) and size > 0 else 1
