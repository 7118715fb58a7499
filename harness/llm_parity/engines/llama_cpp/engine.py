"""`llama-server`, started on loopback for each GGUF file."""

import os
import shutil

from llm_parity.engines.kv_cache import context_that_fits
from llm_parity.engines.llama_cpp.flags import flags_for, help_of, read_config
from llm_parity.engines.protocol import Deployment, Traits
from llm_parity.engines.servers.engine import LaunchedEngine
from llm_parity.errors import InputError
from llm_parity.records.case import Case
from llm_parity.records.trace import Remedies

PROGRAM_VARIABLE = "PARITY_LLAMA_SERVER"
_SLOTS = 4


def find_program() -> str | None:
    return shutil.which(os.environ.get(PROGRAM_VARIABLE) or "llama-server")


class LlamaCppEngine(LaunchedEngine):
    traits = Traits(
        "llama.cpp",
        formats=("gguf", "gguf-q8_0", "gguf-q4_0"),
        on_request=("as-is",),
        remedies=Remedies(
            tokenizer="Convert again with the tokenizer in {folder}, and check tokenizer.ggml.pre and add_bos_token.",
            chat_template="Serve with --jinja --chat-template-file, naming the template in {folder}.",
            stop_tokens="Serve with --override-kv tokenizer.ggml.eos_token_id=int:ID, for one of {stops}.",
            sampling_defaults="Set them in each request.",
        ),
        is_server=True,
        gguf_only=True,
        dtype="float16",  # Of its KV cache, and of its activations where they meet a matrix.
    )

    read_config = staticmethod(read_config)

    @staticmethod
    def validate(case: Case) -> None:
        if find_program() is None:
            raise InputError(
                f"llama-server was not found. Install llama.cpp (conda-forge has it), or set {PROGRAM_VARIABLE} to it."
            )
        if case.adapters:
            raise InputError("llama.cpp does not read PEFT adapters. Merge it first, with `parity repair --merge`.")

    def command(self, deployment: Deployment, port: int) -> list[str]:
        options = {"ctx_size": context_that_fits(deployment, _SLOTS) * _SLOTS, "parallel": _SLOTS, "no_webui": True}
        program = find_program() or "llama-server"
        flags = flags_for(options | deployment.arguments, help_of(program))
        return [program, "--model", deployment.model.source, *flags, "--host", "127.0.0.1", "--port", str(port)]
