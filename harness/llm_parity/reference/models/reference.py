"""The reference model with each of a case's adapters, and what can be asked of it."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import groupby

import numpy as np
import torch

from llm_parity.checkpoints.checkpoint import Checkpoint
from llm_parity.checkpoints.skeleton import quietly
from llm_parity.errors import InputError, SetupError, describe
from llm_parity.records.images import ImageChat
from llm_parity.records.workload import Workload
from llm_parity.reference.lengths import bidirectional_setting
from llm_parity.reference.models.batch import Batch, Sequence, batches_of
from llm_parity.reference.models.streamed import StreamedReference
from llm_parity.reference.models.whole import WholeReference
from llm_parity.reference.spec import ReferenceSpec, are_plain_lora

Variant = StreamedReference | WholeReference
Logits = Callable[[np.ndarray], list[torch.Tensor]]
"""For some rows of a batch: the FP32 reference's logits, then the same-dtype reference's."""


@contextlib.contextmanager
def computing() -> Iterator[None]:
    """Compute in full precision without gradients. A failure is the reference's, and no verdict on the engine."""
    precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")  # No TF32.
    try:
        with quietly(), torch.no_grad():
            yield
    except (SetupError, InputError):
        raise
    except Exception as error:
        hint = " Try --reference-device cpu." if isinstance(error, torch.OutOfMemoryError) else ""
        raise SetupError(f"The reference failed: {describe(error)}{hint}") from error
    finally:
        torch.set_float32_matmul_precision(precision)
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()


class Reference:
    def __init__(self, spec: ReferenceSpec, adapters: tuple[Checkpoint | None, ...], same_dtype: bool = True) -> None:
        self.spec, self._adapters, self._same_dtype = spec, adapters, same_dtype
        self._variants: dict[int | None, Variant] = {}

    @property
    def has_layers(self) -> bool:
        return self.spec.layout is not None and are_plain_lora(self._adapters)

    @cached_property
    def bidirectional_setting(self) -> str | None:
        return bidirectional_setting(self.spec.model, self.spec.trust_remote_code)

    def forget_images(self) -> None:
        for variant in self._variants.values():
            for side in variant.sides if isinstance(variant, StreamedReference) else ():
                side.image_features.clear()

    def variant(self, adapter: int | None) -> Variant:
        if adapter not in self._variants:
            kind = StreamedReference if self.has_layers else WholeReference
            with computing():
                chosen = None if adapter is None else self._adapters[adapter]
                self._variants[adapter] = kind(self.spec, chosen, self._same_dtype)
        return self._variants[adapter]

    def batches(self, workload: Workload, sequences: list[Sequence]) -> Iterator[tuple[int | None, Batch]]:
        def adapter_of(sequence: Sequence) -> int:
            adapter = workload.requests[sequence.request].adapter
            return -1 if adapter is None else adapter

        for number, group in groupby(sorted(sequences, key=adapter_of), adapter_of):
            adapter = None if number < 0 else number
            size, members = self.variant(adapter).vocab_size, list(group)
            if not all(sequence.chat for sequence in members) and (name := self.bidirectional_setting):
                raise SetupError(
                    f"This model uses bidirectional attention ({name}), so it is checked on prompts with images only."
                )
            # A token that the reference lacks is a wrong token already. What follows it cannot be compared.
            kept = [_up_to_unknown(sequence, size) for sequence in members]
            yield from ((adapter, batch) for batch in batches_of(kept))

    def continuation(
        self, tokens: list[int], adapter: int | None, count: int, seconds: float, chat: ImageChat | None = None
    ) -> list[int]:
        """Return the FP32 reference's own greedy tokens, as many as the time allows."""
        deadline, every = time.monotonic() + seconds, list(tokens)
        with computing():
            while len(every) < min(len(tokens) + count, self.spec.model.context) and time.monotonic() < deadline:
                logits = self.variant(adapter).run(Batch.of(every, chat), same_dtype=False)
                every.append(int(logits(np.array([len(every) - 1]))[0].argmax()))
        return every[len(tokens) :]


def _up_to_unknown(sequence: Sequence, size: int) -> Sequence:
    end = next((at for at, token in enumerate(sequence.tokens) if token >= size), len(sequence.tokens))
    if end < sequence.prompt_length:
        raise SetupError(f"Token {sequence.tokens[end]} is not among the reference's {size:,} tokens.")
    return replace(sequence, tokens=sequence.tokens[:end])
