"""llama.cpp's server, by its native API."""

import re
from dataclasses import dataclass
from typing import Any, Self

from llm_parity.engines.protocol import EngineFailure, Vocabulary
from llm_parity.engines.servers.client import Client, Refused
from llm_parity.engines.servers.dialect import Chat, Dialect, Listed, Routing, has, logprobs, number, text_of, token_ids
from llm_parity.records.api import NEUTRAL, ApiRequest, SamplerDesign
from llm_parity.records.trace import ApiBehaviour, Generated
from llm_parity.records.workload import Request, shared_length

_BROKEN_TEXT = re.compile(rb"Failed to parse input|does not match the expected [\w -]+ format")
_NO_ANSWER = "llama.cpp gives no answer where its own text is not valid UTF-8"
_SEEDS = 8
_LEAST_CACHED = 32  # Requests for one slot run in turn, which a few shared tokens are not worth.
_SAMPLERS = ("temperature", "top_k", "top_p", "min_p")
_OWN_NAMES = {"repetition_penalty": "repeat_penalty"}


@dataclass(frozen=True)
class _Slot:
    """What a slot's KV cache holds."""

    salt: str
    first_batch: int
    """That of the request which began with an empty cache."""
    tokens: tuple[int, ...]


class LlamaServer(Dialect):
    name = "llama.cpp"
    takes_token_ids = True
    behaviour = ApiBehaviour(drops_stop_logprobs=True)
    sampler = SamplerDesign(
        (("temperature-last", "recent-tokens"),),
        {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05},
        has_extras=True,
    )
    lacks, may_lack = ("structured_outputs", "min_tokens"), ()

    def __init__(
        self, client: Client, version: object = None, own_model: object = None, context: object = None
    ) -> None:
        super().__init__(client, version, own_model, context)
        self._slots: dict[int, _Slot] = {}

    @classmethod
    def detect(cls, client: Client) -> Self | None:
        props = client.optional("/props")
        if not has(props, "default_generation_settings"):
            return None
        return cls(
            client, props.get("build_info"), props.get("model_path"), props["default_generation_settings"].get("n_ctx")
        )

    def complete_as(self, request: Request, model: Listed, vocabulary: Vocabulary, routing: Routing) -> Generated:
        """Run a request.

        llama.cpp gives no answer where its own text is not valid UTF-8. Such a request is asked in another way.
        """
        if completion := self._ask(request, model, routing.salt, routing.slot):
            return completion
        if request.sampling.is_greedy:
            self.notes.add(f"{_NO_ANSWER}, so some requests were run a token at a time.")
            return self._token_by_token(request, model, vocabulary)
        self.notes.add(f"{_NO_ANSWER}, so some requests were drawn again with another seed.")
        for retry in range(1, _SEEDS):
            reseeded = request.sampling.but(seed=request.sampling.seed + 1000 * retry)
            if completion := self._ask(request.with_task(sampling=reseeded), model):
                return completion
        raise EngineFailure("inconclusive", f"{_NO_ANSWER}, as it was with {_SEEDS} seeds. Use other prompts.")

    def _token_by_token(self, request: Request, model: Listed, vocabulary: Vocabulary) -> Generated:
        """Decode greedily, one request for each token.

        Where the next token is half a character, a letter is forced, and the probabilities still show the token.
        """
        letter = [[vocabulary.encode("a", special=False)[-1], 1000]]
        ids: list[int] = []
        top: list[dict[int, float]] = []
        while len(ids) < request.max_tokens:
            step = request.with_prompt((*request.token_ids, *ids)).with_task(max_tokens=1, stop=())
            completion = self._ask(step, model)
            if completion is not None and completion.finish == "stop":
                return Generated([*ids, *completion.token_ids], None, [*top, *completion.top], "stop")
            if completion is None or not completion.top[0]:
                completion = self._ask(step, model, logit_bias=letter)
            if completion is None:
                raise EngineFailure("inconclusive", f"{_NO_ANSWER}, even with a letter forced. Use other prompts.")
            top.append(completion.top[0])
            ids.append(max(top[-1], key=top[-1].__getitem__))
            if any(stop in vocabulary.decode(ids) for stop in request.task.stop):
                return Generated(ids, None, top, "stop")
        return Generated(ids, None, top, "length")

    def slot_for(self, request: Request, salt: str) -> int | None:
        """llama.cpp has no `cache_salt`, so its cache is used only in a slot that an earlier batch has filled."""
        shared = {
            number: shared_length(slot.tokens, request.token_ids)
            for number, slot in self._slots.copy().items()
            if slot.salt == salt and slot.first_batch < request.schedule.batch
        }
        if max(shared.values(), default=0) < _LEAST_CACHED:
            return None
        return max(shared, key=shared.__getitem__)

    def _ask(
        self, request: Request, model: Listed, salt: str = "", slot: int | None = None, **more: object
    ) -> Generated | None:
        first_batch = request.schedule.batch if slot is None else self._slots[slot].first_batch
        body = {
            "model": model.name,
            "prompt": list(request.token_ids),
            "n_predict": request.max_tokens,
            # Its own order cuts the nucleus before the temperature applies.
            "samplers": [name for name in _SAMPLERS if name in request.sampling.parameters],
            **request.sampling.parameters,
            "stop": list(request.task.stop),
            "n_probs": 20,
            "return_tokens": True,
            **({"cache_prompt": False} if slot is None else {"id_slot": slot}),
        }
        # ignore_eos is not sent: llama.cpp meets it by banning the token, which changes what is greedy.
        try:
            reply = self.client.call("/completion", body | more, final=_BROKEN_TEXT)
        except Refused as refusal:
            if _BROKEN_TEXT.search(refusal.reply):
                return None
            raise
        ids, steps = token_ids(reply["tokens"]), list(reply.get("completion_probabilities") or [])
        top = []
        for token in ids:
            # It gives no probabilities for a token that ends in the middle of a character.
            candidates = steps.pop(0)["top_logprobs"] if steps and steps[0]["id"] == token else []
            top.append(logprobs((item["id"], item["logprob"]) for item in candidates))
        finish = "length" if reply.get("stop_type") == "limit" else "stop"
        if "id_slot" in reply:
            self._slots[int(reply["id_slot"])] = _Slot(salt, first_batch, (*request.token_ids, *ids))
        cached = (reply.get("timings") or {}).get("cache_n")
        return Generated(ids, text_of(reply["content"]), top, finish, None if cached is None else int(cached))

    def api_body(self, request: ApiRequest, body: dict[str, Any], name: str) -> dict[str, Any]:
        names = {} if request.feature == "replay" else _OWN_NAMES
        own = {names.get(key, key): value for key, value in super().api_body(request, body, name).items()}
        return {"cache_prompt": False} | own

    def sampling_defaults(self) -> dict[str, float] | None:
        published = self.client.call("/props")["default_generation_settings"].get("params") or {}
        values = {name: published.get(_OWN_NAMES.get(name, name)) for name in NEUTRAL}
        return None if None in values.values() else {name: round(number(value), 5) for name, value in values.items()}

    def tokenise(self, text: str, model: Listed) -> list[int] | int:
        body = {"model": model.name, "content": text, "add_special": True}
        return token_ids(self.client.call("/tokenize", body)["tokens"])

    def tokenise_chat(self, chat: Chat, model: Listed) -> list[int] | int:
        return self.tokenise(self.client.call("/apply-template", {"model": model.name, **chat})["prompt"], model)
