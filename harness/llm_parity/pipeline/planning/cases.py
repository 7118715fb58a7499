"""From options to cases."""

import os
from collections.abc import Iterator
from itertools import product, zip_longest
from os import PathLike, fspath
from pathlib import Path

from llm_parity.checkpoints import formats
from llm_parity.checkpoints.find import absolute
from llm_parity.checkpoints.gguf_weights import GgufWeights
from llm_parity.checkpoints.inspection.settings import takes_images
from llm_parity.checkpoints.sources import Sources
from llm_parity.engines.launching import served_by
from llm_parity.engines.protocol import Traits
from llm_parity.engines.registry import config_of, traits_of, with_absolute_path
from llm_parity.errors import InputError, UnsuitedError, choose
from llm_parity.pipeline.planning import options as given
from llm_parity.pipeline.planning.deployed import as_deployed
from llm_parity.pipeline.planning.naming import case_id, model_name, register_secrets, without_secrets
from llm_parity.pipeline.planning.options import Options
from llm_parity.pipeline.planning.sources import require_prompts_fit, resolve
from llm_parity.records.case import API_CHECK, AVAILABLE, CHECKS, DEFAULT_SCENARIO, DTYPES, INSIDE_CHECKS, Case, Prompt
from llm_parity.records.images import IMAGES
from llm_parity.records.pooling import POOLING
from llm_parity.system import cache, hardware
from llm_parity.system.files import safe_name
from llm_parity.workloads import pooling
from llm_parity.workloads.prompt_file import read_with_notes
from llm_parity.workloads.scenarios import SCENARIOS

_DTYPE_ALIASES = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32", "float": "float32"}


def dtype_name(name: str) -> str | None:
    """Return the dtype's full name. None leaves the choice to the checkpoint."""
    wanted = name.strip().lower()
    return None if wanted == "auto" else choose("dtype", _DTYPE_ALIASES.get(wanted, name), DTYPES)


def first_case(model: given.Location | None, options: Options, folder: Path | None = None) -> Case:
    """Return a case with the options that all of a run's cases share, checked as far as that needs no checkpoint."""
    if options.max_tokens < 1 or not options.timeout > 0:
        raise InputError("--max-tokens and --timeout must be above zero.")
    required = [
        choose("check", name, [*CHECKS, API_CHECK, IMAGES, POOLING, "all", AVAILABLE])
        for name in given.names(options.require)
    ]
    prompts, prompt_notes, prompts_file = _prompts(options)
    trainable = {name: kind for name, kind in formats.FORMATS.items() if name not in formats.GROUPS["quantised"]}
    reference_formats = [name for name, kind in trainable.items() if not kind.gguf and not kind.seeded_adapter]
    python = options.engine_python and fspath(options.engine_python)
    case = Case(
        model=absolute(fspath(model)) if model else "",
        revision=options.revision,
        trust_remote_code=options.trust_remote_code,
        adapters=tuple(dict.fromkeys(map(absolute, given.locations(options.adapter)))),
        base=absolute(fspath(options.base)) if options.base else None,
        reference=absolute(fspath(options.reference)) if options.reference else None,
        reference_format=options.reference_format
        and choose("reference format", options.reference_format, reference_formats),
        reference_device=options.reference_device,
        engine=with_absolute_path(options.engine.strip()),
        engine_python=(absolute(python) if os.sep in python else python) if python else None,
        engine_args=given.engine_arguments(options.engine_arg),
        engine_env=given.engine_environment(options.engine_env),
        served_model=options.served_model,
        launch=options.launch,
        prompts=prompts,
        prompts_file=prompts_file,
        prompt_notes=prompt_notes,
        max_tokens=options.max_tokens,
        require=tuple(required),
        no_install=options.no_install,
        timeout=options.timeout,
    )
    return as_deployed(case, folder)


def _prompts(options: Options) -> tuple[tuple[Prompt, ...], tuple[str, ...], str | None]:
    """Return the prompts, notes on how they were read, and their file."""
    if options.prompts is None:
        return (), (), None
    if isinstance(options.prompts, (str, PathLike)):
        return *read_with_notes(Path(options.prompts).expanduser()), absolute(fspath(options.prompts))
    texts = list(options.prompts)
    if not texts or not all(isinstance(text, str) and text for text in texts):
        raise InputError("prompts must be a file, or a list of texts that are not empty.")
    return tuple(Prompt(prompt=text) for text in texts), (), None


def plan(
    model: given.Location | None,
    options: Options,
    name: str | None = None,
    mix_adapters: bool = False,
    on_gpu: bool | None = None,
    folder: Path | None = None,
) -> list[Case]:
    """Return every case that the options ask for. Bad input is refused here, before any weights are downloaded.

    `on_gpu` is for cases that will run on another machine. `folder` is where a launch command runs.
    """
    wanted_formats = [choose("format", item, formats.CHOICES) for item in given.names(options.format)]
    wanted_scenarios = [choose("scenario", item, [*SCENARIOS, "all"]) for item in given.names(options.scenario or ())]
    dtypes = [dtype_name(item) for item in given.names(options.dtype or "auto")]
    if not wanted_formats or not dtypes:
        raise InputError("--format and --dtype each need at least one name.")
    shared = first_case(model, options, folder)
    shared = shared.but(name=name or shared.name)
    register_secrets(shared)
    traits, sources = traits_of(shared), resolve(shared, download=False)
    _require_attainable(shared, traits)
    if sources.original.task != "generate" and not traits.pools:
        raise UnsuitedError("Embeddings and scores are checked on --engine vllm or llama.cpp, or on any server.")
    if len(shared.text_prompts) < len(shared.prompts) and not traits.takes_images:
        raise UnsuitedError("The prompts have images, which are checked on vLLM and its server. Leave them out.")
    dtypes = _as_launched(dtypes, shared)
    require_prompts_fit(shared, sources)
    if not wanted_scenarios:
        # Production on a GPU runs compiled, so a pass there should cover that too.
        is_decided = config_of(shared).compiled is not None
        on_gpu = bool(hardware.gpus()) if on_gpu is None else on_gpu
        wanted_scenarios = [DEFAULT_SCENARIO, *(["compiled"] if on_gpu and traits.scheduler and not is_decided else [])]
    kinds = _formats(wanted_formats, traits, sources, has_kernels=bool(on_gpu) or hardware.has_gpu_or_avx512())
    left_out = () if on_gpu or hardware.gpus() else traits.needs_gpu
    scenarios = _scenarios(wanted_scenarios, traits, sources, served_by(shared).takes_tools, left_out)
    axes = product(kinds, dtypes, scenarios)
    if traits.dtype and "float32" in dtypes:
        raise UnsuitedError(f"{traits.name} computes in 16 bits, whatever the file holds. Leave --dtype out.")
    usual = _default_dtype(traits, sources)
    cases = [shared.but(format=kind, dtype=dtype or usual, scenario=scenario) for kind, dtype, scenario in axes]
    if not mix_adapters:
        cases = [variant for case in cases for variant in _by_adapter(case, sources, traits)]
    for case in cases:
        traits_of(case)
        formats.require_derivable(case.format, sources.model)
    return distinct(cases)


def _as_launched(dtypes: list[str | None], case: Case) -> list[str | None]:
    named = served_by(case).dtype
    if (fixed := named and dtype_name(named)) and {*dtypes} - {None, fixed}:
        raise UnsuitedError(
            f"The command of --launch sets the dtype {fixed}. Leave --dtype out, or write {{dtype}} there."
        )
    return [fixed] if fixed else dtypes


def _require_attainable(case: Case, traits: Traits) -> None:
    """Refuse a release's gate that no run could pass."""
    if AVAILABLE not in case.require:
        return
    hidden = [name for name in INSIDE_CHECKS if name not in traits.inside_checks]
    if hidden and (inside := [name for name in case.require if name in (*hidden, "all")]):
        raise InputError(
            f"This run requires {', '.join(inside)}, and this server does not show its "
            f"{'weights' if traits.inside_checks else 'layers or weights'}. "
            "Require less, or give a command of `vllm serve` or `sglang serve` with --launch."
        )
    if traits.inside_checks and (reason := config_of(case).why_probes_may_not_fit):
        raise InputError(f"This run requires the check of layers, and {reason}. Give the server's URL with --engine.")


def distinct(cases: list[Case]) -> list[Case]:
    """Return the cases without repeats.

    A case whose id is taken gets a mark in its name, made of what tells the two apart.
    """
    by_id: dict[str, Case] = {}
    for case in cases:
        named = case
        while (other := by_id.setdefault(case_id(named), named)) != named:
            named = named.but(name=f"{model_name(named)}~{_mark(named, other)}")
    return list(by_id.values())


def _mark(case: Case, other: Case) -> str:
    """Return what tells this case from the other. It stays as it is when an option that both share is changed."""
    for mine, theirs in zip((case.model, *case.adapters), (other.model, *other.adapters), strict=False):
        for folder, other_folder in zip_longest(reversed(Path(mine).parts), reversed(Path(theirs).parts)):
            if folder and folder != other_folder:
                return safe_name(folder)
    stored, others = without_secrets(case).model_dump(), without_secrets(other).model_dump()
    differences: dict[str, object] = {}
    for name, value in stored.items():
        if isinstance(value, dict):
            value = {key: item for key, item in value.items() if others[name].get(key) != item}
        if stored[name] != others[name]:
            differences[name] = value
    return cache.digest(differences)[:6]


def _default_dtype(traits: Traits, sources: Sources) -> str:
    """Choose the dtype as engines choose: the checkpoint's own if that has 16 bits."""
    if sources.model.gguf:  # llama.cpp rounds its activations to the type of the matrix.
        stored = GgufWeights(sources.model, sources.original)
        return "bfloat16" if any(stored.type_of(name) == "BF16" for name in stored.names) else "float16"
    if sources.original.task != "generate" and sources.original.dtype == "float32":
        return "float16"
    return traits.dtype or ("float16" if sources.original.dtype == "float16" else "bfloat16")


def _formats(wanted: list[str], traits: Traits, sources: Sources, has_kernels: bool) -> Iterator[str]:
    for name in formats.ungrouped(wanted):
        if name == "all":
            runnable = [item for item in traits.formats if has_kernels or item not in traits.needs_avx512]
            yield from [item for item in runnable if not formats.obstacle(item, sources.model)] or ["as-is"]
        elif name == "as-is" and traits.gguf_only and not sources.model.gguf:
            yield "gguf"
        elif name not in (*traits.formats, *traits.on_request):
            choices = ", ".join(dict.fromkeys(traits.formats + traits.on_request))
            text = f"The format {name} does not suit this engine. Choose from: {choices}."
            if not traits.starts_it:
                text += " To try other formats on a server, give the command that starts it with --launch."
            elif traits.is_server and len(traits.formats) == 1:
                text += " To try other formats, write {model} in the command of --launch."
            raise UnsuitedError(text)
        elif sources.model.gguf and not traits.reads_gguf:
            raise InputError("Check a GGUF file with --engine llama.cpp, or with the URL of a server that has it.")
        else:
            yield name


def scenario_obstacle(name: str, traits: Traits, sources: Sources) -> str | None:
    if sources.original.task != "generate" and name not in pooling.SCENARIOS:
        return f"this model does not generate. Use one of: {', '.join(pooling.SCENARIOS)}"
    if SCENARIOS[name].needs_images and not takes_images(sources.original):
        return f"{sources.original.source} has no vision tower with its processor"
    if SCENARIOS[name].needs_images and (not traits.takes_images or sources.model.gguf):
        return "images are checked on vLLM. Use --engine vllm, or its server"
    if SCENARIOS[name].needs_control and not traits.scheduler:
        return "it sets or watches the engine's scheduler, which this engine does not allow. Use --engine vllm"
    if SCENARIOS[name].needs_concurrency and traits.one_at_a_time:
        return "this engine takes one request at a time. Use --engine vllm, or a server"
    if SCENARIOS[name].needs_server and not traits.is_server:
        return "it checks a server's API. Give the server's command with --launch, or its URL with --engine"
    owners = filter(None, (sources.original, *sources.adapters, sources.reference_adapter))
    if SCENARIOS[name].needs_chat and not any(
        "chat_template.jinja" in owner.files or owner.json("tokenizer_config.json").get("chat_template")
        for owner in owners
    ):
        return f"{sources.original.source} has no chat template. Use a chat model, or another scenario"
    return None


def _template_has_tools(sources: Sources) -> bool:
    for owner in filter(None, (sources.original, *sources.adapters, sources.reference_adapter)):
        path = owner.folder / "chat_template.jinja"
        if "tool_calls" in (path.read_text("utf-8") if path.is_file() else str(owner.json("tokenizer_config.json"))):
            return True
    return False


def _scenarios(
    wanted: list[str], traits: Traits, sources: Sources, takes_tools: bool, left_out: tuple[str, ...]
) -> Iterator[str]:
    for name in wanted:
        if name == "all":
            suited = (
                item for item in SCENARIOS if item not in left_out and not scenario_obstacle(item, traits, sources)
            )
            suited = (item for item in suited if item != "tools" or (takes_tools and _template_has_tools(sources)))
            yield from (item for item in suited if traits.scheduler or sources.adapters or not SCENARIOS[item].adapters)
        elif reason := scenario_obstacle(name, traits, sources):
            raise UnsuitedError(f"The scenario {name} cannot run: {reason}.")
        else:
            yield name


def _by_adapter(case: Case, sources: Sources, traits: Traits) -> Iterator[Case]:
    """Yield a case for each of the user's adapters, unless the scenario mixes them. The default does both."""
    if len(sources.adapters) <= max(1, SCENARIOS[case.scenario].adapters):
        yield case
    elif SCENARIOS[case.scenario].adapters:
        for start in range(0, len(case.adapters), 1 if sources.named_an_adapter else 2):
            yield case.but(adapters=case.adapters[start : start + (1 if sources.named_an_adapter else 2)])
    elif sources.named_an_adapter:
        yield case.but(adapters=())
        others = case.but(adapters=(), base=sources.model.source, revision=None, reference=None)
        yield from (others.but(model=adapter) for adapter in case.adapters)
    else:
        yield from (case.but(adapters=(adapter,)) for adapter in case.adapters)
    can_mix = not (traits.one_at_a_time or case.reference or case.served_model or "{adapter}" in (case.launch or ""))
    if len(sources.adapters) > 1 and case.scenario == DEFAULT_SCENARIO and can_mix:
        yield case
