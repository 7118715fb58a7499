"""A case: one checkpoint, in one format, on one engine, under one workload."""

from typing import Any

from pydantic import Field

from llm_parity.records.base import Record, stored_only_if_set
from llm_parity.records.images import images_in
from llm_parity.records.workload import Workload

DEFAULT_ENGINE = "vllm"
DEFAULT_SCENARIO = "standard"
DTYPES = ("bfloat16", "float16", "float32")
CHECKS = ("checkpoint", "text", "scenario", "tokens", "logits", "layer-logits", "layers", "weights", "gibberish")
API_CHECK = "api"
"""A case has it beside those where it sends requests to a server's OpenAI routes."""
INSIDE_CHECKS = ("layer-logits", "layers", "weights")
"""Those that take probes in the engine."""
AVAILABLE = "available"
"""For --require: every check that an engine of this kind can give."""


class Prompt(Record):
    """Exactly one of the first three fields is set."""

    prompt: str | None = None
    messages: tuple[dict[str, Any], ...] | None = None
    token_ids: tuple[int, ...] | None = None
    tools: tuple[dict[str, Any], ...] = stored_only_if_set(())
    chat_template_kwargs: dict[str, Any] | None = stored_only_if_set(None)
    parameters: dict[str, Any] | None = stored_only_if_set(None)
    """Where it comes from a request to OpenAI's API: the rest of that request's body."""
    documents: tuple[str, ...] = stored_only_if_set(())
    """For a reranker, to which `prompt` is the query."""

    @property
    def has_images(self) -> bool:
        return bool(images_in(self.messages or ()))

    @property
    def chat_options(self) -> dict[str, Any]:
        """What goes to the template beside the messages, as OpenAI's API and vLLM name it."""
        options = {"tools": list(self.tools), "chat_template_kwargs": self.chat_template_kwargs}
        return {name: value for name, value in options.items() if value}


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
    engine: str = DEFAULT_ENGINE
    engine_python: str | None = None
    engine_args: dict[str, Any] = Field(default_factory=dict)
    engine_env: dict[str, str] = Field(default_factory=dict)
    served_model: str | None = None
    launch: str | None = None
    launch_folder: str | None = stored_only_if_set(None)
    """Where the command runs, if it names its own files. By default, in the working directory."""
    launch_args: dict[str, Any] | None = stored_only_if_set(None)
    """What the engine's own parser read from the command and its config file, without secrets."""
    dtype: str | None = None
    scenario: str = DEFAULT_SCENARIO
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
    def text_prompts(self) -> tuple[Prompt, ...]:
        return tuple(prompt for prompt in self.prompts if not prompt.has_images)
