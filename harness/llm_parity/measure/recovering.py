"""Recovers token ids where a server gives only text.

A text can be split into tokens in many ways, and the tokenizer's own way need not be the engine's. So this searches for
the split whose least likely token is likeliest in FP32. If even that split has a wrong token, every split has.
"""

import heapq
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from llm_parity.measure.scoring import TOP
from llm_parity.records.trace import Generated, Piece
from llm_parity.records.workload import Request, Workload
from llm_parity.reference.models.batch import Sequence
from llm_parity.reference.models.reference import Reference, computing
from llm_parity.reference.tokenizer import ReferenceTokenizer

_PLAUSIBLE = 1.0
"""Nats below the FP32 reference's own choice. Splits that are worse than this are not told apart."""
_END = -1
_PART = "\ufffd"  # How part of a character reads.


def with_token_ids(
    reference: Reference, workload: Workload, completions: list[Generated], tokenizer: ReferenceTokenizer
) -> tuple[list[Generated], list[int]]:
    """Return the completions with token ids, and the requests whose tokens could not be told. Those stay empty."""
    asked = {
        at: (workload.requests[at], completion) for at, completion in enumerate(completions) if completion.ids_from_text
    }
    # Likelihood does not tell how a sampled text was split.
    searches = {
        at: _Search(*pair, tokenizer) for at, pair in asked.items() if pair[1].pieces or pair[0].sampling.is_greedy
    }
    with computing():
        while sequences := [sequence for at, search in searches.items() if (sequence := search.next_sequence(at))]:
            for adapter, batch in reference.batches(workload, sequences):
                logits = reference.variant(adapter).run(batch, same_dtype=False)
                for sequence, start, end in zip(batch.sequences, batch.starts, batch.starts[1:], strict=False):
                    rows = logits(np.arange(start + sequence.prompt_length - 1, end))[0]
                    searches[sequence.request].advance(rows.float().nan_to_num(0, 1e4, -1e4).log_softmax(-1).cpu())
    recovered = list(completions)
    for at, search in searches.items():
        if search.best:
            recovered[at] = replace(completions[at], token_ids=list(search.best.ids), top=list(search.best.top))
    return recovered, [at for at in asked if at not in searches or not searches[at].best]


@dataclass(frozen=True)
class _Split:
    ids: tuple[int, ...] = ()
    top: tuple[dict[int, float], ...] = field(default=(), repr=False)
    worst: float = 0.0
    """Its largest margin, up to what is plausible."""
    is_whole: bool = False

    def __lt__(self, other: "_Split") -> bool:
        return (self.worst, not self.is_whole, -len(self.ids)) < (other.worst, not other.is_whole, -len(other.ids))


class _Search:
    """Best first. One pass of the FP32 reference follows a split for as long as it is the one that was guessed."""

    def __init__(self, request: Request, completion: Generated, tokenizer: ReferenceTokenizer) -> None:
        self._request, self._pieces, self._tokenizer = request, completion.pieces, tokenizer
        self._prompt, self._text = list(request.token_ids), (completion.text or "").replace(_PART, "")
        self._open, self._current = [_Split()], _Split()
        self._guess: list[int] = []
        self._passes_left = 2 * request.max_tokens + 8
        self.best: _Split | None = None

    def next_sequence(self, number: int) -> Sequence | None:
        if self._open and self._open[0].is_whole:
            self.best = self._open[0]
        if self.best or not self._open or not self._passes_left:
            return None
        self._passes_left -= 1
        self._current = heapq.heappop(self._open)
        ids = list(self._current.ids)
        self._guess = self._guess_after(ids)
        tokens = [*self._prompt, *[*ids, *self._guess][: self._request.max_tokens]]
        return Sequence(number, tokens, len(self._prompt) + len(ids))

    def advance(self, rows: torch.Tensor) -> None:
        split = self._current
        for row, guessed in zip(rows, [*self._guess, _END], strict=False):
            margins = self._choices(list(split.ids), row, guessed)
            if not margins:
                return
            chosen = min(margins, key=margins.__getitem__)
            if split.worst >= _PLAUSIBLE and guessed in margins and not self._pieces:
                chosen, margins = guessed, {guessed: _PLAUSIBLE}  # It is wrong already, and any split shows that.
            for token, margin in margins.items():
                if token != chosen and (margin < _PLAUSIBLE or token == guessed):
                    heapq.heappush(self._open, self._extended(split, token, margin, row))
            split = self._extended(split, chosen, margins[chosen], row)
            if chosen != guessed or split.is_whole:
                break
        heapq.heappush(self._open, split)

    def _extended(self, split: _Split, token: int, margin: float, row: torch.Tensor) -> _Split:
        worst = max(split.worst, min(margin, _PLAUSIBLE))
        if token == _END:
            return replace(split, worst=worst, is_whole=True)
        ids, top = (*split.ids, token), (*split.top, self._logprobs(list(split.ids), token, row))
        return _Split(ids, top, worst, is_whole=len(ids) > self._request.max_tokens)

    def _choices(self, ids: list[int], row: torch.Tensor, guessed: int) -> dict[int, float]:
        """Return the tokens that may come next, or the end, each with its margin."""
        past_pieces = len(ids) >= len(self._pieces)
        if past_pieces and self._has_ended(ids):
            return {_END: 0.0}
        named = [token for token in self._named(ids) if token < len(row)]
        candidates = named or {*row.topk(min(TOP, len(row))).indices.tolist(), guessed} - {_END}
        fitting = [token for token in candidates if token < len(row) and self._fits([*ids, token])] or named
        best = float(row.max())
        margins = {token: best - float(row[token]) for token in fitting}
        if past_pieces and (self._is_all(ids) or not margins):
            margins[_END] = _PLAUSIBLE  # It stopped for no reason, which a check reports.
        return margins

    def _has_ended(self, ids: list[int]) -> bool:
        if len(ids) >= self._request.max_tokens and (self._pieces or self._is_all(ids)):
            return True
        if ids and ids[-1] in {*self._tokenizer.stop_tokens, self._tokenizer.eos} and self._is_all(ids):
            return True
        if self._is_all(ids) and any(self._text.endswith(stop) for stop in self._request.task.stop):
            return any(reading == self._text for reading in self._readings(ids))
        return any(
            text.startswith(self._text + stop) for text in self._readings(ids) for stop in self._request.task.stop
        )

    def _readings(self, ids: list[int]) -> set[str]:
        """Return the texts that a server may give for these tokens.

        Servers differ in whether they show special tokens, a first space, and parts of characters.
        """
        texts = [self._tokenizer.decode_after(self._prompt, ids, skip) for skip in (True, False)]
        return {text.replace(_PART, "") for text in (*texts, self._tokenizer.decode(ids, True))}

    def _is_all(self, ids: list[int]) -> bool:
        return any(text.rstrip(" ") == self._text.rstrip(" ") for text in self._readings(ids))

    def _fits(self, ids: list[int]) -> bool:
        stopped = [self._text + stop for stop in self._request.task.stop]
        return self._is_all(ids) or any(
            self._text.startswith(text) or any(whole.startswith(text) or text.startswith(whole) for whole in stopped)
            for text in self._readings(ids)
        )

    def _within_character(self, ids: list[int]) -> bool:
        return self._tokenizer.decode_after(self._prompt, ids).endswith(_PART)

    def _piece(self, ids: list[int]) -> Piece | None:
        return self._pieces[len(ids)] if len(ids) < len(self._pieces) else None

    def _named(self, ids: list[int]) -> list[int]:
        """Return the tokens that the server's name for the next one may mean.

        None where that is part of a character.
        """
        piece = self._piece(ids)
        named = self._tokenizer.tokens_reading(piece.text) if piece else []
        if self._within_character(ids) or self._ends_a_stop(ids):
            return []
        return named

    def _ends_a_stop(self, ids: list[int]) -> bool:
        """Return whether a stop string ends here.

        A server may cut the last piece's name where the stop string begins.
        """
        return bool(self._request.task.stop) and len(ids) == len(self._pieces) - 1

    def _logprobs(self, ids: list[int], token: int, row: torch.Tensor) -> dict[int, float]:
        piece = self._piece(ids)
        if piece is None or piece.logprob is None:
            return {}
        if self._request.sampling.temperature:  # Some servers give them after the temperature.
            return {}
        top = {}
        for name, value in () if self._within_character(ids) else piece.top.items():
            # Of tokens that read alike, such as "." and the byte for it, the value tells which is meant.
            misses = {
                token: abs(float(row[token]) - value)
                for token in self._tokenizer.tokens_reading(name)
                if token < len(row)
            }
            if misses and name != piece.text:
                top[min(misses, key=misses.__getitem__)] = value
        return top | {token: piece.logprob}

    def _guess_after(self, ids: list[int]) -> list[int]:
        """Return the server's names where they tell, and else the tokenizer's own split of the rest."""
        guess = list(ids)
        while len(guess) <= self._request.max_tokens:
            if named := self._named(guess):
                guess.append(next((token for token in reversed(named) if self._fits([*guess, token])), named[-1]))
            elif not (rest := self._encoded_rest(guess)):
                break
            else:
                guess += rest[:1] if self._pieces else rest
        return guess[len(ids) : self._request.max_tokens + 1]

    def _encoded_rest(self, ids: list[int]) -> list[int]:
        whole = list(ids)
        while whole and len(ids) - len(whole) < 3 and self._within_character(whole):
            whole.pop()
        shown = max((text for text in self._readings(whole) if self._text.startswith(text)), key=len, default=None)
        if shown is None:
            return []
        # After a line break, since tokenizers treat the start of a text specially.
        for anchor in ("\n", "0", ""):
            before, rest = (
                self._tokenizer.encode(t, special=False) for t in (anchor, anchor + self._text[len(shown) :])
            )
            if rest[: len(before)] == before:
                break
        begun, rest = ids[len(whole) :], rest[len(before) :]
        return rest[len(begun) :] if rest[: len(begun)] == begun else []
