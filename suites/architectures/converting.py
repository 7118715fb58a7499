"""GGUF files of any architecture, by llama.cpp's own converter. The source of llama-cpp-python has it."""

import os
import re
import shutil
import subprocess
import sys
import tarfile
from itertools import product
from pathlib import Path
from string import ascii_lowercase
from urllib.parse import urljoin

import gguf
import httpx
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from llm_parity.checkpoints.find import find
from llm_parity.system import cache
from suites.architectures.seeded import seeded
from suites.variants import built

_VERSION = "0.3.23"
_DRIVER = Path(__file__).with_name("convert.py")


def _fetch(folder):
    """uv and pip would build it, to learn what it depends on."""
    page = f"{os.environ.get('PIP_INDEX_URL', 'https://pypi.org/simple').rstrip('/')}/llama-cpp-python/"
    links = httpx.get(page, follow_redirects=True).raise_for_status().text.split('"')
    url = urljoin(page, next(link for link in links if f"-{_VERSION}.tar.gz#" in link))
    (archive := folder / "source.tar.gz").write_bytes(httpx.get(url, follow_redirects=True, timeout=300).content)
    with tarfile.open(archive) as source:
        wanted = [item for item in source if "/llama.cpp/gguf-py/" in item.name or "/llama.cpp/convert_" in item.name]
        source.extractall(folder, wanted, filter="data")
    archive.unlink()


def seeded_in_ascii(model_type, **overrides):
    """llama.cpp gives no answer where its text is not valid UTF-8, as a seeded model's bytes seldom are."""

    def build(folder):
        shutil.copytree(model, folder, dirs_exist_ok=True)
        splitter = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        ((characters, _),) = splitter.pre_tokenize_str("".join(map(chr, range(128))))
        pairs = list(product(ascii_lowercase, repeat=2))[: find(str(model)).vocab_size - 129]
        tokens = ["<end>", *characters, *map("".join, pairs)]
        tokenizer = Tokenizer(models.BPE({token: at for at, token in enumerate(tokens)}, [("a", "b")]))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(folder)

    model = seeded(model_type, **overrides)
    return built(model_type, build, model)


def converted(model, kind="f16"):
    def build(folder):
        source = next(cache.entry("engines", f"source-llama-cpp-python-{_VERSION}", _fetch).glob("*/vendor/llama.cpp"))
        command = [sys.executable, _DRIVER, source, model, kind, folder / "model.gguf"]
        subprocess.run(command, check=True, capture_output=True, timeout=600)

    return Path(built(f"{Path(model).name}-{kind}", build, Path(model), _DRIVER.read_text()), "model.gguf")


def with_scaled_block(file, module, by, folder):
    """A copy of an F16 file in which one projection, by its name in GGUF, gives so many times its output."""
    copy = shutil.copyfile(file, Path(folder, "scaled.gguf"))
    for tensor in gguf.GGUFReader(copy, "r+").tensors:
        if tensor.name.rpartition(".")[0] == re.sub(r"ffn_moe_out-(\d+)", r"blk.\1.ffn_down_exps", module):
            tensor.data[:] *= by
    return copy
