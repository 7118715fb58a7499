"""An embedder, reranker or classifier as sentence-transformers or transformers runs it, around one side's model."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch

from llm_parity.checkpoints.checkpoint import Checkpoint
from llm_parity.checkpoints.tasks import has_pooling
from llm_parity.errors import InputError
from llm_parity.records.pooling import PoolingRequest
from llm_parity.reference.models.layerwise import LayerwiseModel
from llm_parity.reference.models.wrapping import wrapped

_MODES = {
    "mean": "the mean of the tokens",
    "cls": "the first token",
    "lasttoken": "the last token",
    "max": "each element's maximum over the tokens",
    "weightedmean": "a mean weighted by position",
    "mean_sqrt_len_tokens": "the sum over the root of the length",
}
_ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "no activation": lambda logits: logits,
    "a sigmoid": torch.sigmoid,
    "a softmax": lambda logits: logits.softmax(-1),
    "a tanh": torch.tanh,
}
NORMALISES = "normalises the vector, which the checkpoint does not"
_NO_TYPES = "gives the query and the text the same type id"
_NO_POOLER = "leaves out the pooler, the dense layer before the classifier"
Claims = tuple[str, ...]
"""What an engine does otherwise than the checkpoint says."""


@dataclass(frozen=True)
class PoolingRun:
    token_ids: list[int]
    token_types: list[int] | None
    output: torch.Tensor
    otherwise: dict[Claims, torch.Tensor]
    """What the output would be with other steps after the model."""


class PoolingModel:
    def __init__(self, model: Checkpoint, side: LayerwiseModel, trust_remote_code: bool) -> None:
        from sentence_transformers import CrossEncoder, SentenceTransformer
        from sentence_transformers.base.modules import Transformer

        self._side, self._task = side, model.task
        self.is_pooling_stated = model.task != "embed" or has_pooling(model.folder)
        _require_plain_activation(model, trust_remote_code)
        kind = SentenceTransformer if model.task == "embed" else CrossEncoder
        # It gets the side's model, which has the engine's weights and arithmetic, and so is not to load or cast one.
        # It also rewrites the config, which the next case must find as it was.
        with (
            mock.patch.object(Transformer, "_load_model", return_value=side.model),
            mock.patch.object(side.model, "_apply", return_value=side.model),
            mock.patch.object(side.model, "config", copy.deepcopy(side.model.config)),
        ):
            self._pipeline = kind(
                str(model.folder), device=str(side.device), trust_remote_code=trust_remote_code, local_files_only=True
            )
        self._later = [module.to(side.dtype) for module in list(self._pipeline)[1:]]
        if model.task == "classify":  # As transformers' pipeline has it.
            is_multi_label = side.model.config.problem_type == "multi_label_classification"
            activation = torch.nn.Sigmoid() if is_multi_label else torch.nn.Softmax(-1)
            is_regression = side.model.config.problem_type == "regression"
            self._pipeline.activation_fn = torch.nn.Identity() if is_regression else activation

    @property
    def prompt(self) -> str:
        """What sentence-transformers puts before each text."""
        return str(self._pipeline.prompts.get(self._pipeline.default_prompt_name or "") or "")

    def run(self, request: PoolingRequest, with_omissions: bool = False) -> PoolingRun:
        """`with_omissions` runs the model again without each of the parts that an engine may lack."""
        pipeline, inputs = self._pipeline, request.text if request.query is None else (request.query, request.text)
        features = pipeline.preprocess([inputs], prompt=self.prompt or None)
        features = {k: v.to(self._side.device) if isinstance(v, torch.Tensor) else v for k, v in features.items()}
        token_ids, types = features["input_ids"][0].tolist(), features.get("token_type_ids")
        if self._task == "embed":
            features = pipeline[0](features)
            output = _through(self._later, features)[: pipeline.truncate_dim]
            otherwise = dict(self._other_embeddings(features))
        else:
            logits = self._logits(features)
            output = pipeline.activation_fn(logits)
            own = type(pipeline.activation_fn).__name__
            otherwise = {
                (f"applies {name} to the scores, where the checkpoint has {own}",): function(logits)
                for name, function in _ACTIVATIONS.items()
            }
            for claims in self._omissions(features) if with_omissions else ():
                otherwise[claims] = pipeline.activation_fn(self._logits(features, claims))
        otherwise = {claims: values.double().cpu() for claims, values in otherwise.items()}
        return PoolingRun(token_ids, None if types is None else types[0].tolist(), output.double().cpu(), otherwise)

    def _omissions(self, features: dict[str, Any]) -> list[Claims]:
        has = {
            _NO_TYPES: "token_type_ids" in features and bool(features["token_type_ids"].any()),
            _NO_POOLER: getattr(self._side.model.base_model, "pooler", None) is not None,
        }
        claims = [claim for claim in has if has[claim]]
        return [subset for size in (1, 2) for subset in itertools.combinations(claims, size)]

    def _logits(self, features: dict[str, Any], omitted: Claims = ()) -> torch.Tensor:
        features = {
            name: value for name, value in features.items() if name != "token_type_ids" or _NO_TYPES not in omitted
        }
        with contextlib.ExitStack() as stack:
            if _NO_POOLER in omitted:
                stack.enter_context(wrapped(self._side.model.base_model.pooler, lambda _, rows: rows[:, 0]))
            for module in (self._pipeline[0], *self._later):
                features = module(features)
        return features["scores"][0].flatten().to(torch.promote_types(self._side.dtype, torch.float32))

    def _other_embeddings(self, features: dict[str, Any]) -> Iterator[tuple[Claims, torch.Tensor]]:
        from sentence_transformers.base.modules import Dense, Normalize
        from sentence_transformers.sentence_transformer.modules import Pooling

        own = next((module for module in self._later if isinstance(module, Pooling)), None)
        if own is None:
            return
        rest = [module for module in self._later if not isinstance(module, (Pooling, Normalize))]
        stated = _MODES.get(str(own.pooling_mode), "several modes")
        wanted = f", where the checkpoint takes {stated}" if self.is_pooling_stated else ""
        poolings: dict[str, list[Any]] = {"": [own]}
        for mode in (mode for mode in _MODES if mode != own.pooling_mode):
            poolings[f"pools by {_MODES[mode]}{wanted}"] = [Pooling(own.embedding_dimension, mode, own.include_prompt)]
        dense = {"": rest}
        if any(isinstance(module, Dense) for module in rest):
            dense["leaves out the checkpoint's dense layer"] = [m for m in rest if not isinstance(m, Dense)]
        if any(isinstance(module, Normalize) for module in self._later):
            norms = {"": [Normalize()], "does not normalise the vector, as the checkpoint does": []}
        else:
            norms = {"": [], NORMALISES: [Normalize()]}
        for steps in itertools.product(poolings.items(), dense.items(), norms.items()):
            if claims := tuple(claim for claim, _ in steps if claim):
                with contextlib.suppress(RuntimeError):  # A dense layer may not take that width.
                    yield claims, _through([module for _, modules in steps for module in modules], features)


def _through(modules: list[Any], features: dict[str, Any]) -> torch.Tensor:
    features = dict(features)
    for module in modules:
        features = module(features)
    return features["sentence_embedding"][0]


def _require_plain_activation(model: Checkpoint, trust_remote_code: bool) -> None:
    """sentence-transformers would call any function of torch that the files name."""
    settings = (model.config.get("sentence_transformers"), model.json("config_sentence_transformers.json"))
    names = [each.get("activation_fn") for each in settings if isinstance(each, dict)]
    for name in filter(None, [*names, model.config.get("sbert_ce_default_activation_function")]):
        if not trust_remote_code and not str(name).startswith("torch.nn."):
            raise InputError(
                f"{model.source} names {name} as its activation. Read it, then allow it with --trust-remote-code."
            )
