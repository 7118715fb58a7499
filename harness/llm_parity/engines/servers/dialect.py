"""What the client of each kind of server provides."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from llm_parity.engines.protocol import Vocabulary
from llm_parity.engines.servers.client import Client
from llm_parity.records.api import BEYOND_OPENAI, NEUTRAL, ApiRequest, Convention, SamplerDesign
from llm_parity.records.trace import ApiBehaviour, Generated
from llm_parity.records.workload import Request

Chat = dict[str, Any]
"""Its messages, and any tools and arguments for the template."""
SGLANG_CONVENTIONS: tuple[Convention, ...] = (
    "top-p-first",
    "generated-tokens",
    "repetition-penalty-last",
    "logit-bias-last",
)
"""A server that is not recognised may be SGLang behind a proxy."""


@dataclass(frozen=True)
class Listed:
    """A model that a server offers."""

    name: str
    path: str | None = None
    is_adapter: bool = False
    context: object = field(default=None, compare=False)


@dataclass(frozen=True)
class Routing:
    """What a request is sent with, where the API has it."""

    request_id: str
    salt: str
    """Keeps it apart from the cached prefixes of any other salt."""
    slot: int | None = None


class Dialect:
    name: ClassVar[str]
    takes_unlisted_adapters: ClassVar[bool] = False
    """Its list of models may leave adapters out."""
    behaviour: ClassVar[ApiBehaviour] = ApiBehaviour()
    may_wrap_prompts: ClassVar[bool] = False
    """Some servers of this kind put every prompt into a chat template."""
    takes_token_ids: ClassVar[bool] = False
    sampler: ClassVar[SamplerDesign] = SamplerDesign(
        (
            ("min-p-first",),
            ("temperature-last",),
            ("recent-tokens",),
            ("temperature-last", "recent-tokens"),
            SGLANG_CONVENTIONS,
        )
    )
    lacks: ClassVar[tuple[str, ...]] = ("structured_outputs",)
    """Parameters that its OpenAI routes do not have."""
    lacks_in_completions: ClassVar[tuple[str, ...]] = ("response_format",)
    """OpenAI has it for chats alone."""
    may_lack: ClassVar[tuple[str, ...]] = BEYOND_OPENAI
    truncating: ClassVar[dict[str, Any]] = {}
    """What asks it to cut a text to the model's limit."""

    def __init__(
        self, client: Client, version: object = None, own_model: object = None, context: object = None
    ) -> None:
        self.context = context
        """The longest sequence that it takes, where it publishes that apart from its list of models."""
        self.client, self.version = client, str(version or "unknown")
        self._own_model = own_model
        self.notes: set[str] = set()
        self.top_logprobs = 5
        self.may_crash = False
        """It is the harness's own, and no one else depends on it."""

    @classmethod
    def detect(cls, client: Client) -> Self | None:
        raise NotImplementedError

    def complete(self, request: Request, model: Listed, vocabulary: Vocabulary) -> Generated:
        raise NotImplementedError

    def complete_as(self, request: Request, model: Listed, vocabulary: Vocabulary, routing: Routing) -> Generated:
        return self.complete(request, model, vocabulary)

    def slot_for(self, request: Request, salt: str) -> int | None:
        """Return the slot that has the request's prefix, if the server caches by slot."""
        return None

    def most_images(self, model: Listed) -> int:
        """Return how many a prompt may have, up to two. Only a server that shows a chat's tokens gets any."""
        return 0

    def lacked_in(self, request: ApiRequest) -> list[str]:
        """Return the parameters of a request of ours that this route does not have."""
        lacks = self.lacks if request.is_chat else (*self.lacks, *self.lacks_in_completions)
        return [name for name in lacks if name in request.body and request.feature != "replay"]

    def unsent(self, request: ApiRequest) -> list[str]:
        """A user's request goes as it is. Ours do not switch off what the server may not know."""
        names = () if request.feature == "replay" else self.may_lack
        return [name for name in names if name in NEUTRAL and request.body.get(name) == NEUTRAL[name]]

    def api_body(self, request: ApiRequest, body: dict[str, Any], name: str) -> dict[str, Any]:
        """Return the body for its OpenAI routes, with what makes it show its tokens. `name` is the request's id."""
        return body if request.feature == "replay" else {key: body[key] for key in body if key != "stream_interval"}

    def needs_logprobs(self, request: ApiRequest, body: dict[str, Any]) -> bool:
        """Return whether to ask for them: to judge the sampling, or to see what the model wrote before a parser did."""
        if body.get("stream") and (body.get("tools") or request.feature == "tools"):
            return False  # llama.cpp refuses that.
        return request.feature in ("sampling", "replay") or (
            request.feature == "tools" and "return_token_ids" not in body
        )

    def asking_logprobs(self, is_chat: bool) -> dict[str, Any]:
        return {"logprobs": True, "top_logprobs": self.top_logprobs} if is_chat else {"logprobs": self.top_logprobs}

    def sampling_defaults(self) -> dict[str, float] | None:
        """Return those that it publishes."""
        return None

    def tokenise(self, text: str, model: Listed) -> list[int] | int:
        raise NotImplementedError

    def tokenise_chat(self, chat: Chat, model: Listed) -> list[int] | int:
        """Return the chat's token ids, or their number.

        Every OpenAI-compatible server tells how many tokens it made.
        """
        body = {"model": model.name, **chat, "max_tokens": 1}
        return int(self.client.call(f"{self.client.api}/chat/completions", body)["usage"]["prompt_tokens"])

    def models(self) -> list[Listed]:
        offered = offered_models(self.client)
        listed = [
            Listed(
                str(item["id"]), text_of(item.get("root") or "") or None, bool(item.get("parent")), _context_of(item)
            )
            for item in offered
        ]
        return listed or ([Listed(str(self._own_model))] if self._own_model else [])


def _context_of(model: dict[str, Any]) -> object:
    names = ("max_model_len", "context_length", "context_window", "max_context_length")
    return next(filter(None, map(model.get, names)), None)


def offered_models(client: Client) -> list[dict[str, Any]]:
    """Return the listed models, and find where OpenAI's routes are: a provider's base URL need not end in /v1."""
    for api in ("/v1", ""):
        reply = client.optional(f"{api}/models")
        offered = reply.get("data") if isinstance(reply, dict) else reply
        if isinstance(offered, list) and all(has(item, "id") for item in offered):
            client.api = api
            return offered
    return []


def text_of(value: object) -> str:
    """Return it as valid text. JSON may hold half a character, which no file can."""
    return str(value).encode(errors="replace").decode()


def number(value: Any) -> float:
    """Return it as a float. JSON has no NaN, so servers send null for one."""
    return float("nan") if value is None else float(value)


def has(reply: object, *keys: str) -> bool:
    return isinstance(reply, dict) and all(key in reply for key in keys)


def token_ids(values: Any) -> list[int]:
    ids = list(values)
    if not all(type(token) is int and 0 <= token < 2**31 for token in ids):
        raise ValueError("a token id is not a whole number in range")
    return ids


def logprobs(pairs: Any) -> dict[int, float]:
    by_token = {token: number(value) for token, value in pairs}
    return dict(zip(token_ids(by_token), by_token.values(), strict=True))


def prompt_text(request: Request, vocabulary: Vocabulary) -> str:
    """Return the text that gives the request's ids, for a server that adds BOS itself."""
    ids = list(request.token_ids)
    bare = vocabulary.decode(ids[1:])
    return bare if vocabulary.encode(bare) == ids else vocabulary.decode(ids)
