"""Each known fault with images or pooling, with the engine and transformers alone."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoModelForSequenceClassification, AutoProcessor, AutoTokenizer

from llm_parity.checkpoints.find import find
from suites.architectures.converting import converted
from suites.architectures.test_other_engines_alone import llama_server
from suites.architectures.with_images import with_images
from suites.variants import RERANKER

IMAGE = Image.effect_mandelbrot((190, 45), (-2, -1, 1, 1), 50).convert("RGB")


def both_sides(folder, prompt, count, tmp_path):
    """Return vLLM's tokens and its top log-probabilities, and the inputs that transformers' processor makes."""
    IMAGE.save(path := tmp_path / "image.png")
    command = [sys.executable, Path(__file__).with_name("vllm_alone.py"), folder, prompt, *[path] * count]
    printed = subprocess.run(command, check=True, capture_output=True, text=True, timeout=300).stdout
    tokens, top = json.loads(next(line[line.index("[[") :] for line in printed.splitlines() if "[[" in line))
    inputs = AutoProcessor.from_pretrained(folder)(text=[prompt], images=[[IMAGE] * count], return_tensors="pt")
    return tokens, top, inputs


@pytest.mark.parametrize(("name", "prompt"), [("gemma3", "<start_of_image>What?"), ("paligemma", "What?")])
def test_vllm_masks_image_tokens_causally(name, prompt, tmp_path):
    tokens, top, inputs = both_sides(with_images(name), prompt, 1, tmp_path)
    assert tokens == inputs["input_ids"][0].tolist()
    model = AutoModelForImageTextToText.from_pretrained(with_images(name), dtype=torch.float32)

    @torch.no_grad()
    def error():
        expected = model(**inputs).logits[0, -1].log_softmax(-1)
        return max(abs(float(expected[token]) - value) for token, value in top)

    def causally(module, args, options):
        count = len(tokens)
        hidden = torch.ones(count, count, dtype=torch.bool).triu(1)
        return args, options | {"attention_mask": torch.zeros(1, 1, count, count).masked_fill(hidden, -1e30)}

    as_it_is = error()
    model.model.language_model.register_forward_pre_hook(causally, with_kwargs=True)
    assert as_it_is > 100 * error()


def test_vllm_tiles_each_of_several_images_for_llava_onevision(tmp_path):
    """transformers tiles an image only where it is alone in its prompt."""
    tokens, _, inputs = both_sides(with_images("llava_onevision"), "<image><image>What?", 2, tmp_path)
    assert len(tokens) > inputs["input_ids"].shape[1]


@torch.no_grad()
def test_llama_cpp_reranks_without_berts_pooler_and_type_ids():
    query, text = "Why does bread rise?", "Yeast gives off a gas."
    with llama_server(converted(find(RERANKER).folder), "--reranking") as client:
        served = client.post("/v1/rerank", json={"query": query, "documents": [text]}).json()["results"][0]
    model = AutoModelForSequenceClassification.from_pretrained(RERANKER)
    inputs = AutoTokenizer.from_pretrained(RERANKER)(query, text, return_tensors="pt")
    without = model.classifier(model.bert(inputs["input_ids"]).last_hidden_state[:, 0])
    errors = [abs(served["relevance_score"] - float(score)) for score in (model(**inputs).logits, without)]
    assert errors[0] > 100 * errors[1]
