"""What Hypothesis draws: lengths at block and chunk edges, shared prefixes, odd tokens, mixed batches, traffic."""

from hypothesis import strategies as st

from llm_parity.records.workload import Generate, Request, Schedule, Tokens, Workload
from llm_parity.reference.tokenizer import ReferenceTokenizer

CHUNK = 64
_EDGES = (16, 32, CHUNK, 128, 256)  # Cache blocks hold 16 tokens on a GPU, and 128 on a CPU.
_MOST_REQUESTS, _MOST_TOKENS = 4, 400


def workloads(
    tokenizer: ReferenceTokenizer,
    prompts: list[tuple[int, ...]],
    vocab_size: int,
    context: int,
    max_tokens: int,
    adapters: list[int | None],
    chunked: bool,
) -> st.SearchStrategy[Workload]:
    prose = [token for tokens in prompts for token in tokens]
    steps = min(max_tokens, 4)
    near_edge = st.builds(int.__add__, st.sampled_from(_EDGES), st.integers(-steps, 1))
    lengths = st.one_of(st.integers(1, 12), near_edge).map(lambda length: min(length, context - steps))
    special = [token for token in tokenizer.added_tokens if token < vocab_size] or prose[:1]
    odd_text = st.text(st.characters(codec="utf-8"), min_size=1, max_size=6)
    inserts = st.one_of(
        odd_text.map(lambda text: tokenizer.encode(text, special=False)),
        st.lists(st.sampled_from(special), min_size=1, max_size=3),
        st.lists(st.integers(0, min(vocab_size, tokenizer.size) - 1), min_size=1, max_size=3),
    )

    @st.composite
    def prompt(draw: st.DrawFn, earlier: list[Request]) -> tuple[int, ...]:
        length, start = draw(lengths), draw(st.integers(0, len(prose) - 1))
        tokens = [prose[(start + at) % len(prose)] for at in range(length)]
        for insert in draw(st.lists(inserts, max_size=2)):
            at = draw(st.integers(0, length - 1))
            tokens[at:at] = insert
        shares = draw(st.booleans())
        if earlier and shares:
            shared = draw(st.sampled_from(earlier)).token_ids[: draw(st.sampled_from(_EDGES))]
            return (*shared, *tokens[:12])[: context - steps]
        return tuple(tokens[:length])

    @st.composite
    def workload(draw: st.DrawFn) -> Workload:
        requests: list[Request] = []
        for _ in range(draw(st.integers(1, _MOST_REQUESTS))):
            if sum(len(request.token_ids) for request in requests) < _MOST_TOKENS // 2:
                requests.append(
                    Request(
                        input=Tokens(token_ids=draw(prompt(list(requests)))),
                        task=Generate(max_tokens=draw(st.integers(1, steps))),
                        adapter=draw(st.sampled_from(adapters)),
                        schedule=Schedule(
                            batch=(requests[-1].schedule.batch + draw(st.sampled_from((0, 0, 1)))) if requests else 0
                        ),
                    )
                )
        return Workload(requests=tuple(requests), warm_cache=True, chunk_tokens=CHUNK if chunked else None)

    @st.composite
    def traffic(draw: st.DrawFn) -> Workload:
        """Draw a workload.

        Requests come and go in a small cache. None shares a prefix, since an evicted one's rows cannot be told.
        """
        firsts = list(dict.fromkeys(prose))[: draw(st.integers(2, _MOST_REQUESTS))]
        requests = [
            Request(
                input=Tokens(token_ids=(first, *draw(prompt([]))[1:])),
                task=Generate(max_tokens=draw(st.integers(1, steps))),
                adapter=draw(st.sampled_from(adapters)),
                schedule=Schedule(
                    arrives_at=draw(st.integers(0, steps)), aborted=draw(st.sampled_from((False, False, True)))
                ),
            )
            for first in firsts
        ]
        room = draw(st.sampled_from((*_EDGES, 384, None)))
        return Workload(requests=tuple(requests), warm_cache=True, chunk_tokens=CHUNK, cache_tokens=room)

    return st.one_of(workload(), workload(), traffic()) if chunked else workload()
