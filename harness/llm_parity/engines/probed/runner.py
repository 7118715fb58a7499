"""Runs requests on a model that a worker has loaded."""

from llm_parity.engines.probed.connection import Connection
from llm_parity.engines.probed.taps import ProbedTaps
from llm_parity.engines.protocol import Vocabulary
from llm_parity.records.pooling import Pooled
from llm_parity.records.report import EngineIdentity
from llm_parity.records.trace import ApiBehaviour, Generated, Reload, TextQuery, TextReply
from llm_parity.records.workload import Request, Workload
from llm_parity.worker.parity_worker import messages


class ProbedRunner:
    takes_token_ids = serves_base = can_truncate = True

    def __init__(
        self,
        connection: Connection,
        identity: EngineIdentity,
        taps: ProbedTaps,
        behaviour: ApiBehaviour,
        context: int | None = None,
        most_images: int = 0,
    ) -> None:
        self.most_images = most_images
        self._connection, self._taps = connection, taps
        self.identity, self.behaviour = identity, behaviour
        self.context: int | None = context or connection.deployment.context
        self.reload: Reload | None = None
        self.notes: list[str] = []
        self.other_adapters: list[str] = []

    def generate(self, workload: Workload, vocabulary: Vocabulary | None = None) -> list[Generated]:
        call = messages.Generate(
            requests=[_for_worker(request) for request in workload.requests],
            warm_cache=workload.warm_cache,
            one_adapter_name=workload.one_adapter_name,
            cache_tokens=workload.cache_tokens,
            recording=self._taps.current_recording,
        )
        return [
            Generated(
                token_ids=completion.token_ids,
                text=completion.text,
                top=[dict(step) for step in completion.top],
                finish=completion.finish,
                cached_tokens=completion.cached_tokens,
                prompt_logprobs=completion.prompt_logprobs,
                preemptions=completion.preemptions,
                prompt_ids=completion.prompt_ids,
            )
            for completion in self._connection.call(call, "generating")
        ]

    def pool(self, workload: Workload) -> list[Pooled]:
        batches = []
        for indexes in workload.batches():
            requests = [workload.pooling[index] for index in indexes]
            texts, queries = [request.text for request in requests], [request.query for request in requests]
            is_too_long = any(request.is_too_long for request in requests)
            batches.append(messages.PoolingBatch(indexes, texts, queries, is_too_long))
        call = messages.Pool(self._connection.deployment.model.task, batches, self._taps.current_recording)
        answers = sorted(self._connection.call(call, "pooling"), key=lambda answer: answer.index)
        return [Pooled(answer.values, answer.token_ids) for answer in answers]

    def text(self, query: TextQuery) -> TextReply:
        call = messages.Tokenise(query.texts, query.whole_chats, query.stop_candidates)
        reply = self._connection.call(call, "tokenising")
        return TextReply([*reply.texts], [*reply.chats], frozenset(reply.stop_tokens), reply.sampling_defaults)


def _for_worker(request: Request) -> messages.Request:
    task, schedule, chat = request.task, request.schedule, request.chat
    return messages.Request(
        token_ids=list(request.token_ids),
        adapter=request.adapter,
        max_tokens=task.max_tokens,
        sampling=messages.Sampling(**dict(task.sampling)),
        stop=list(task.stop),
        stop_at_eos=task.stop_at_eos,
        prompt_logprobs=task.prompt_logprobs,
        batch=schedule.batch,
        arrives_at=schedule.arrives_at,
        aborted=schedule.aborted,
        in_place=schedule.in_place,
        step_tokens=schedule.step_tokens,
        messages=list(chat.messages) if chat else None,
        text=chat.text if chat else None,
        images=list(chat.images) if chat else [],
    )
