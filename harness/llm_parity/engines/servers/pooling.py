"""Embeddings and scores over HTTP. vLLM and llama.cpp have the same routes for them."""

import contextlib
from typing import Any

from llm_parity.engines.servers.client import Forbidden, Refused
from llm_parity.engines.servers.dialect import Dialect, Listed, number
from llm_parity.records.pooling import Pooled, PoolingRequest, Task
from llm_parity.records.workload import Workload


def pool(dialect: Dialect, model: Listed, task: Task, workload: Workload) -> list[Pooled]:
    answers: dict[int, Pooled] = {}
    for batch in workload.batches():
        for query in dict.fromkeys(workload.pooling[index].query for index in batch):
            indexes = [index for index in batch if workload.pooling[index].query == query]
            requests = [workload.pooling[index] for index in indexes]
            answers |= zip(indexes, _ask(dialect, model, task, requests), strict=True)
    return [answers[index] for index in range(len(workload.pooling))]


def _ask(dialect: Dialect, model: Listed, task: Task, requests: list[PoolingRequest]) -> list[Pooled]:
    client, texts = dialect.client, [request.text for request in requests]
    body: dict[str, Any] = {"model": model.name}
    if any(request.is_too_long for request in requests):
        body |= dialect.truncating
    if task == "score":
        reply = client.call(f"{client.api}/rerank", body | {"query": requests[0].query, "documents": texts})
        values = {item["index"]: [item["relevance_score"]] for item in reply["results"]}
    elif task == "classify":
        reply = client.call("/classify", body | {"input": texts})
        values = {item["index"]: item["probs"] for item in reply["data"]}
    else:
        reply = client.call(f"{client.api}/embeddings", body | {"input": texts, "encoding_format": "float"})
        values = {item["index"]: item["embedding"] for item in reply["data"]}
    usage = reply.get("usage") or {}
    count = int(usage.get("prompt_tokens") or usage.get("total_tokens") or 0) if len(requests) == 1 else 0
    return [
        Pooled(list(map(number, values[at])), _token_ids(dialect, model, request) or count or None)
        for at, request in enumerate(requests)
    ]


def _token_ids(dialect: Dialect, model: Listed, request: PoolingRequest) -> list[int] | int | None:
    if dialect.takes_token_ids and request.query is None and not request.is_too_long:
        with contextlib.suppress(Refused, Forbidden, KeyError):
            return dialect.tokenise(request.text, model)
    return None
