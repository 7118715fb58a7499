"""A model behind an HTTP API, whatever kind of server that is."""

import contextlib
import re
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from llm_parity.checkpoints.checkpoint import Checkpoint
from llm_parity.checkpoints.find import short_name
from llm_parity.engines.protocol import (
    Deployment,
    EngineFailure,
    Vocabulary,
)
from llm_parity.engines.servers.client import Client, Forbidden, Refused
from llm_parity.engines.servers.dialect import Dialect, Listed
from llm_parity.engines.servers.llama_cpp import LlamaServer
from llm_parity.engines.servers.ollama import Ollama
from llm_parity.engines.servers.openai import OpenAi
from llm_parity.engines.servers.sglang import Sglang
from llm_parity.engines.servers.tgi import Tgi
from llm_parity.engines.servers.vllm_serve import VllmServe
from llm_parity.errors import describe
from llm_parity.records.finding import listing
from llm_parity.records.report import EngineIdentity
from llm_parity.records.trace import Generated, Reload, TextQuery, TextReply
from llm_parity.records.workload import Workload

DIALECTS: tuple[type[Dialect], ...] = (VllmServe, LlamaServer, Tgi, Sglang, Ollama, OpenAi)
_AT_ONCE = 8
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
        on_close: Callable[[], None] = lambda: None,
    ) -> None:
        self._client, self._post_mortem, self._on_close = Client(url, deployment.timeout), post_mortem, on_close
        self.url = url
        self.notes: list[str] = []
        self.reload: Reload | None = None
        with self._reading():
            self._dialect = next(filter(None, (kind.detect(self._client) for kind in DIALECTS)))
            offered = self._dialect.models()
            self._model = self._pick(offered, deployment, served_model)
            self.context = _published_context(self._dialect, self._model, offered)
            self._require_bare_prompts()
        self.behaviour, self.takes_token_ids = self._dialect.behaviour, self._dialect.takes_token_ids
        if not deployment.model.gguf and re.search(r"(?i)q\d_.*\.gguf$", self._model.name):
            self.notes.append("The server's file looks quantised. Give it as MODEL, and the original as --reference.")
        settings = {**settings, "served_model": self._model.name, "assumed_dtype": deployment.dtype}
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

    def _pick(self, offered: list[Listed], deployment: Deployment, wanted: str | None) -> Listed:
        adapter = next(iter(deployment.adapters), None)
        names = listing((model.name for model in offered), 8) or "none"
        if wanted and (named := [model for model in offered if model.name == wanted]):
            return named[0]
        if adapter and self._dialect.takes_unlisted_adapters and not any(model.is_adapter for model in offered):
            self.notes.append(f"The adapter was asked for as {wanted or adapter.source!r} (--served-model).")
            return Listed(wanted or adapter.source, is_adapter=True)
        if not offered and not wanted:
            with contextlib.suppress(Refused):
                self._client.call(f"{self._client.api}/models", must_be_json=False)  # It may want a key.
        if wanted and not offered:
            return Listed(wanted)
        if wanted:
            raise EngineFailure("inconclusive", f"The server has no model {wanted!r}. It lists: {names}.")
        if adapter and (candidates := _matching(offered, adapter) or [model for model in offered if model.is_adapter]):
            if len(candidates) == 1 and candidates[0].name not in (adapter.source, short_name(adapter.source)):
                self.notes.append(
                    f"The adapter is served under the name {candidates[0].name!r}: requests must ask for that."
                )
        else:
            bases = [model for model in offered if not model.is_adapter]
            candidates = _matching(bases, deployment.model) or bases
            if adapter:
                self.notes.append("The server lists no adapter, so its model is checked as if the adapter were merged.")
        if len(candidates) != 1 and len({model.path or model.name for model in candidates}) != 1:
            raise EngineFailure("inconclusive", f"Name the model with --served-model. The server lists: {names}.")
        return candidates[0]

    def generate(self, workload: Workload, vocabulary: Vocabulary) -> list[Generated]:
        completions: dict[int, Generated] = {}
        sent: set[int] = set()

        def complete(index: int) -> Generated:
            time.sleep(workload.requests[index].schedule.arrives_at * _STEP_SECONDS)
            sent.add(index)
            in_flight = len(sent)
            completion = self._dialect.complete(workload.requests[index], self._model, vocabulary)
            sent.remove(index)
            most = workload.requests[index].max_tokens + _KEPT_SURPLUS
            text = completion.text and completion.text[: most * _MOST_CHARACTERS]
            ids, top, pieces = completion.token_ids[:most], completion.top[:most], completion.pieces[:most]
            return replace(completion, token_ids=ids, top=top, pieces=pieces, text=text, in_flight=in_flight)

        pool = ThreadPoolExecutor(_AT_ONCE)
        try:
            with self._reading():
                for indexes in workload.batches():
                    completions.update(zip(indexes, pool.map(complete, indexes), strict=True))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        self.notes += sorted(self._dialect.notes)
        if all(completion.ids_from_text and not completion.pieces for completion in completions.values()):
            self.behaviour = replace(self.behaviour, logprobs="never")
        return [completions[index] for index in range(len(workload.requests))]

    def _answers(self, ask: Callable[[Any, Listed], list[int] | int], items: list[Any]) -> list[Any] | None:
        try:
            return [ask(item, self._model) for item in items]
        except (Refused, Forbidden, KeyError):
            return None  # The server has no such route, or does not count tokens.

    def text(self, query: TextQuery) -> TextReply:
        with self._reading():
            texts = self._answers(self._dialect.tokenise, query.texts)
            return TextReply(texts, self._answers(self._dialect.tokenise_chat, query.whole_chats))

    def close(self) -> None:
        self._client.close()
        self._on_close()


def _published_context(dialect: Dialect, model: Listed, offered: list[Listed]) -> int | None:
    """Return the longest sequence that the server takes. An adapter has that of its base."""
    bases = [base.context for base in offered if model.is_adapter and not base.is_adapter]
    limits = (dialect.context, model.context, *bases)
    return min((limit for limit in limits if type(limit) is int and limit > 0), default=None)


def _matching(offered: list[Listed], checkpoint: Checkpoint) -> list[Listed]:
    exact = [model for model in offered if checkpoint.source in (model.name, model.path)]
    return exact or [model for model in offered if Path(model.name).name == short_name(checkpoint.source)]
