"""The statements of repro.py that are particular to one case. They call what `parts` defines."""

from collections import defaultdict
from typing import Any

from llm_parity.checkpoints.checkpoint import Checkpoint
from llm_parity.checkpoints.formats import FORMATS, quantised
from llm_parity.checkpoints.layout import in_any_layer
from llm_parity.checkpoints.schemes import keys
from llm_parity.checkpoints.schemes.scheme import Activations, Scheme
from llm_parity.checkpoints.stored_schemes import matrix_shape, stored_scheme
from llm_parity.engines.repro.protocol import NumericFault, ReproCase, TextFault
from llm_parity.errors import choose
from llm_parity.records.case import DTYPES
from llm_parity.records.workload import Request

ROUNDING_UNITS = {"bfloat16": "2**-8", "float16": "2**-11", "float32": "2**-18"}


class Statements:
    parts: tuple[str, ...] = ()
    """The modules that have the engine's own names."""

    def __init__(self, repro: ReproCase, arguments: dict[str, Any]) -> None:
        self._repro, self._arguments = repro, arguments
        self._sources, self._workload, self._model = repro.sources, repro.workload, repro.deployment.model
        self._dtype = choose("dtype", repro.deployment.dtype, DTYPES)
        self._derived_format = repro.case.format if FORMATS[repro.case.format].write else None
        self._is_declared = bool(self._model.declared and self._model.layout)
        self._is_rounded_here = repro.case.format in quantised.KINDS
        self._adapter_count = max(len(self._sources.adapters), max(self._workload.adapters, default=-1) + 1)
        reference_format = repro.case.reference_format or ""
        inflight = "bnb-nf4" if arguments.get("quantization") == "bitsandbytes" else None
        self._reference_bnb = reference_format if "bnb" in reference_format else inflight
        self._served = "served" if self._derived_format or self._workload.reloaded else "MODEL"

    def data(self) -> list[str]:
        model = self._sources.model
        lines = [f"MODEL, REVISION = {model.source!r}, {model.revision if model.is_on_hub else None!r}"]
        lines += [self._engine_data(), "REQUESTS = ["]
        lines += [*(f"    {_shown(request)!r}," for request in self._workload.requests), "]"]
        if self._is_declared:
            lines += ["MATRICES = in_layers(", *(f"    {entry!r}," for entry in _matrices(self._model)), ")"]
        return lines

    def _engine_data(self) -> str:
        return f"ARGUMENTS = {self._arguments!r}"

    def main(self) -> list[str]:
        fault, lines = self._repro.fault, self._preparing()
        if lines:
            lines.insert(0, "scratch = TemporaryDirectory()")
        lines += self._runner()
        if fault is None:
            lines.append("sys.excepthook = sys.__excepthook__  # From here on, an exception is the fault.")
        lines += self._starting()
        if fault is None:
            return [*lines, "run(llm, REQUESTS)"]
        lines += self._judging_text(fault) if isinstance(fault, TextFault) else self._judging_numbers(fault)
        return [*lines, "sys.exit(1 if faults else 0)"]

    def _preparing(self) -> list[str]:
        lines = []
        if file_format := self._derived_format:
            model = self._load("MODEL", "'auto'", file_format if "bnb" in file_format else None)
            lines.append(f"served = save_as({file_format!r}, {model}, scratch.name + '/served', MODEL, REVISION)")
        if self._is_rounded_here:
            lines.append(f"quantise_in_place(served, {file_format!r}, MATRICES, {self._model.quantisation!r})")
        if self._workload.reloaded and not file_format:
            lines.append("served = local_folder(MODEL, REVISION)")
        if self._adapter_count:
            adapters = [f"local_folder({adapter.source!r})" for adapter in self._sources.adapters]
            base = self._reference("MODEL", "torch.float32", is_exact=True)
            seeds = range(len(adapters), self._adapter_count)
            adapters += [f"seeded_adapter({base}, {seed}, scratch.name + '/adapter{seed}')" for seed in seeds]
            lines += ["adapters = [", *(f"    {adapter}," for adapter in adapters), "]"]
        return lines

    def _runner(self) -> list[str]:
        """Return statements that define `run(llm, requests)`."""
        raise NotImplementedError

    def _starting(self) -> list[str]:
        """Return statements that define `llm`."""
        raise NotImplementedError

    def _recording(self, module: str) -> list[str]:
        """Return statements that define `recording`, for this module of the engine's."""
        raise NotImplementedError

    def _judging_weights(self, fault: NumericFault, source: str) -> list[str]:
        return []

    def _judging_text(self, fault: TextFault) -> list[str]:
        return [
            f"tokenizer = AutoTokenizer.from_pretrained({fault.tokenizer!r})",
            f"texts = {fault.texts!r}",
            f"chats = {fault.chats!r}",
            f"faults = text_faults(llm, tokenizer, texts, chats, stop_tokens={fault.stop_tokens!r})",
        ]

    def _judging_numbers(self, fault: NumericFault) -> list[str]:
        other = self._sources.reference_model
        source = repr(other.source) if other and not (self._model.bnb_bits or self._is_declared) else self._served
        is_float32, unit = self._dtype == "float32", ROUNDING_UNITS[self._dtype]
        exact = self._reference(source, "torch.float64" if is_float32 else "torch.float32", is_exact=True)
        rounded = self._reference(source, f"torch.{self._dtype}", is_exact=False)
        lines = [
            "reference = Reference(",
            f"    exact=lambda request: {self._adapted(exact)},",
            f"    rounded=lambda request: {self._adapted(rounded)},",
            f"    unit={unit},",
            *(["    spread=3,  # In float32, the order of a sum triples the error."] if is_float32 else []),
            ")",
        ]
        checks = [
            f"logprob_faults(request, output, reference, {fault.logprob_limits!r}[index], {fault.position_limit!r})"
        ]
        samples = any(not request.sampling.is_greedy for request in self._workload.requests)
        if samples or self._workload.speculative or not fault.block:
            checks.append("choice_faults(request, output, reference)")
        if fault.block:
            name, engine_name = fault.block
            lines += self._recording(engine_name)
            limits = f"{fault.block_limits!r}[index], {fault.row_limit!r}"
            checks.append(f"module_faults(request, output, reference, {name!r}, recording, {limits})")
        lines += [
            "faults = 0",
            "for index, (request, result) in enumerate(zip(REQUESTS, run(llm, REQUESTS))):",
            "    print(f'Request {index}:')",
            "    output = result.outputs[0]",
            *(f"    faults += {check}" for check in checks),
        ]
        return [*lines, *self._judging_weights(fault, source)]

    def _adapted(self, model: str) -> str:
        if adapter := self._sources.reference_adapter:
            return f"with_adapter({model}, {adapter.source!r})"
        return f"with_adapter_of(request, adapters, {model})" if self._adapter_count else model

    def _reference(self, source: str, dtype: str, is_exact: bool) -> str:
        """Return an expression for transformers' model. Unless `is_exact`, it rounds as a quantised kernel does."""
        if self._is_declared and not (self._is_rounded_here and source == "MODEL"):
            folder = "local_folder(MODEL, REVISION)" if source == "MODEL" else source
            files = ["model.safetensors"] if self._is_rounded_here else list(self._model.weight_files)
            return f"load_decoded({folder}, {dtype}, {files!r}, MATRICES, {not is_exact}{self._load_options()})"
        model = self._load(source, "'auto'" if self._reference_bnb else dtype, self._reference_bnb)
        has_bnb = self._model.bnb_bits or self._reference_bnb or self._sources.original.bnb_bits
        return f"dequantised({model}, {dtype})" if has_bnb and is_exact else model

    def _load(self, source: str, dtype: str, bnb_format: str | None) -> str:
        options = self._load_options()
        if source == "MODEL":
            options += ", revision=REVISION"
        if bnb_format:
            options += f", quantization_config=bnb_config({bnb_format!r})"
        return f"load({source}, {dtype}{options})"

    def _load_options(self) -> str:
        options = (
            ", auto=AutoModelForImageTextToText"
            if {"language_model_only", "skip_mm_profiling"} & self._arguments.keys()
            else ""
        )
        return f"{options}, trust_remote_code=True" if self._repro.case.trust_remote_code else options


def _shown(request: Request) -> dict[str, Any]:
    """Return the request with its sampling parameters as vLLM names them, and without defaults."""
    task = request.task
    sampling: dict[str, Any] = {"max_tokens": task.max_tokens, "temperature": 0.0, "ignore_eos": not task.stop_at_eos}
    if not task.sampling.is_greedy:
        sampling |= task.sampling.parameters
    if task.stop:
        sampling["stop"] = list(task.stop)
    if task.prompt_logprobs:
        sampling["prompt_logprobs"] = 1
    shown = {"prompt": list(request.token_ids), "sampling": sampling}
    shown |= request.schedule.model_dump(exclude={"turn"}, exclude_defaults=True)
    return shown if request.adapter is None else {**shown, "adapter": request.adapter}


def _matrices(model: Checkpoint) -> list[tuple[object, ...]]:
    """Return the arguments of `in_layers`. Tensors that differ only in their layer share an entry."""
    assert model.layout is not None
    layers: dict[tuple[object, ...], list[str]] = defaultdict(list)
    for name in model.expected:
        if (stored := stored_scheme(model, name)) and stored.grid:
            key, module = keys.split(model.tensors[name].key)[0], model.layout.module_name(name).removesuffix(".weight")
            scheme = Scheme(stored.storage, stored.grid, stored.activations and Activations(stored.activations.grid))
            entry = in_any_layer(key), in_any_layer(module), matrix_shape(model, name), scheme
            layers[entry].append(next((step for step in key.split(".") if step.isdigit()), ""))
    return [(*entry, numbers) for entry, numbers in layers.items()]
