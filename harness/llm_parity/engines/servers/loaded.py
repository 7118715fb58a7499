"""A model behind an HTTP API, whatever kind of server that is."""

import contextlib
import re
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from functools import cached_property
from typing import Any

from llm_parity.engines.protocol import (
    Deployment,
    EngineFailure,
    Vocabulary,
)
from llm_parity.engines.servers import pooling
from llm_parity.engines.servers.api import AT_ONCE, Forcing, Sender
from llm_parity.engines.servers.choosing import choose
from llm_parity.engines.servers.client import Client, Forbidden, Refused
from llm_parity.engines.servers.dialect import Dialect, Listed, Routing
from llm_parity.engines.servers.llama_cpp import LlamaServer
from llm_parity.engines.servers.ollama import Ollama
from llm_parity.engines.servers.openai import OpenAi
from llm_parity.engines.servers.sglang import Sglang
from llm_parity.engines.servers.tgi import Tgi
from llm_parity.engines.servers.vllm_serve import VllmServe
from llm_parity.errors import describe
from llm_parity.records.api import ApiAnswers, ApiRequest
from llm_parity.records.pooling import Pooled
from llm_parity.records.report import EngineIdentity
from llm_parity.records.trace import Generated, Reload, TextQuery, TextReply
from llm_parity.records.workload import Request, Workload

DIALECTS: tuple[type[Dialect], ...] = (VllmServe, LlamaServer, Tgi, Sglang, Ollama, OpenAi)
_STEP_SECONDS = 0.02  # A server does not show its steps, so arrivals go by the clock.
_MOST_FOR_A_LETTER = 4  # A letter is one token in any vocabulary, with at most a space, BOS and EOS around it.
_KEPT_SURPLUS = 8  # Enough tokens to show that a server gave too many.
_MOST_CHARACTERS = 256


class LoadedServer:
    def __init__(
        self,
        url: str,
        deployment: Deployment,
        served_model: str | None,
        settings: dict[str, Any],
        post_mortem: Callable[[], EngineFailure | None] = lambda: None,
        key: str | None = None,
    ) -> None:
        self._client, self._post_mortem = Client(url, deployment.timeout, key), post_mortem
        self.url, self._task = url, deployment.original.task
        self.reload: Reload | None = None
        with self._reading():
            self._dialect = next(filter(None, (kind.detect(self._client) for kind in DIALECTS)))
            offered = self._dialect.models()
            self._chosen = choose(self._dialect, offered, deployment, served_model)
            self._model, self.notes = self._chosen.models[0], list(self._chosen.notes)
            self.context = _published_context(self._dialect, self._model, offered)
            if self._task == "generate":
                self._require_bare_prompts()
        self.behaviour, self.takes_token_ids = self._dialect.behaviour, self._dialect.takes_token_ids
        self.can_truncate = bool(self._dialect.truncating)
        self.serves_base = self._chosen.base is not None
        self.other_adapters = [model.name for model in self._chosen.others]
        self.served_adapters = [model.name for model in self._chosen.models] if deployment.adapters else []
        if not deployment.model.gguf and re.search(r"(?i)q\d_.*\.gguf$", self._model.name):
            self.notes.append("The server's file looks quantised. Give it as MODEL, and the original as --reference.")
        settings = {**settings, "served_model": self._model.name, "assumed_dtype": deployment.dtype}
        if self._chosen.base and (self.served_adapters or self.other_adapters):
            names = {"served_adapters": self.served_adapters, "other_adapters": self.other_adapters}
            settings |= {"served_base": self._chosen.base.name, **names}
        self.identity = EngineIdentity(name=self._dialect.name, version=self._dialect.version, settings=settings)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except EngineFailure as failure:
            raise (self._post_mortem() or failure) from None
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
            message = f"{self._client.url} sent a malformed reply ({describe(error, 200)}). Is it a model server?"
            raise EngineFailure("inconclusive", message) from None

    def _require_bare_prompts(self) -> None:
        count = self._answers(self._dialect.tokenise, ["a"]) if self._dialect.may_wrap_prompts else None
        if count and count[0] > _MOST_FOR_A_LETTER:
            raise EngineFailure(
                "inconclusive",
                f"The server makes {count[0]} tokens of one letter, so it wraps each prompt, as in a chat template. "
                "Serve the model with a completions route that takes the prompt as it is.",
            )

    def generate(self, workload: Workload, vocabulary: Vocabulary) -> list[Generated]:
        return self._generate(workload, vocabulary, new_request_ids(workload))

    def _generate(self, workload: Workload, vocabulary: Vocabulary, request_ids: list[str]) -> list[Generated]:
        completions: dict[int, Generated] = {}
        sent: set[str] = set()

        def complete(
            request: Request, model: Listed, routing: Routing, after: Sequence[Future[Generated]] = ()
        ) -> Generated:
            wait(after)
            time.sleep(request.schedule.arrives_at * _STEP_SECONDS)
            sent.add(routing.request_id)
            in_flight = len(sent)
            completion = self._dialect.complete_as(request, model, vocabulary, routing)
            sent.remove(routing.request_id)
            most = request.max_tokens + _KEPT_SURPLUS
            text = completion.text and completion.text[: most * _MOST_CHARACTERS]
            ids, top, pieces = completion.token_ids[:most], completion.top[:most], completion.pieces[:most]
            return replace(completion, token_ids=ids, top=top, pieces=pieces, text=text, in_flight=in_flight)

        pool, salt = ThreadPoolExecutor(AT_ONCE), uuid.uuid4().hex
        try:
            with self._reading():
                for indexes in workload.batches():
                    salt = salt if workload.warm_cache else uuid.uuid4().hex
                    batch = {index: workload.requests[index] for index in indexes}
                    slots = {index: self._dialect.slot_for(request, salt) for index, request in batch.items()}
                    beside = [
                        pool.submit(complete, request, other, Routing(uuid.uuid4().hex, salt))
                        for request in batch.values()
                        if request.schedule.beside_adapters
                        for other in self._chosen.others
                    ]
                    replies: dict[int, Future[Generated]] = {}
                    for index, request in batch.items():
                        # Each request overwrites its slot's cache, so their order decides what the cache supplies.
                        ahead = [replies[at] for at in replies if slots[at] is not None and slots[at] == slots[index]]
                        model = self._chosen.for_adapter(request.adapter)
                        routing = Routing(request_ids[index], salt, slots[index])
                        replies[index] = pool.submit(complete, request, model, routing, ahead)
                    completions |= {index: reply.result() for index, reply in replies.items()}
                    if refused := next(filter(None, (reply.exception() for reply in beside)), None):
                        raise EngineFailure("inconclusive", f"A request for another of its adapters failed: {refused}")
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        self.notes += sorted(self._dialect.notes)
        if all(completion.ids_from_text and not completion.pieces for completion in completions.values()):
            self.behaviour = replace(self.behaviour, logprobs="never")
        return [completions[index] for index in range(len(workload.requests))]

    def pool(self, workload: Workload) -> list[Pooled]:
        with self._reading():
            return pooling.pool(self._dialect, self._model, self._task, workload)

    @cached_property
    def most_images(self) -> int:
        with self._reading():
            return self._dialect.most_images(self._model)

    def _answers(self, ask: Callable[[Any, Listed], list[int] | int], items: list[Any]) -> list[Any] | None:
        try:
            return [ask(item, self._model) for item in items]
        except (Refused, Forbidden, KeyError):
            return None  # The server has no such route, or does not count tokens.

    def text(self, query: TextQuery) -> TextReply:
        with self._reading():
            texts = self._answers(self._dialect.tokenise, query.texts)
            return TextReply(texts, self._answers(self._dialect.tokenise_chat, query.whole_chats))

    def ask_api(self, requests: tuple[ApiRequest, ...]) -> ApiAnswers:
        return self._ask_api(requests, None)

    def _ask_api(self, requests: tuple[ApiRequest, ...], forcing: Forcing | None) -> ApiAnswers:
        with self._reading():
            replies = Sender(requests, self._dialect, self._chosen.for_adapter, forcing).send_all()
            if any(reply.error for answers in replies for reply in answers.replies) and (end := self._post_mortem()):
                raise end
            return ApiAnswers(replies, self._dialect.sampler, self._dialect.sampling_defaults())

    def close(self) -> None:
        self._client.close()


def new_request_ids(workload: Workload) -> list[str]:
    """Return ids that no other client's request can have."""
    return [uuid.uuid4().hex for _ in workload.requests]


def _published_context(dialect: Dialect, model: Listed, offered: list[Listed]) -> int | None:
    """Return the longest sequence that the server takes. An adapter has that of its base."""
    bases = [base.context for base in offered if model.is_adapter and not base.is_adapter]
    limits = (dialect.context, model.context, *bases)
    return min((limit for limit in limits if type(limit) is int and limit > 0), default=None)
