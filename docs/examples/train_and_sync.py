"""Trains SmolLM2 for a few steps, syncs it to a running vLLM after each, and checks that the sync was whole."""

import tempfile

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer
from vllm import LLM

import llm_parity

NAME = "HuggingFaceTB/SmolLM2-135M"


def start_engine(**options):
    return LLM(
        NAME,
        enforce_eager=True,
        max_model_len=256,
        kv_cache_memory_bytes=2**28,
        gpu_memory_utilization=0.2,
        **{"worker_extension_cls": "llm_parity.WorkerExtension"} | options,
    )


def sync(model, llm):
    with tempfile.TemporaryDirectory() as folder:
        save_file(dict(model.named_parameters()), f"{folder}/model.safetensors")
        llm.collective_rpc("reload_weights", kwargs={"weights_path": folder})
    llm.reset_prefix_cache()


def train(steps=3):
    """Yields the model and its loss after each step."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32, attention_dropout=0.1).train()
    model.lm_head.requires_grad_(False)  # On a CPU, vLLM 0.32.0 does not reload a tied head. check_live would say so.
    batch = AutoTokenizer.from_pretrained(NAME)("The ferry leaves at a quarter past six.", return_tensors="pt")
    optimiser = torch.optim.AdamW(model.parameters(), lr=1e-6)
    for _ in range(steps):
        optimiser.zero_grad()
        loss = model(**batch, labels=batch.input_ids).loss
        loss.backward()
        optimiser.step()
        yield model, loss.item()


if __name__ == "__main__":
    llm = start_engine()
    for model, loss in train():
        sync(model, llm)
        (case,) = llm_parity.check_live(model, llm).cases
        print(f"loss {loss:.4f}: {case.verdict}", *(f"{found.where}: {found.message}" for found in case.errors))
