"""A llama-server with the shim inside. Requests go through its own routes."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from llm_parity.checkpoints.gguf_weights import GgufWeights
from llm_parity.checkpoints.layout import Layout
from llm_parity.engines.llama_cpp import pairing, traces
from llm_parity.engines.llama_cpp.graphs import Graph, read_graphs
from llm_parity.engines.llama_cpp.shim import Selector, Shim
from llm_parity.engines.protocol import Deployment, PairingResult, ProbeFailure, TraceRequest, Vocabulary
from llm_parity.engines.servers.loaded import LoadedServer
from llm_parity.records.trace import LOGITS, Generated
from llm_parity.records.workload import Workload
from llm_parity.system import cache

_LOGITS = Selector("named", "result_output")
_FLASH_ATTENTION = Selector("operator", "FLASH_ATTN_EXT")
_SHORT_PROMPT = [1, 2, 3]
_ONE_LETTER = "root ::= [a-z]"  # llama.cpp gives no answer where its own text is not valid UTF-8.


def layout_to_tap(deployment: Deployment) -> Layout:
    """Raise ProbeFailure where the taps could not follow this model."""
    if not deployment.model.gguf:
        raise ProbeFailure("MODEL is not the GGUF file that the server has. Give that, and the original as --reference")
    if (layout := deployment.original.layout) is None:
        raise ProbeFailure("transformers cannot build the model that the engine got")
    return layout


class TappedServer(LoadedServer):
    _request: TraceRequest | None = None

    def survey(self, shim: Shim, deployment: Deployment) -> None:
        """Run one short prompt, and see which taps work. Raise ProbeFailure where none does."""
        layout, names = layout_to_tap(deployment), GgufWeights(deployment.model, deployment.original).names
        table = "position_embd.weight"
        self._shim, self._selectors = shim, pairing.candidates(layout, names)
        self._of_any_graph = [
            _LOGITS,
            Selector("indexes", names.get(layout.embedding_tensor, "token_embd.weight")),
            Selector("indexes", table) if table in names.values() else Selector("positions", "ROPE"),
        ]
        with cache.scratch() as folder:
            selectors = [*self._selectors.values(), _FLASH_ATTENTION]
            with shim.recording([*selectors, *self._of_any_graph], folder):
                body = {"prompt": _SHORT_PROMPT, "n_predict": 1, "cache_prompt": False, "grammar": _ONE_LETTER}
                self._client.post("/completion", body)
            graphs = _graphs_in(folder, len(selectors))
        if sum(len(graph.rows) for graph in graphs) != len(_SHORT_PROMPT) or len(selectors) not in graphs[-1].tensors:
            raise ProbeFailure("llama.cpp's graphs are not those of one model with a head that is known")
        graph = max(graphs, key=lambda graph: len(graph.rows))
        taps = pairing.chosen(layout, list(self._selectors), graph)
        of_logit_rows = {
            LOGITS,
            *(tap.key for tap in pairing.after_picking(layout, taps, list(self._selectors), graph)),
        }
        self._form = traces.RowForm(of_logit_rows, sums_in_16_bits=len(self._selectors) in graph.tensors)
        if unpaired := {*range(layout.depth)} - {layout.layer_of(tap.module) for tap in taps if tap.part == "stream"}:
            self._pairing = PairingResult(
                why_not=f"nothing in llama.cpp's graph pairs with {layout.layer(min(unpaired))}"
            )
            return
        modules = {tap.module: self._selectors[tap].name.rsplit(".", 1)[0] for tap in taps if tap.part == "output"}
        self._pairing = PairingResult(taps, modules)

    def pair_modules(self) -> PairingResult:
        return self._pairing

    @contextlib.contextmanager
    def recording(self, workload: Workload, request: TraceRequest) -> Iterator[None]:
        self._request = request
        try:
            yield
        finally:
            self._request = None

    def generate(self, workload: Workload, vocabulary: Vocabulary) -> list[Generated]:
        if (request := self._request) is None:
            return super().generate(workload, vocabulary)
        taps = [tap for tap in request.taps if tap in self._selectors]
        with cache.scratch() as folder:
            with self._shim.recording([*map(self._selectors.__getitem__, taps), *self._of_any_graph], folder):
                outputs = super().generate(workload, vocabulary)
            prompts = [list(asked.token_ids) for asked in workload.requests]
            sequences = [prompt + output.token_ids[:-1] for prompt, output in zip(prompts, outputs, strict=True)]
            keys = {key: number for number, key in enumerate([*(tap.key for tap in taps), LOGITS])}
            try:
                graphs = _graphs_in(folder, len(taps))
                owners = traces.owners_of_rows(graphs, prompts, sequences)
                traces.write_trace(graphs, owners, keys, self._form, folder, request)
            except (ProbeFailure, ValueError) as problem:  # The shim writes less than it says on a full disk.
                traces.write_problem(str(problem), request)
        return outputs


def _graphs_in(folder: Path, tap_count: int) -> list[Graph]:
    return read_graphs(folder, tokens=tap_count + 1, positions=tap_count + 2)
