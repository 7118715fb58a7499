"""Gets a case's files and requests ready. It starts no engine, and loads no reference."""

from dataclasses import dataclass, replace

from llm_parity.checkpoints import formats
from llm_parity.checkpoints.checkpoint import Checkpoint
from llm_parity.checkpoints.inspection.settings import takes_images
from llm_parity.checkpoints.sources import Sources
from llm_parity.engines.config import EngineConfig
from llm_parity.engines.protocol import Deployment, LoadedEngine
from llm_parity.engines.registry import config_of, traits_of
from llm_parity.errors import InputError
from llm_parity.pipeline.planning.material import abilities_of, material, pooling_material
from llm_parity.pipeline.planning.sources import context_of, require_fit, resolve
from llm_parity.records.case import Case
from llm_parity.records.workload import Workload
from llm_parity.reference.case_files import CaseFiles, reference_tokenizer
from llm_parity.system.progress import Say
from llm_parity.workloads.conversation import Conversation
from llm_parity.workloads.material import Ability
from llm_parity.workloads.pooling import pooling_workload
from llm_parity.workloads.scenarios import SCENARIOS


@dataclass(frozen=True)
class PreparedCase:
    """A case with its files at hand and its workload built."""

    case: Case
    files: CaseFiles
    workload: Workload
    context: int
    """The longest sequence that the model and the engine both take."""
    conversation: Conversation | None = None
    """Where the prompts of later turns are not yet known."""
    earlier_weights: Checkpoint | None = None
    """What the engine starts on, where it is to reload."""
    abilities: frozenset[Ability] = frozenset()
    """What the workload takes the engine to be able to do."""

    @property
    def config(self) -> EngineConfig:
        return config_of(self.case)

    @property
    def deployment(self) -> Deployment:
        """How the engine is to load the model for this workload."""
        case, config, workload, model = self.case, self.config, self.workload, self.files.engine_model
        return Deployment(
            model=model,
            original=self.files.sources.original if model.gguf else model,
            adapters=self.files.engine_adapters,
            revision=model.revision if model.is_on_hub else None,
            trust_remote_code=case.trust_remote_code,
            dtype=case.dtype or "bfloat16",
            has_own_kernels=config.has_quantised_kernels(model),
            quantise_inflight=config.quantises_with_bnb(model),
            context=self.context,
            least_length=workload.longest,
            total_tokens=sum(workload.lengths),
            adapters_at_once=1 if workload.one_adapter_name else workload.adapter_slots or len(workload.adapters) or 1,
            chunk_tokens=workload.chunk_tokens,
            compiled=workload.compiled or bool(config.compiled),
            arguments=case.engine_args,
            config=config,
            timeout=case.timeout,
            speculative=workload.speculative,
            has_tower=traits_of(case).takes_images and not model.gguf and takes_images(model),
            before_reload=(self.earlier_weights, workload) if self.earlier_weights and workload.reloaded else None,
        )


def fitted_to(engine: LoadedEngine, prepared: PreparedCase, say: Say) -> PreparedCase:
    """Return the case with requests that fit what the engine shows only once it is loaded."""
    runner = engine.runner
    context = min(prepared.context, runner.context or prepared.context)
    has = {
        "token-ids": runner.takes_token_ids,
        "known-context": runner.context is not None,
        "base-requests": runner.serves_base,
        "other-adapters": bool(runner.other_adapters),
        "forced-replies": engine.taps is not None,
        "truncation": runner.can_truncate,
    }
    if "images" in prepared.abilities:
        has |= {"images": runner.most_images > 0, "two-images": runner.most_images > 1}
    abilities = frozenset(ability for ability in prepared.abilities if has.get(ability, True))
    is_as_hoped = abilities == prepared.abilities and (context == prepared.context or not prepared.workload.api)
    if prepared.workload.longest <= context and (is_as_hoped or prepared.case.workload):
        return replace(prepared, context=context)
    try:
        fitted = prepare(prepared.case, say, context, abilities)
        for request in fitted.workload.requests:  # A stored workload stays as it is.
            require_fit([len(request.token_ids)], request.max_tokens, context)
    except InputError as error:
        if context == prepared.context:
            raise
        raise InputError(f"The engine takes at most {context:,} tokens in a request. {error}") from None
    return fitted


def prepare(
    case: Case, say: Say, context: int | None = None, abilities: frozenset[Ability] | None = None
) -> PreparedCase:
    sources, traits = resolve(case), traits_of(case)
    context = context or context_of(case, sources)
    tokenizer = reference_tokenizer(sources, case.trust_remote_code)
    engine_model = formats.derive(case.format, sources.model, say)
    adapters = _adapters(case, sources, say)
    if adapters and traits.gguf_only:
        raise InputError(f"{traits.name} does not read PEFT adapters. Merge it first, with `parity repair --merge`.")
    has_own = bool(sources.adapters) or formats.FORMATS[case.format].seeded_adapter
    abilities = abilities_of(traits, sources) if abilities is None else abilities
    build = SCENARIOS[case.scenario].build
    if case.workload:
        workload = case.workload
    elif sources.original.task == "generate":
        workload = build(material(case, sources, tokenizer, has_own, context, abilities))
    else:
        workload = pooling_workload(
            pooling_material(case, sources.original, tokenizer, context, abilities), case.scenario
        )
    if max(workload.adapters, default=-1) >= len(adapters):
        raise InputError("The stored workload asks for an adapter that the case does not have. Run `parity check`.")
    files, conversation = CaseFiles.inspected(sources, engine_model, adapters, tokenizer), None
    if not case.workload and any(request.schedule.turn for request in workload.requests):
        conversation = Conversation(tokenizer, next(iter(case.text_prompts), None))
        workload = _opened_with(workload, conversation.first_prompt(), context)
    earlier = formats.earlier_weights(engine_model, say) if workload.reloaded else None
    return PreparedCase(case, files, workload, context, conversation, earlier, abilities)


def _opened_with(workload: Workload, prompt: list[int], context: int) -> Workload:
    """Return the workload with this first prompt. The later turns hold as much more room as it takes."""
    first, *later = workload.requests
    require_fit([len(prompt)], first.max_tokens, context)
    later = [turn.with_prompt((*prompt, *turn.token_ids)[: context - turn.max_tokens]) for turn in later]
    return workload.but(requests=(first.with_prompt(tuple(prompt)), *later))


def _adapters(case: Case, sources: Sources, say: Say) -> tuple[Checkpoint, ...]:
    """Return the user's, then seeded ones, as many as the format and the workload need."""
    wanted = SCENARIOS[case.scenario].adapters if traits_of(case).scheduler else 0
    wanted = max(case.workload.adapters, default=-1) + 1 if case.workload else wanted
    wanted = max(wanted, int(formats.FORMATS[case.format].seeded_adapter))
    seeds = range(len(sources.adapters), wanted)
    return (*sources.adapters, *(formats.seeded_adapter(sources.model, seed, say) for seed in seeds))
