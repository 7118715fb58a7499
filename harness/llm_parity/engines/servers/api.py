"""Sends a workload's requests to a server's OpenAI routes."""

import re
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

from llm_parity.engines.servers.client import Forbidden, Refused
from llm_parity.engines.servers.dialect import Dialect, Listed, text_of
from llm_parity.engines.servers.replies import chunks_of, reply_in
from llm_parity.records.api import ApiRequest, Replies, Reply, chat_in, next_chat
from llm_parity.system import secrets

AT_ONCE = 8
_ROUNDS = 3
"""A stream that differs from the whole reply is asked for again, since a near-tie may have gone the other way."""
_BROKEN_TEXT = re.compile(r"Failed to parse input|does not match the expected [\w -]+ format")
Forced = dict[str, tuple[int, tuple[int, ...]]]
"""By request id: the length of the prompt, and the tokens to decode after it."""
Forcing = Callable[[Forced], AbstractContextManager[None]]


@dataclass(frozen=True)
class _Sending:
    index: int
    variant: dict[str, Any]
    forced: tuple[int, ...] | None


class Sender:
    def __init__(
        self,
        requests: tuple[ApiRequest, ...],
        dialect: Dialect,
        model_for: Callable[[int | None], Listed],
        forcing: Forcing | None,
    ) -> None:
        self._requests, self._dialect, self._forcing = requests, dialect, forcing
        self._models = [model_for(request.adapter) for request in requests]
        self.answers = [Replies(unsent=dialect.unsent(request)) for request in requests]

    def send_all(self) -> list[Replies]:
        due = [index for index in range(len(self._requests)) if self._is_due(index)]
        self._send_until_forced([index for index in due if not self._requests[index].alone], AT_ONCE)
        self._send_until_forced([index for index in due if self._requests[index].alone], 1)
        for index in due:
            for _ in range(_ROUNDS - 1 if self._streams_differ(index) else 0):
                self._send([_Sending(index, variant, None) for variant in self._requests[index].variants], 1)
            self._ask_for_prompts(index)
        return self.answers

    def _is_due(self, index: int) -> bool:
        request = self._requests[index]
        if lacked := self._dialect.lacked_in(request):
            route = "" if request.is_chat else " in its completions"
            self.answers[index].replies.append(Reply(refusal=f"this kind of server has no {lacked[0]}{route}"))
        return not (request.left_out or lacked)

    def _send_until_forced(self, indexes: list[int], at_once: int) -> None:
        form = 0
        while indexes:
            sendings = []
            for index in indexes:
                request = self._requests[index]
                forced = request.forced[form] if self._forcing and request.forced else None
                sendings += [_Sending(index, variant, forced) for variant in request.variants]
            self._send(sendings, at_once)
            form += 1
            indexes = [index for index in indexes if self._has_another_form(index, form)]

    def _has_another_form(self, index: int, form: int) -> bool:
        last = self.answers[index].replies[-1]
        return form < len(self._requests[index].forced) and last.forced is not None and not last.is_as_forced

    def _send(self, sendings: list[_Sending], at_once: int) -> None:
        names = [uuid.uuid4().hex for _ in sendings]
        lengths = {index: self._prompt_length(index) for index in {one.index for one in sendings if one.forced}}
        sendings = [one if lengths.get(one.index) else replace(one, forced=None) for one in sendings]
        forced = {
            name: (lengths[one.index], one.forced) for name, one in zip(names, sendings, strict=True) if one.forced
        }
        pool = ThreadPoolExecutor(at_once)
        try:
            with self._forcing(forced) if self._forcing and forced else nullcontext():
                for sending, reply in zip(sendings, pool.map(self._reply_to, sendings, names), strict=True):
                    tokens = list(sending.forced) if sending.forced else None
                    reply = replace(
                        reply, variant=sending.variant, forced=tokens, forced_after=lengths.get(sending.index)
                    )
                    self.answers[sending.index].replies.append(reply)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _reply_to(self, sending: _Sending, name: str) -> Reply:
        request, unsent = self._requests[sending.index], self.answers[sending.index].unsent
        stated = {key: value for key, value in (request.body | sending.variant).items() if key not in unsent}
        body = self._dialect.api_body(request, stated, name) | {"model": self._models[sending.index].name}
        if self._dialect.needs_logprobs(request, body):
            reply = self._post(request, self._dialect.asking_logprobs(request.is_chat) | body)
            if not reply.refusal:
                return reply
        return self._post(request, body)

    def _post(self, request: ApiRequest, body: dict[str, Any]) -> Reply:
        client = self._dialect.client
        try:
            content = client.post(f"{client.api}/{'chat/completions' if request.is_chat else 'completions'}", body)
            reply = reply_in(chunks_of(content, bool(body.get("stream"))))
        except Forbidden:
            return Reply(refusal="the server keeps that route closed")
        except Refused as refusal:
            words = _words_of(refusal)
            reply = Reply(error=words) if refusal.status == 500 else Reply(refusal=f"the server refuses it ({words})")
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError):
            return Reply(error="a reply that is not in the form of OpenAI's API")
        if reply.error and _BROKEN_TEXT.search(reply.error):
            return Reply(refusal="llama.cpp gives no answer where it cannot parse the model's own text")
        return replace(reply, error=reply.error and secrets.scrub(reply.error)[:300])

    def _tokenised(self, index: int, chat: dict[str, Any]) -> list[int] | int | str:
        try:
            return self._dialect.tokenise_chat(chat, self._models[index])
        except Refused as refusal:
            return "" if refusal.status == 404 else _words_of(refusal)
        except (Forbidden, KeyError):
            return ""

    def _prompt_length(self, index: int) -> int:
        request = self._requests[index]
        try:
            if request.is_chat:
                ids = self._dialect.tokenise_chat(chat_in(request.body), self._models[index])
            else:
                ids = self._dialect.tokenise(request.body["prompt"], self._models[index])
        except (Refused, Forbidden):
            return 0
        return len(ids) if isinstance(ids, list) else 0

    def _streams_differ(self, index: int) -> bool:
        request, replies = self._requests[index], self.answers[index].replies
        if request.feature == "structured" or any(reply.forced or not reply.choices for reply in replies):
            return False
        seen = {(choice.message.without_ids(), choice.finish) for reply in replies for choice in reply.choices}
        return len(seen) > 1 and any(variant.get("stream") for variant in request.variants)

    def _ask_for_prompts(self, index: int) -> None:
        request, answers = self._requests[index], self.answers[index]
        if (request.feature == "tools" or request.body.get("tools")) and (first := answers.replies[0]).choices:
            answers.prompts.append(first.prompt_ids or first.prompt_tokens or "")
            message = first.choices[0].message
            # A call that max_tokens cut off cannot be sent back: llama.cpp answers with an internal error.
            if (message.calls or message.reasoning) and all(call.is_json for call in message.calls):
                answers.prompts.append(self._tokenised(index, next_chat(request.body, message)))


def _words_of(refusal: Refused) -> str:
    text = secrets.scrub(refusal.reply[:4096].decode(errors="replace"))
    message = re.search(r'"message":\s*"((?:[^"\\]|\\.)*)', text)
    return text_of(message[1].replace('\\"', '"') if message else text)[:240].strip() or f"HTTP {refusal.status}"
