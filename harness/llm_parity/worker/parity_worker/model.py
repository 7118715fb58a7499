"""What the worker can be asked about a loaded model, whichever engine has it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from .identity import hash_arguments
from .messages import (
    Completion,
    Generate,
    HashArguments,
    Load,
    Loaded,
    Pool,
    Pooled,
    ReloadWeights,
    Request,
    Tokenise,
    Tokenised,
)
from .probes.messages import (
    Answer,
    Failed,
    Finish,
    ProbeCall,
    ProbeReply,
    ProbeWeights,
    StartRecording,
    StartSurvey,
    Survey,
)
from .wire import Call, Result

TOP_LOGPROBS = 20
SHORT_PROMPT = [1, 2, 3]
TOKENS_UNTIL_ABORTED = 16


def all_but_adapter(folder: str, names: list[str]) -> list[str]:
    """Return what a copy leaves out. A trainer's folder also has checkpoints and optimiser states."""
    return [name for name in names if not name.startswith("adapter_")]


def batches_of(call: Generate, forget_prefixes: Callable[[], None]) -> Iterator[dict[int, Request]]:
    """Yield each batch's requests by their index. It starts on an empty cache, unless that is to stay warm."""
    for order, number in enumerate(sorted({request.batch for request in call.requests})):
        if order == 0 or not call.warm_cache:
            forget_prefixes()
        yield {index: request for index, request in enumerate(call.requests) if request.batch == number}


class Model:
    has_workers = False
    """It has processes of its own, which must be shut down."""

    def load(self, call: Load) -> Loaded:
        raise NotImplementedError

    def generate(self, call: Generate) -> list[Completion]:
        raise NotImplementedError

    def pool(self, call: Pool) -> list[Pooled]:
        raise NotImplementedError

    def tokenise(self, call: Tokenise) -> Tokenised:
        raise NotImplementedError

    def reload_weights(self, folder: str) -> None:
        raise NotImplementedError

    def on_ranks(self, call: ProbeCall[Result]) -> list[ProbeReply[Result]]:
        raise NotImplementedError

    def run_one_step(self) -> None:
        raise NotImplementedError

    def activate(self, adapter: int | None) -> None:
        """Put this adapter's weights where the probes find them."""
        raise NotImplementedError

    def shut_down(self) -> None:
        """End what would outlast this process."""

    def answer(self, call: Call[Any]) -> Any:
        match call:
            case HashArguments():
                return hash_arguments(call.arguments)
            case Load():
                return self.load(call)
            case Generate():
                return self.generate(call)
            case Pool():
                return self.pool(call)
            case Tokenise():
                return self.tokenise(call)
            case ReloadWeights():
                return self.reload_weights(call.folder)
            case Survey():
                return self._survey(call)
            case ProbeWeights():
                self.activate(call.adapter)
                return self.on_ranks(call)
            case ProbeCall():
                return self.on_ranks(call)
        raise TypeError(f"the worker takes no {type(call).__name__}")

    def _survey(self, call: Survey) -> list[ProbeReply[Any]]:
        replies = self.on_ranks(StartSurvey(call.taps))
        if any(isinstance(reply, Failed) for reply in replies):
            return replies
        self.run_one_step()
        return self.on_ranks(Finish())

    def tell_ranks(self, call: ProbeCall[Any]) -> None:
        for reply in self.on_ranks(call):
            if isinstance(reply, Failed):
                raise RuntimeError(reply.error)

    def first_answer(self, call: ProbeCall[Result]) -> Result:
        reply = self.on_ranks(call)[0]
        if not isinstance(reply, Answer):
            raise RuntimeError(reply)
        return reply.value

    @contextlib.contextmanager
    def recording(self, start: StartRecording | None) -> Iterator[None]:
        if start:
            self.tell_ranks(start)
        yield
        if start:
            self.tell_ranks(Finish())


class Attached(Model):
    """An engine that someone else started and goes on using. It stands before the engine's own class."""

    def generate(self, call: Generate) -> list[Completion]:
        try:
            return super().generate(call)
        except BaseException:
            with contextlib.suppress(Exception):  # No probe may stay in the engine, also after Ctrl-C.
                self.on_ranks(Finish())
            raise
