"""`llama-server`, started on loopback for each GGUF file, with the shim inside."""

import os
import shutil
from dataclasses import replace

from llm_parity.engines.kv_cache import context_that_fits
from llm_parity.engines.llama_cpp import shim
from llm_parity.engines.llama_cpp.flags import flags_for, help_of, read_config
from llm_parity.engines.llama_cpp.taps import TappedServer, layout_to_tap
from llm_parity.engines.protocol import Deployment, EngineFailure, LoadedEngine, ProbeFailure, Traits
from llm_parity.engines.servers.engine import LaunchedEngine
from llm_parity.errors import InputError
from llm_parity.records.case import Case
from llm_parity.records.trace import Remedies

PROGRAM_VARIABLE = "PARITY_LLAMA_SERVER"
_SLOTS, _SPARE_TOKENS = 4, 64
_INSIDE_CHECKS = ("layer-logits", "layers")


def find_program() -> str | None:
    return shutil.which(os.environ.get(PROGRAM_VARIABLE) or "llama-server")


class LlamaServerEngine(LaunchedEngine):
    """The user's own command."""

    traits = replace(LaunchedEngine.traits, inside_checks=_INSIDE_CHECKS, taps_split_kernels=True, row_dtype="float32")

    def load(self, deployment: Deployment, fresh: bool) -> LoadedEngine:
        if deployment.original.task != "generate":
            why_not = "llama.cpp's tensors are read for models that generate"
            return replace(super().load(deployment, fresh), why_no_taps=why_not)
        try:
            return self._with_taps(deployment)
        except ProbeFailure as failure:
            why_not = str(failure)
        except EngineFailure:  # If the fault is the server's own, it comes again.
            why_not = "the server does not run with the shim that reads its tensors"
        return replace(super().load(deployment, fresh), why_no_taps=why_not)

    def _with_taps(self, deployment: Deployment) -> LoadedEngine:
        layout_to_tap(deployment)
        inside = shim.Shim(shim.built(), self.log.parent)
        server = self._launch(deployment, TappedServer, inside.variables(self._case.engine_env))
        server.survey(inside, deployment)
        return LoadedEngine(server, server, api=server)


class LlamaCppEngine(LlamaServerEngine):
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
        inside_checks=_INSIDE_CHECKS,
        taps_split_kernels=True,
        row_dtype="float32",
        is_server=True,
        gguf_only=True,
        pools=True,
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
        if (task := deployment.original.task) != "generate":  # An encoder takes a text in one step, or not at all.
            sizes = dict.fromkeys(("batch_size", "ubatch_size"), deployment.least_length + _SPARE_TOKENS)
            options |= sizes | {"reranking" if task == "score" else "embeddings": True}
        program = find_program() or "llama-server"
        flags = flags_for(options | deployment.arguments, help_of(program))
        return [program, "--model", deployment.model.source, *flags, "--host", "127.0.0.1", "--port", str(port)]
