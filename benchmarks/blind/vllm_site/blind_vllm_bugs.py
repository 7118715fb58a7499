"""A vLLM plugin that brings back one reported bug. `additional_config["blind"]` names it.

Each bug is the function of that name. Its patches last as long as the process.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

_BUGS: dict[str, Callable[[], None]] = {}


def register() -> None:
    """Patch before the tokenizer is loaded, and again before the model is, which may be in another process."""
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader.base_loader import BaseModelLoader

    if getattr(BaseModelLoader, "blind", False):  # vLLM may call this more than once.
        return
    BaseModelLoader.blind = True
    create_config, load_model = EngineArgs.create_engine_config, BaseModelLoader.load_model

    def create_config_with_bug(arguments: Any, *args: Any, **options: Any) -> Any:
        _switch_on(arguments.additional_config.get("blind"))
        return create_config(arguments, *args, **options)

    def load_with_bug(loader: Any, vllm_config: Any, *args: Any, **options: Any) -> Any:
        _switch_on(vllm_config.additional_config.get("blind"))
        return load_model(loader, vllm_config, *args, **options)

    EngineArgs.create_engine_config, BaseModelLoader.load_model = create_config_with_bug, load_with_bug


@cache
def _switch_on(name: str | None) -> None:
    if name:
        _BUGS[name]()


def _bug(patch: Callable[[], None]) -> Callable[[], None]:
    _BUGS[patch.__name__.replace("_", "-")] = patch
    return patch


def _after(owner: type, method_name: str, change: Callable[[Any], None]) -> None:
    """Call `change` on the instance each time that the method, which returns nothing, has run."""
    method = getattr(owner, method_name)

    def changed(instance: Any, *args: Any, **options: Any) -> None:
        method(instance, *args, **options)
        change(instance)

    setattr(owner, method_name, changed)


@_bug
def global_layers_rotated() -> None:
    from vllm.model_executor.models.exaone4 import Exaone4Attention

    _after(Exaone4Attention, "__init__", lambda attention: setattr(attention, "apply_rope_all_layers", True))


@_bug
def expert_gate_not_interleaved() -> None:
    """The kernel takes even rows for the gate. Moving the first half there makes it take that half instead."""
    from vllm.model_executor.model_loader import base_loader

    pack = base_loader.process_weights_after_loading

    def shuffle_and_pack(model: Any, *args: Any) -> None:
        for name, values in model.named_parameters():
            if name.endswith(("w13_weight", "w13_bias")):
                values.data.copy_(torch.stack(values.data.chunk(2, dim=1), dim=2).flatten(1, 2))
        pack(model, *args)

    base_loader.process_weights_after_loading = shuffle_and_pack


@_bug
def adapter_reset_through_alias() -> None:
    """Each layer is listed under a second name too. The adapter has nothing for that name, so the layer is reset."""
    from vllm.lora.model_manager import LoRAModelManager

    def add_aliases(manager: Any) -> None:
        for name, module in list(manager.modules.items()):
            manager.modules[name.replace(".layers.", ".self_decoder.decoder_layers.")] = module

    _after(LoRAModelManager, "_create_lora_modules", add_aliases)


@_bug
def static_zero_point_dropped() -> None:
    """The correction is not multiplied by the zero point, which is the same as a zero point of one in the product."""
    from vllm import _custom_ops

    multiply = _custom_ops.onednn_scaled_mm

    def without_zero_point(handler: Any, codes: Any, output: Any, scale: Any, zero_point: Any, *args: Any) -> Any:
        return multiply(handler, codes, output, scale, torch.ones_like(zero_point), *args)

    _custom_ops.onednn_scaled_mm = without_zero_point


@_bug
def prompt_not_penalised() -> None:
    from vllm import _custom_ops

    penalise = _custom_ops.apply_repetition_penalties

    def penalise_output(logits: torch.Tensor, in_prompt: torch.Tensor, *args: Any) -> None:
        penalise(logits, torch.zeros_like(in_prompt), *args)

    _custom_ops.apply_repetition_penalties = penalise_output


@_bug
def tower_windows_ignored() -> None:
    from vllm.model_executor.models.qwen2_5_vl import Qwen2_5_VisionTransformer

    def attend_fully(tower: Any) -> None:
        tower.fullatt_block_indexes = list(range(len(tower.blocks)))

    _after(Qwen2_5_VisionTransformer, "__init__", attend_fully)


@_bug
def tower_features_normalised() -> None:
    """Left to itself, the tower has its last norm whenever all of its layers are used."""
    from vllm.model_executor.models import llava_onevision

    build = llava_onevision.init_vision_tower_for_llava

    def build_with_norm(*args: Any, **options: Any) -> Any:
        return build(*args, **options | {"require_post_norm": None})

    llava_onevision.init_vision_tower_for_llava = build_with_norm


@_bug
def classifier_always_mean_pooled() -> None:
    from vllm.model_executor.models import modernbert

    pooling_for = modernbert.get_seq_pooling_method
    modernbert.get_seq_pooling_method = lambda kind: pooling_for("MEAN")


@_bug
def lower_casing_switched_off() -> None:
    """The setting in sentence_bert_config.json is passed to the tokenizer, where it replaces the tokenizer's own."""
    from vllm.tokenizers.hf import CachedHfTokenizer
    from vllm.transformers_utils.config import get_sentence_transformer_tokenizer_config

    load = CachedHfTokenizer.from_pretrained

    def load_with_setting(path: Any, *args: Any, **options: Any) -> Any:
        settings = get_sentence_transformer_tokenizer_config(path, options.get("revision"))
        return load(path, *args, **options | {"do_lower_case": settings["do_lower_case"]})

    CachedHfTokenizer.from_pretrained = staticmethod(load_with_setting)
