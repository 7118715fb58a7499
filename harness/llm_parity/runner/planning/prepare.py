"""Gets everything ready for a case, short of starting the engine."""

from dataclasses import dataclass

from llm_parity.checkpoints import formats
from llm_parity.checkpoints.checkpoint import Checkpoint
from llm_parity.checkpoints.inspection import inspect_model, inspect_pair
from llm_parity.checkpoints.inspection.conversion import inspect_gguf, inspect_values
from llm_parity.engines.protocol import Deployment, Traits
from llm_parity.engines.registry import traits_of
from llm_parity.errors import InputError
from llm_parity.records.case import Case, Prompt, Workload
from llm_parity.records.finding import Finding
from llm_parity.records.trace import TextQuery
from llm_parity.reference.device import require_device
from llm_parity.reference.models.reference import computing
from llm_parity.reference.tokenizer import ReferenceTokenizer, tokenizer_for
from llm_parity.runner.measure.reference_plan import ReferencePlan, decide, quantises_inflight
from llm_parity.runner.planning.sources import Sources, context_of, require_fit, resolve
from llm_parity.system.progress import Say
from llm_parity.workloads.default_prompts import DEFAULT_CHATS, DEFAULT_PROMPTS, PASSAGE, TOKENIZER_PROBES
from llm_parity.workloads.scenarios import SCENARIOS, Material

_LEAST_LENGTH = 1024  # One length for most workloads, so that they can share an engine.
_MOST_TEXTS = 32


@dataclass(frozen=True)
class Prepared:
    case: Case
    traits: Traits
    sources: Sources
    served: Checkpoint
    adapters: tuple[Checkpoint, ...]
    tokenizer: ReferenceTokenizer
    workload: Workload
    intent: ReferencePlan
    inspection: list[Finding]

    def deployment(self, gpus: tuple[str, ...] = ()) -> Deployment:
        case, workload, context = self.case, self.workload, context_of(self.case, self.sources)
        return Deployment(
            model=self.served,
            adapters=self.adapters,
            revision=self.served.revision if self.served.is_on_hub else None,
            trust_remote_code=case.trust_remote_code,
            dtype=self.intent.truth.dtype,
            quantise_inflight=quantises_inflight(case, self.served),
            max_length=min(context, max(_LEAST_LENGTH, 1 << (workload.longest - 1).bit_length())),
            total_tokens=sum(len(request.token_ids) + request.max_tokens for request in workload.requests),
            adapters_at_once=1 if workload.one_adapter_name else workload.adapter_slots or len(workload.adapters) or 1,
            chunk_tokens=workload.chunk_tokens,
            compiled=workload.compiled or case.engine_args.get("enforce_eager") is False,
            arguments=case.engine_args,
            timeout=case.timeout,
            gpus=gpus,
        )

    @property
    def text_query(self) -> TextQuery:
        prompts = (self.case.prompts or DEFAULT_PROMPTS)[:_MOST_TEXTS]
        added = list(self.tokenizer.added_tokens.values())
        texts = [*(prompt.prompt for prompt in prompts if prompt.prompt), *TOKENIZER_PROBES]
        texts += ["a".join(["", *dict.fromkeys(added[:16] + added[-48:]), ""])] if added else []
        room = self.deployment().max_length
        chats = [prompt for prompt in prompts if prompt.messages] or DEFAULT_CHATS
        return TextQuery(
            [text for text in texts if len(self.tokenizer.encode(text)) < room - 16],
            [list(chat.messages or ()) for chat in chats] if self.tokenizer.has_chat_template else [],
            self.tokenizer.stop_candidates,
        )


def prepare(case: Case, say: Say) -> Prepared:
    sources, traits = resolve(case), traits_of(case)
    if case.reference_device:
        require_device(case.reference_device)
    own = sources.reference_adapter or next(iter(sources.adapters), None)
    tokenizer = tokenizer_for(sources.original, own, case.trust_remote_code)
    served = formats.derive(case.format, sources.model, say)
    adapters = _adapters(case, sources, say)
    if adapters and traits.gguf_only:
        raise InputError(f"{traits.name} does not read PEFT adapters. Merge it first, with `parity repair --merge`.")
    has_own = bool(sources.adapters) or formats.FORMATS[case.format].seeded_adapter
    workload = case.workload or SCENARIOS[case.scenario].build(material(case, sources, tokenizer, has_own))
    if max(workload.adapters, default=-1) >= len(adapters):
        raise InputError("The stored workload asks for an adapter that the case does not have. Run `parity check`.")
    intent = decide(case, sources, served, adapters, say)
    findings = _inspect(sources, served, intent)
    return Prepared(case, traits, sources, served, adapters, tokenizer, workload, intent, findings)


def _adapters(case: Case, sources: Sources, say: Say) -> tuple[Checkpoint, ...]:
    """The user's, then seeded ones, as many as the format and the workload need."""
    wanted = max(case.workload.adapters, default=-1) + 1 if case.workload else SCENARIOS[case.scenario].adapters
    wanted = max(wanted, int(formats.FORMATS[case.format].seeded_adapter))
    seeds = range(len(sources.adapters), wanted)
    return (*sources.adapters, *(formats.seeded_adapter(sources.model, seed, say) for seed in seeds))


def material(case: Case, sources: Sources, tokenizer: ReferenceTokenizer, with_adapter: bool) -> Material:
    context = context_of(case, sources)

    def encode(prompt: Prompt) -> tuple[int, ...]:
        if prompt.messages:
            return tuple(tokenizer.encode_chat(list(prompt.messages)))
        return prompt.token_ids or tuple(tokenizer.encode(prompt.prompt or ""))

    prompts = [encode(prompt) for prompt in case.prompts]
    require_fit([len(ids) for ids in prompts], case.max_tokens, context)
    size = max(sources.original.vocab_size, tokenizer.size)
    for number, ids in enumerate(prompts, 1):
        if not ids or max(ids) >= size:
            problem = f"has token {max(ids)}, and the model has {size:,} tokens" if ids else "gives no tokens"
            raise InputError(f"Prompt {number} {problem}. Mend or remove it.")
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
        prompts=prompts or [encode(prompt)[: context - case.max_tokens] for prompt in DEFAULT_PROMPTS],
        chats=chats,
        filler=encode(Prompt(prompt=PASSAGE)),
        max_tokens=case.max_tokens,
        adapter=0 if with_adapter else None,
        context=context,
        original_context=(rope.get("original_max_position_embeddings") or int(context / rope.get("factor", 1)))
        if scaled
        else None,
    )


def _inspect(sources: Sources, served: Checkpoint, intent: ReferencePlan) -> list[Finding]:
    findings = list(inspect_gguf(served, sources.original)) if served.gguf else inspect_model(served)
    for adapter in sources.adapters:
        findings += inspect_pair(adapter, sources.model)
    named = sources.reference_model
    merged = sources.reference_adapter is not None and not sources.adapters
    is_copy = merged or (named is not None and named.fingerprint != sources.model.fingerprint)
    if is_copy and not served.gguf and intent.weights_comparable and not (intent.bases_differ or intent.unmodelled):
        with computing():
            findings += inspect_values(intent.truth.engine_weights, intent.original, sources.original)
    return findings
