"""A serve command behind the engine protocol. Only its address is changed."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from llm_parity.engines.protocol import Deployment, LoadedEngine
from llm_parity.engines.serve import probes
from llm_parity.engines.serve.command import Program, ServeCommand, read, recognised
from llm_parity.engines.servers.command import LOOPBACK
from llm_parity.engines.servers.engine import BOUND_TO_LOOPBACK, LaunchedEngine, filled, shown
from llm_parity.engines.servers.process import ServerProcess, claimed, free_port
from llm_parity.errors import InputError
from llm_parity.records.case import INSIDE_CHECKS, Case
from llm_parity.records.report import EngineIdentity
from llm_parity.system import cache, secrets
from llm_parity.system.progress import Say
from llm_parity.worker.parity_worker.listening import SOCKET_VARIABLE
from llm_parity.worker.parity_worker.messages import Greeting, ServeArguments

_OTHER_TRANSPORTS = ("uds", "ssl_keyfile", "ssl_certfile", "ssl_ca_certs")
_NO_PROBES = "The probes did not get into the server, so only its outputs were compared. Its log may say why."


class ProbedServerEngine(LaunchedEngine):
    traits = replace(LaunchedEngine.traits, inside_checks=INSIDE_CHECKS)
    program: ClassVar[Program]
    plugin_group: ClassVar[str]
    default_host: ClassVar[str | None] = None

    def __init__(self, case: Case, scratch: Path, say: Say) -> None:
        super().__init__(case, scratch, say)
        self._server: ServerProcess | None = None
        self._build: EngineIdentity | None = None
        self._key, self._socket, self._shown, self._notes = "", "", "", list[str]()

    def identity_of(self, greeting: Greeting) -> EngineIdentity:
        raise NotImplementedError

    def api_key(self, arguments: dict[str, Any]) -> str | None:
        raise NotImplementedError

    def why_streams_differ(self, deployment: Deployment) -> str | None:
        return None

    def _read(self) -> tuple[ServeCommand, ServeArguments]:
        if (command := recognised(self._case)) is None:
            raise InputError(f"The stored command does not start {self.program.title}. Run `parity check` again.")
        return command, read(self._case, command)

    def identity(self) -> EngineIdentity:
        return self._loaded.identity if self._loaded else self._build or super().identity()

    def identify(self, case: Case, compiled: bool) -> EngineIdentity:
        parsed = self._read()[1]
        inherited = secrets.comparable_variables(parsed.greeting.inherited)
        return self.identity_of(parsed.greeting).but(inherited=inherited, argument_hashes=parsed.hashes)

    def load(self, deployment: Deployment, fresh: bool) -> LoadedEngine:
        command, parsed = self._read()
        self._build = self.identify(self._case, False)
        adapters = [adapter.fingerprint for adapter in deployment.adapters if "{adapter}" in (self._case.launch or "")]
        content = deployment.model.fingerprint, adapters, parsed.hashes
        key = cache.digest(filled(command.words, deployment, ""), content, deployment.gpus)
        if fresh or key != self._key or self._server is None or self._server.post_mortem():
            self.unload()
            self._server, self._key = self._start(command, parsed, deployment), key
        elif self._loaded:
            self._loaded.close()
        settings = {"command": self._shown, **secrets.redact(parsed.arguments)}
        post_mortem = self._server.post_mortem
        self._loaded = server = probes.ProbedServer(
            self._server.url, deployment, self._case.served_model, settings, post_mortem, self.api_key(parsed.arguments)
        )
        server.identity = self._build.but(settings=server.identity.settings)
        server.follow(parsed.arguments)
        server.notes += self._notes
        if os.path.exists(self._socket):
            worker = probes.PluginWorker(self._socket, post_mortem)
            return server.with_probes(worker, deployment, self.why_streams_differ(deployment))
        server.notes += [_NO_PROBES] if self._socket else []
        return LoadedEngine(server, api=server)

    def _start(self, command: ServeCommand, parsed: ServeArguments, deployment: Deployment) -> ServerProcess:
        arguments, variables, self._notes = parsed.arguments, self._case.engine_env, []
        if command.is_subcommand and not parsed.has_command:
            command = command.as_module()
            name, module = self.program.name, self.program.module
            self._notes.append(f"The program `{name}` of this build does not start, so `-m {module}` ran.")
        if any(word.startswith("--config=") for word in command.words):
            ignored = f"{self.program.title} ignores --config=FILE, here as in your deployment."
            self._notes.append(f"{ignored} Write it as --config FILE.")
        port = self._port(arguments.get("port"))
        words = [*filled([*command.program, *command.words], deployment, port), *self._address(arguments, port)]
        self._shown, self._socket = shown(words, port), ""
        if self.read_config(arguments).replicas == 1:  # A call to the ranks is answered by the first replica alone.
            offered = probes.offered(self.program.name, self.plugin_group, variables)
            variables = variables | self._running.enter_context(offered)
            self._socket = variables[SOCKET_VARIABLE]
        server = ServerProcess(words, port, variables, self._case.launch_folder, deployment, self.log)
        self._running.callback(server.stop)
        return server

    def _port(self, named: int | None) -> int:
        if named and self._running.enter_context(claimed(named)):
            return named
        if named:
            self._notes.append(f"The port {named} is in use, so the server got another.")
        return free_port()

    def _address(self, arguments: dict[str, Any], port: int) -> list[str]:
        """Return flags that overrule the command's and its config file's."""
        if arguments.get("host", self.default_host) not in (LOOPBACK, "localhost"):
            self._notes.append(BOUND_TO_LOOPBACK)
        others = [f"--{name.replace('_', '-')}=" for name in _OTHER_TRANSPORTS if arguments.get(name)]
        if others:
            self._notes.append("For the check, the server spoke plain HTTP, in place of TLS or its socket.")
        return ["--host", LOOPBACK, "--port", str(port), *others]

    def unload(self) -> None:
        super().unload()
        self._server = None
