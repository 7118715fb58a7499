"""LoRA adapters, in transformers."""

from typing import Any

from peft import LoraConfig, PeftModel
from safetensors.torch import save_file

from llm_parity.checkpoints.formats.lora import ALPHA, RANK, seeded_pair
from llm_parity.engines.repro.parts.judging import Request


def seeded_adapter(model: Any, seed: int, folder: str) -> str:
    tensors, targets, transposed = {}, set(), False
    for name, module in model.named_modules():
        if type(module).__name__ in ("Linear", "Conv1D") and name != "lm_head":
            transposed = type(module).__name__ == "Conv1D"
            tensors.update(seeded_pair(name, module.weight.data.T if transposed else module.weight.data, seed))
            targets.add(name.split(".")[-1])
    config = LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules=sorted(targets), fan_in_fan_out=transposed)
    config.save_pretrained(folder)
    save_file(tensors, f"{folder}/adapter_model.safetensors")
    return folder


def with_adapter(model: Any, adapter: str) -> Any:
    return PeftModel.from_pretrained(model, adapter).base_model.model.eval()


def with_adapter_of(request: Request, adapters: list[str], model: Any) -> Any:
    return with_adapter(model, adapters[request["adapter"]]) if "adapter" in request else model
