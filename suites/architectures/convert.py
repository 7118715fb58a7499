"""Runs llama.cpp's converter on a seeded model. It knows tokenizers by their hashes, so ours is written for it."""

import logging
import sys
from pathlib import Path

source, model, kind, file = sys.argv[1:]
sys.path[:1] = [source, f"{source}/gguf-py"]

import convert_hf_to_gguf as converter  # noqa: E402

from llm_parity.checkpoints.checkpoint import in_folder  # noqa: E402
from llm_parity.checkpoints.formats.gguf_file import add_tokenizer  # noqa: E402


def _with_n_ctx(config):
    """The converter wants this key of GPT-2, which transformers no longer writes."""
    return {"n_ctx": config["n_positions"]} | config if "n_positions" in config else config


for model_class in converter.ModelBase._model_classes[converter.ModelType.TEXT].values():
    if not issubclass(model_class, converter.BertModel):  # Those that are converted here have BERT's own.
        model_class.set_vocab = lambda self: add_tokenizer(self.gguf_writer, in_folder(Path(model)))
load = converter.ModelBase.load_hparams
converter.ModelBase.load_hparams = staticmethod(lambda *args, **options: _with_n_ctx(load(*args, **options)))
sys.argv[1:] = [model, "--model-name", "seeded", "--outtype", kind, "--outfile", file]
logging.disable(logging.WARNING)
converter.main()
