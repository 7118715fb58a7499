"""Gets a case's files and requests ready. It starts no engine, and loads no reference."""

from dataclasses import dataclass, replace

from llm_parity.checkpoints import formats
from llm_parity.checkpoints.checkpoint import Checkpoint
from llm_parity.checkpoints.sources import Sources
from llm_parity.engines.config import EngineConfig
from llm_parity.engines.protocol import Deployment
from llm_parity.engines.registry import config_of, traits_of
from llm_parity.errors import InputError
from llm_parity.pipeline.planning.sources import context_of, require_fit, resolve
from llm_parity.records.case import Case, Prompt
from llm_parity.records.workload import Workload
from llm_parity.reference.case_files import CaseFiles, reference_tokenizer
from llm_parity.reference.tokenizer import ReferenceTokenizer
from llm_parity.system.progress import Say
from llm_parity.workloads.conversation import Conversation
from llm_parity.workloads.default_prompts import DEFAULT_CHATS, DEFAULT_PROMPTS, PASSAGE
from llm_parity.workloads.scenarios import SCENARIOS, Material

_LEAST_LENGTH = 1024  # One length for most workloads, so that they can share an engine.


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

    @property
    def config(self) -> EngineConfig:
        return config_of(self.case)

    @property
    def deployment(self) -> Deployment:
        """How the engine is to load the model for this workload."""
        case, config, workload, model = self.case, self.config, self.workload, self.files.engine_model
        length = max(_LEAST_LENGTH, 1 << (workload.longest - 1).bit_length())
        return Deployment(
            model=model,
            adapters=self.files.engine_adapters,
            revision=model.revision if model.is_on_hub else None,
            trust_remote_code=case.trust_remote_code,
            dtype=case.dtype or "bfloat16",
            has_own_kernels=config.has_quantised_kernels(model),
            quantise_inflight=config.quantises_with_bnb(model),
            max_length=min(self.context, length),
            least_length=workload.longest,
            total_tokens=sum(len(request.token_ids) + request.max_tokens for request in workload.requests),
            adapters_at_once=1 if workload.one_adapter_name else workload.adapter_slots or len(workload.adapters) or 1,
            chunk_tokens=workload.chunk_tokens,
            compiled=workload.compiled or bool(config.compiled),
            arguments=case.engine_args,
            config=config,
            timeout=case.timeout,
            speculative=workload.speculative,
            before_reload=(self.earlier_weights, workload) if self.earlier_weights and workload.reloaded else None,
        )


def within_context(prepared: PreparedCase, published: int | None, say: Say) -> PreparedCase:
    """Return the case with requests that fit the limit which a server publishes."""
    if published is None or published >= prepared.context:
        return prepared
    if prepared.workload.longest <= published:
        return replace(prepared, context=published)
    try:
        fitted = prepare(prepared.case, say, published)
        for request in fitted.workload.requests:  # A stored workload stays as it is.
            require_fit([len(request.token_ids)], request.max_tokens, published)
    except InputError as error:
        raise InputError(f"The server takes at most {published:,} tokens in a request. {error}") from None
    return fitted


def prepare(case: Case, say: Say, context: int | None = None) -> PreparedCase:
    sources, traits = resolve(case), traits_of(case)
    context = context or context_of(case, sources)
    tokenizer = reference_tokenizer(sources, case.trust_remote_code)
    engine_model = formats.derive(case.format, sources.model, say)
    adapters = _adapters(case, sources, say)
    if adapters and traits.gguf_only:
        raise InputError(f"{traits.name} does not read PEFT adapters. Merge it first, with `parity repair --merge`.")
    has_own = bool(sources.adapters) or formats.FORMATS[case.format].seeded_adapter
    workload = case.workload or SCENARIOS[case.scenario].build(material(case, sources, tokenizer, has_own, context))
    if max(workload.adapters, default=-1) >= len(adapters):
        raise InputError("The stored workload asks for an adapter that the case does not have. Run `parity check`.")
    files, conversation = CaseFiles.inspected(sources, engine_model, adapters, tokenizer), None
    if not case.workload and any(request.schedule.turn for request in workload.requests):
        conversation = Conversation(tokenizer, next(iter(case.prompts), None))
        workload = _opened_with(workload, conversation.first_prompt(), context)
    earlier = formats.earlier_weights(engine_model, say) if workload.reloaded else None
    return PreparedCase(case, files, workload, context, conversation, earlier)


def _opened_with(workload: Workload, prompt: list[int], context: int) -> Workload:
    """Return the workload with this first prompt. The later turns hold as much more room as it takes."""
    first, *later = workload.requests
    require_fit([len(prompt)], first.max_tokens, context)
    later = [turn.with_prompt((*prompt, *turn.token_ids)[: context - turn.max_tokens]) for turn in later]
    return workload.but(requests=(first.with_prompt(tuple(prompt)), *later))


def _adapters(case: Case, sources: Sources, say: Say) -> tuple[Checkpoint, ...]:
    """Return the user's, then seeded ones, as many as the format and the workload need."""
    wanted = max(case.workload.adapters, default=-1) + 1 if case.workload else SCENARIOS[case.scenario].adapters
    wanted = max(wanted, int(formats.FORMATS[case.format].seeded_adapter))
    seeds = range(len(sources.adapters), wanted)
    return (*sources.adapters, *(formats.seeded_adapter(sources.model, seed, say) for seed in seeds))


def material(case: Case, sources: Sources, tokenizer: ReferenceTokenizer, with_adapter: bool, context: int) -> Material:

    def encode(prompt: Prompt) -> tuple[int, ...]:
        if prompt.messages:
            return tuple(tokenizer.encode_chat(list(prompt.messages), **prompt.chat_options))
        return prompt.token_ids or tuple(tokenizer.encode(prompt.prompt or ""))

    prompts = [encode(prompt) for prompt in case.prompts]
    require_fit([len(ids) for ids in prompts], case.max_tokens, context)
    size = max(sources.original.vocab_size, tokenizer.size)
    for number, ids in enumerate(prompts, 1):
        if not ids or max(ids) >= size:
            problem = f"has token {max(ids)}, and the model has {size:,} tokens" if ids else "gives no tokens"
            raise InputError(f"Prompt {number} {problem}. Fix or remove it.")
    chats = []
    if tokenizer.has_chat_template and case.scenario in ("chat", "stop"):
        asked = [
            p if p.messages else Prompt(messages=({"role": "user", "content": p.prompt},))
            for p in case.prompts
            if not p.token_ids
        ]
        chats = [encode(prompt) for prompt in asked or DEFAULT_CHATS]
        require_fit([len(ids) for ids in chats], case.max_tokens, context)
    rope = sources.original.rope
    scaled = rope.get("rope_type") not in (None, "default")
    return Material(
        prompts=prompts or [encode(prompt)[: max(1, context - case.max_tokens)] for prompt in DEFAULT_PROMPTS],
        chats=chats,
        filler=encode(Prompt(prompt=PASSAGE)),
        max_tokens=case.max_tokens,
        adapter=0 if with_adapter else None,
        context=context,
        original_context=(rope.get("original_max_position_embeddings") or int(context / rope.get("factor", 1)))
        if scaled
        else None,
    )
