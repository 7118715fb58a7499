"""The docs' example and its variants, in a process of their own, since they import vLLM. It prints what it saw."""

import json
import os
import random
import sys
import tempfile
from types import SimpleNamespace

import numpy
import peft
import torch
from transformers import AutoModelForCausalLM
from vllm.lora.request import LoRARequest

import llm_parity
from docs.examples import train_and_sync as example

LEFT_OUT = "model.layers.11.mlp.down_proj.weight"


def seen(report):
    (case,) = report.cases
    errors = [[found.code, found.where] for found in case.errors]
    gap = [found.message for found in case.findings if found.code == "logprob-gap"]
    return {
        "verdict": case.verdict,
        "level": case.coverage.level,
        "first": case.first_fault,
        "errors": errors,
        "gap": gap,
    }


def state_of(model):
    tensors = [
        float(one.double().sum())
        for values in model.parameters()
        for one in (values.data, values.grad)
        if one is not None
    ]
    modules = [(one.training, len(one._forward_hooks), len(one._forward_pre_hooks)) for one in model.modules()]
    return tensors, modules, torch.get_rng_state().tolist(), random.getstate(), numpy.random.get_state()[1].tolist()


def whole_model():
    llm, results = example.start_engine(), {"losses": [], "steps": [], "untouched": []}
    for step, (model, loss) in enumerate(example.train()):
        synced = {name: values for name, values in model.named_parameters() if step < 2 or name != LEFT_OUT}
        example.sync(SimpleNamespace(named_parameters=synced.items), llm)
        before = state_of(model)
        results["steps"].append(seen(llm_parity.check_live(model, llm, out=sys.argv[2] if step == 2 else None)))
        results["untouched"].append(state_of(model) == before)
        results["losses"].append(loss)
    return results | {"losses_alone": [loss for _, loss in example.train()]}


def adapter():
    """In this process, and so with no extension."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    example.NAME, results = sys.argv[2], {}
    llm = example.start_engine(worker_extension_cls="", enable_lora=True)
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False, lora_alpha=1)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(example.NAME, dtype=torch.float32), config)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        request = LoRARequest("policy", 7, folder)
        results["served"] = seen(llm_parity.check_live(model, llm, lora_request=request))
        one_step(model, [model.base_model.model.model.layers[1].mlp.down_proj.lora_B["default"].weight], lr=1e-5)
        results["stale"] = seen(llm_parity.check_live(model, llm, lora_request=request))
    results["not merged"] = seen(llm_parity.check_live(model, llm))
    model.merge_adapter()
    merged = {name.replace(".base_layer", ""): one for name, one in model.get_base_model().named_parameters()}
    merged = {name: values for name, values in merged.items() if "lora_" not in name}
    example.sync(SimpleNamespace(named_parameters=merged.items), llm)
    results["while merged"] = seen(llm_parity.check_live(model, llm))
    model.unmerge_adapter()
    return results | {"merged": seen(llm_parity.check_live(model, llm))}


def experts():
    """One step of AdamW at 1e-5, which moves an expert by less than its rounding."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    example.NAME = sys.argv[2]
    llm = example.start_engine(worker_extension_cls="")
    model = AutoModelForCausalLM.from_pretrained(example.NAME, dtype=torch.float32)
    results = {"synced": seen(llm_parity.check_live(model, llm))}
    one_step(model, [values for name, values in model.named_parameters() if ".experts." in name], lr=1e-5)
    return results | {"stale": seen(llm_parity.check_live(model, llm))}


def one_step(model, trained, lr):
    optimiser, tokens = torch.optim.AdamW(trained, lr=lr), torch.arange(5, 100)[None]
    model(input_ids=tokens, labels=tokens).loss.backward()
    optimiser.step()


def no_extension():
    example.NAME = sys.argv[2]
    llm = example.start_engine(worker_extension_cls="")
    try:
        return seen(llm_parity.check_live(AutoModelForCausalLM.from_pretrained(example.NAME), llm))
    except llm_parity.InputError as error:
        return str(error)


if __name__ == "__main__":
    print(f"\nRESULT {json.dumps(globals()[sys.argv[1]]())}")
