"""Puts the probes into a server through its environment, and talks to them."""

import contextlib
import os
import socket
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from llm_parity.engines.probed.connection import Connection
from llm_parity.engines.probed.taps import ProbedTaps
from llm_parity.engines.probed.weights import ProbedWeights
from llm_parity.engines.protocol import Deployment, EngineFailure, LoadedEngine, ProbeFailure, Vocabulary
from llm_parity.engines.servers.api import Forced
from llm_parity.engines.servers.loaded import LoadedServer, new_request_ids
from llm_parity.records.api import NEUTRAL, ApiAnswers, ApiRequest, Call, Message, Replies
from llm_parity.records.finding import Verdict
from llm_parity.records.trace import Generated
from llm_parity.records.workload import Workload
from llm_parity.system import cache
from llm_parity.system.processes import temporary_folder
from llm_parity.worker.parity_worker import wire
from llm_parity.worker.parity_worker.listening import SOCKET_VARIABLE
from llm_parity.worker.parity_worker.messages import Load, ParseWithEach, Returned, SamplingDefaults
from llm_parity.worker.parity_worker.probes.messages import ExpectRequests, Finish, StartRecording

_WORKER_FOLDER = Path(__file__).parents[2] / "worker"
_PLUGIN = "parity_probes"


@contextlib.contextmanager
def offered(engine: str, group: str, variables: dict[str, str]) -> Iterator[dict[str, str]]:
    """Yield the variables that make the engine load the plugin, beside the user's own."""
    with temporary_folder(Path(tempfile.gettempdir()), "parity-") as folder:  # A socket's path must be short.
        folder.chmod(0o700)
        package = folder / f"{_PLUGIN}-1.dist-info"
        package.mkdir()
        (package / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {_PLUGIN}\nVersion: 1\n")
        entry = f"{_PLUGIN} = parity_worker.{engine}.plugin:register"
        (package / "entry_points.txt").write_text(f"[{group}]\n{entry}\n")
        own = {**os.environ, **variables}
        path = os.pathsep.join(filter(None, [own.get("PYTHONPATH"), str(folder), str(_WORKER_FOLDER)]))
        name = f"{engine.upper()}_PLUGINS"
        allowed = {name: f"{own[name]},{_PLUGIN}".lstrip(",")} if name in own else {}
        yield {"PYTHONPATH": path, SOCKET_VARIABLE: str(folder / "socket"), **allowed}


class PluginWorker:
    """It takes the calls that a worker process would."""

    alive = True

    def __init__(self, path: str, post_mortem: Callable[[], EngineFailure | None]) -> None:
        self._path, self._post_mortem = path, post_mortem

    def call(self, call: wire.Call[wire.Result], doing: str, on_failure: Verdict, timeout: float) -> wire.Result:
        try:
            with socket.socket(socket.AF_UNIX) as plugin:
                plugin.settimeout(timeout)
                plugin.connect(self._path)
                plugin.sendall(wire.encode(call).encode() + b"\n")
                reply = wire.decode(plugin.makefile("rb").read())
        except (OSError, ValueError) as error:
            raise self._post_mortem() or EngineFailure.of_own_code(
                doing, f"the probes gave no answer ({error})."
            ) from None
        if isinstance(reply, Returned):
            return reply.value
        if reply.whose == "worker":
            raise EngineFailure.of_own_code(doing, reply.error)
        raise self._post_mortem() or EngineFailure.judged(on_failure, f"The engine failed while {doing}: {reply.error}")

    def stop(self) -> None:
        """Do nothing: the server is stopped as a whole."""


class ProbedServer(LoadedServer):
    """Requests go through the server's routes, while the probes record their rows."""

    _probes: tuple[Connection, ProbedTaps] | None = None
    _parsers: dict[str, str | None]

    def follow(self, arguments: dict[str, Any]) -> None:
        """Ask only for the log-probabilities that the command allows, and use only the model's own."""
        self._dialect.may_crash = True
        self._parsers = {"tool": arguments.get("tool_call_parser"), "reasoning": arguments.get("reasoning_parser")}
        if 0 <= (most := arguments.get("max_logprobs", -1)) < self._dialect.top_logprobs:
            self._dialect.top_logprobs = most
        if arguments.get("logprobs_mode", "raw_logprobs") != "raw_logprobs":
            self.behaviour = replace(self.behaviour, logprobs="never")

    def with_probes(self, worker: PluginWorker, deployment: Deployment, why_streams_differ: str | None) -> LoadedEngine:
        loaded = worker.call(
            Load({}, [], self.served_adapters), "naming its settings", "inconclusive", deployment.timeout
        )
        settings = {name: value for name, value in self.identity.settings.items() if name != "assumed_dtype"}
        self.identity = self.identity.but(
            device=loaded.device, compiled=loaded.compiled, settings=settings | loaded.settings
        )
        if (dtype := loaded.settings["dtype"]) != deployment.dtype:
            message = f"The server computes in {dtype}, and the case is in {deployment.dtype}. Give --dtype {dtype}."
            raise EngineFailure("inconclusive", message)
        # An adapter that the server has merged into its model is in no slot.
        has_slots = self.serves_base or not deployment.adapters
        connection = Connection(worker, deployment)
        taps = ProbedTaps(connection, why_streams_differ, loaded.compiled)
        self._probes = connection, taps
        if deployment.model.task != "generate":  # Its routes for those give a request no id of ours.
            why_not = "a server's rows are recorded for models that generate; give the model to --engine vllm"
            return LoadedEngine(self, None, ProbedWeights(connection, taps), why_no_taps=why_not)
        return LoadedEngine(self, taps, ProbedWeights(connection, taps) if has_slots else None, self)

    def generate(self, workload: Workload, vocabulary: Vocabulary) -> list[Generated]:
        request_ids = new_request_ids(workload)
        with self._recording(self._probes and self._probes[1].current_recording, request_ids):
            completions = self._generate(workload, vocabulary, request_ids)
        return [replace(one, top=[]) for one in completions] if self.behaviour.logprobs == "never" else completions

    def ask_api(self, requests: tuple[ApiRequest, ...]) -> ApiAnswers:
        if self._probes is None:
            return replace(super().ask_api(requests), parsers=self._parsers)
        connection, answers = self._probes[0], self._ask_api(requests, self._forcing)
        for request, answer in zip(requests, answers.replies, strict=True):
            answer.parsed_by.update(_other_parsers(connection, request, answer))
        published = connection.call(SamplingDefaults(), "naming its defaults")
        defaults = {name: published.get(name, neutral) for name, neutral in NEUTRAL.items()}
        return replace(answers, defaults=defaults, parsers=self._parsers)

    @contextlib.contextmanager
    def _forcing(self, forced: Forced) -> Iterator[None]:
        """Use a recording that keeps no rows."""
        lengths, tokens = [length for length, _ in forced.values()], [list(ids) for _, ids in forced.values()]
        with cache.scratch() as folder:
            start = StartRecording(str(folder), [], [], list(range(len(forced))), tokens, None, lengths)
            with self._recording(start, list(forced)):
                yield

    @contextlib.contextmanager
    def _recording(self, start: StartRecording | None, request_ids: list[str]) -> Iterator[None]:
        if self._probes is None or start is None:
            yield
            return
        connection = self._probes[0]
        try:
            connection.probe(start, "starting to record")
            connection.probe(ExpectRequests({name: at for at, name in enumerate(request_ids)}), "starting to record")
        except ProbeFailure as failure:
            raise EngineFailure.of_own_code("starting to record", str(failure)) from None
        try:
            yield
        finally:
            with contextlib.suppress(EngineFailure, ProbeFailure):  # What is lacking then shows as a gap.
                connection.probe(Finish(), "ending the recording")


def _other_parsers(connection: Connection, request: ApiRequest, answer: Replies) -> dict[str, Message]:
    """Return what each of the engine's parsers reads, where a whole reply is not the message that was forced."""
    if request.feature != "tools" or not answer.replies or (reply := answer.replies[0]).forced is None:
        return {}
    if not reply.is_as_forced or reply.choices[0].message.without_ids() == request.message:
        return {}
    readings = connection.call(ParseWithEach(request.body, reply.forced), "trying its other parsers")
    return {
        flag: Message(content, reasoning, tuple(Call(*call) for call in calls))
        for flag, (content, reasoning, calls) in readings.items()
    }
