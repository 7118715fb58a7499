"""What came back for each request: as many tokens as were asked for, their log-probabilities, and their text."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

from llm_parity.checks.text import Tokenizer
from llm_parity.records.finding import Finding, error, warning
from llm_parity.records.trace import ApiBehaviour, Generated
from llm_parity.records.workload import Request

_PART = "\ufffd"  # How part of a character reads.
_LONGEST_CHARACTER = 4


@dataclass(frozen=True)
class Exchange:
    number: int
    request: Request
    completion: Generated
    tokenizer: Tokenizer
    behaviour: ApiBehaviour

    @property
    def _ids(self) -> list[int]:
        return self.completion.token_ids

    def _decoded(self, count: int) -> str:
        return self.tokenizer.decode_after(list(self.request.token_ids), self._ids[:count], True)

    @property
    def _ends_with_stop_token(self) -> bool:
        return bool(self._ids) and self._ids[-1] in {*self.tokenizer.stop_tokens, self.tokenizer.eos}

    def _is_held_back(self, count: int) -> bool:
        """Return whether the text ends inside a character. An incremental detokenizer then withholds whole tokens."""
        return self._decoded(count).endswith(_PART)

    def _readings(self, ids: list[int]) -> list[str]:
        """Engines differ in whether they show special tokens and a first space. All are right."""
        prompt, decoded = list(self.request.token_ids), []
        for skip in (True, False):
            decoded += [self.tokenizer.decode_after(prompt, ids, skip), self.tokenizer.decode(ids, skip)]
        return decoded

    @cached_property
    def _wholes(self) -> list[str]:
        without_stop_token = self._readings(self._ids[:-1]) if self._ends_with_stop_token else []
        return self._readings(self._ids) + without_stop_token

    @property
    def _without_held_tokens(self) -> list[str]:
        """Return the text that an incremental detokenizer has given out, unless it has met a stop string in it."""
        count = len(self._ids)
        while count and self._is_held_back(count):
            count -= 1
        given = self._readings(self._ids[:count])
        return [text for text in given if not any(stop in text for stop in self.request.task.stop)]

    @cached_property
    def _cuts(self) -> list[str]:
        return [
            whole[: whole.index(stop)] for whole in self._wholes for stop in self.request.task.stop if stop in whole
        ]

    @property
    def _ended_at_a_stop(self) -> bool:
        may_end_at_token = self.request.task.stop_at_eos or not self.behaviour.runs_past_eos
        return bool(self._cuts) or (may_end_at_token and self._ends_with_stop_token)

    @property
    def positions_asked(self) -> int:
        return min(len(self._ids), self.request.max_tokens) if self._ended_at_a_stop else self.request.max_tokens

    def length_findings(self) -> Iterator[Finding]:
        count, asked = len(self._ids), self.request.max_tokens
        if count < self.positions_asked:
            text = f"Request {self.number} stopped after {count} of {asked} tokens, at no stop of any kind."
            yield error("text", "stopped-early", text)
        finishes_character = count < asked + _LONGEST_CHARACTER and self._is_held_back(asked)
        if count > asked and not finishes_character:
            text = f"Request {self.number} asked for {asked} tokens and got more: the engine ignores max_tokens."
            yield error("text", "too-many-tokens", text)

    def _is_part_of_a_character(self, index: int) -> bool:
        """Return whether the token is part of a character. Some servers give no log-probabilities for such a token."""
        return self._is_held_back(index) or self._is_held_back(index + 1)

    def logprob_findings(self) -> Iterator[Finding]:
        top, count = self.completion.top, min(len(self._ids), self.request.max_tokens)
        if self.completion.ids_from_text and self._ended_at_a_stop:
            count = min(count, max(len(self.completion.pieces), count - _LONGEST_CHARACTER))  # A stop is not shown.
        if self._cuts and self.behaviour.drops_stop_logprobs:
            count -= max(len(self.tokenizer.encode(stop)) for stop in self.request.task.stop)
        absent = [at for at in range(count) if not any(top[at : at + 1]) and not self._is_part_of_a_character(at)]
        if absent and self.behaviour.gives_logprobs(self.request.sampling):
            text = f"Request {self.number} asked for log-probabilities, and {len(absent)} of its tokens have none."
            yield error("logits", "logprobs-missing", text)
        served_count, wanted = len(self.completion.prompt_logprobs), len(self.request.token_ids) - 1
        if self.request.task.prompt_logprobs and served_count != wanted:
            text = f"Request {self.number} asked for its prompt's {wanted} log-probabilities, and got {served_count}."
            yield error("logits", "logprobs-missing", text)

    def text_findings(self) -> Iterator[Finding]:
        ends = [token for token in self._ids[:-1] if token in self.tokenizer.stop_tokens]
        if self.request.task.stop_at_eos and ends:
            yield error("text", "stop-token", f"Request {self.number} ran on past the stop token {ends[0]}.")
        if missed := self._missed_stop():
            yield missed
        elif len(self._ids) <= self.request.max_tokens or not self.completion.ids_from_text:
            yield from self._wrong_text()

    def _first_stop(self, matches: Callable[[str, str], bool]) -> tuple[int, str] | None:
        """Return after how many tokens the text given out first matches a stop string, and that string."""
        counts = [n for n in range(1, len(self._ids) + 1) if not self._is_held_back(n)] if self._cuts else []
        return next(
            ((n, stop) for n in counts for stop in self.request.task.stop if matches(self._decoded(n), stop)), None
        )

    def _missed_stop(self) -> Finding | None:
        first = self._first_stop(str.__contains__)
        due = self._first_stop(str.endswith) if self.behaviour.stops_at_token_end else first
        if due and due[0] < len(self._ids):
            return error("text", "stop-string", f"Request {self.number} ran on past its stop string {due[1]!r}.")
        if first and first != due:
            text = f"The engine sees a stop string only at a token's end, so request {self.number} passed {first[1]!r}."
            return warning("text", "stop-string", text)
        return None

    def _wrong_text(self) -> Iterator[Finding]:
        served, right = self.completion.text, (self._cuts or self._wholes) + self._without_held_tokens
        if served is None or self.tokenizer.decode(list(self.request.token_ids[-8:])).endswith(_PART):
            return
        if self.completion.ids_from_text:  # Such servers may drop broken bytes, and may show the stop string.
            served, right = served.replace(_PART, ""), [text.replace(_PART, "") for text in right]
            right += [cut + stop for cut in self._cuts for stop in self.request.task.stop]
        if _settled(served) in map(_settled, right):
            return
        at = next((at for at, (a, b) in enumerate(zip(served, right[0], strict=False)) if a != b), len(right[0]))
        got, wanted = (text[max(0, at - 10) : at + 20] for text in (served, right[0]))
        message = f"The text of request {self.number} has {got!r}, and its tokens decode to {wanted!r}. "
        yield error("text", "decoded-text", f"{message}{self._advice_on_text(served, right)}")

    def _advice_on_text(self, served: str, readings: list[str]) -> str:
        added = [text for token, text in self.tokenizer.added_tokens.items() if token in self._ids]
        around = rf" ?({'|'.join(map(re.escape, added))}) ?"
        closed_up, *right = (_settled(re.sub(around, r"\1", text)) for text in (served, *readings))
        if added and closed_up in right:
            return "It differs in the spaces around added tokens. Try spaces_between_special_tokens=false in a request."
        return "Look at the engine's detokeniser; meanwhile, decode token ids yourself."


def _settled(text: str) -> str:
    """Return the text without the marks for broken bytes.

    Decoders differ in how many marks they put for broken bytes, and in whether they hold back the last ones.
    """
    return re.sub(f"{_PART}+", _PART, text).rstrip(f"{_PART} ")
