"""Shrinks the workload of a model that does not generate, to the fewest texts and words."""

from llm_parity.bisect.search import fewest, least
from llm_parity.bisect.workload import Fails
from llm_parity.records.pooling import PoolingRequest
from llm_parity.records.workload import Workload
from llm_parity.reference.tokenizer import ReferenceTokenizer


def shrink_pooling(workload: Workload, fails: Fails, tokenizer: ReferenceTokenizer) -> None:
    def holds(change: str, requests: list[PoolingRequest]) -> bool:
        return fails(change, workload.but(pooling=tuple(requests)))

    def cut(request: PoolingRequest, words: int) -> PoolingRequest:
        text = " ".join(request.text.split(" ")[:words])
        length = tokenizer.count(text, request.query)
        is_too_long = request.is_too_long and length > request.length
        return request.but(text=text, length=min(length, request.length), is_too_long=is_too_long)

    kept = fewest(workload.pooling, lambda requests: holds(f"{len(requests)} texts", requests))

    def shorten(at: int) -> None:
        def holds_with(words: int) -> bool:
            return holds(f"at most {words} words in text {at}", [*kept[:at], cut(kept[at], words), *kept[at + 1 :]])

        kept[at] = cut(kept[at], least(len(kept[at].text.split(" ")), holds_with))

    for at in range(len(kept)):
        shorten(at)
