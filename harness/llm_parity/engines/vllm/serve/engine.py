"""`vllm serve` behind the engine protocol. Only its address is changed."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from llm_parity.engines.config import EngineConfig
from llm_parity.engines.protocol import Deployment, LoadedEngine
from llm_parity.engines.servers.command import LOOPBACK
from llm_parity.engines.servers.engine import BOUND_TO_LOOPBACK, LaunchedEngine, filled, shown
from llm_parity.engines.servers.process import ServerProcess, claimed, free_port
from llm_parity.engines.vllm import environments, flags
from llm_parity.engines.vllm.serve import probes
from llm_parity.engines.vllm.serve.command import ServeCommand, read, recognised
from llm_parity.errors import InputError
from llm_parity.records.case import Case
from llm_parity.records.report import EngineIdentity
from llm_parity.system import cache, secrets
from llm_parity.system.progress import Say
from llm_parity.worker.parity_worker.messages import ServeArguments
from llm_parity.worker.parity_worker.vllm.plugin import SOCKET_VARIABLE

_OTHER_TRANSPORTS = ("uds", "ssl_keyfile", "ssl_certfile", "ssl_ca_certs")
_NO_PROBES = "The probes did not get into the server, so only its outputs were compared. Its log may say why."


class VllmServerEngine(LaunchedEngine):
    traits = replace(LaunchedEngine.traits, shows_insides=True)

    def __init__(self, case: Case, scratch: Path, say: Say) -> None:
        super().__init__(case, scratch, say)
        self._server: ServerProcess | None = None
        self._build: EngineIdentity | None = None
        self._key, self._socket, self._shown, self._notes = "", "", "", list[str]()

    @staticmethod
    def read_config(arguments: dict[str, Any]) -> EngineConfig:
        config, step_tokens = flags.read_config(arguments), arguments.get("max_num_batched_tokens")
        step_tokens = step_tokens if isinstance(step_tokens, int) else None
        return replace(config, compiled=not arguments.get("enforce_eager"), step_tokens=step_tokens)

    def _read(self) -> tuple[ServeCommand, ServeArguments]:
        if (command := recognised(self._case)) is None:
            raise InputError("The stored command does not start vLLM's server. Run `parity check` again.")
        return command, read(self._case, command)

    def identity(self) -> EngineIdentity:
        return self._loaded.identity if self._loaded else self._build or super().identity()

    def identify(self, case: Case, compiled: bool) -> EngineIdentity:
        parsed = self._read()[1]
        inherited = secrets.comparable_variables(parsed.greeting.inherited)
        build = environments.identity_of(parsed.greeting)
        return build.but(name="vllm-serve", inherited=inherited, argument_hashes=parsed.hashes)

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
        api_key = next(iter(parsed.arguments.get("api_key") or ()), None) or self._variable("VLLM_API_KEY")
        settings = {"command": self._shown, **secrets.redact(parsed.arguments)}
        post_mortem = self._server.post_mortem
        self._loaded = server = probes.ProbedServer(
            self._server.url, deployment, self._case.served_model, settings, post_mortem, api_key
        )
        server.identity = self._build.but(settings=server.identity.settings)
        server.follow(parsed.arguments)
        server.notes += self._notes
        if os.path.exists(self._socket):
            return server.with_probes(probes.PluginWorker(self._socket, post_mortem), deployment)
        server.notes += [_NO_PROBES] if self._socket else []
        return LoadedEngine(server, api=server)

    def _variable(self, name: str) -> str | None:
        return self._case.engine_env.get(name, os.environ.get(name))

    def _start(self, command: ServeCommand, parsed: ServeArguments, deployment: Deployment) -> ServerProcess:
        arguments, variables, self._notes = parsed.arguments, self._case.engine_env, []
        if command.is_subcommand and not parsed.has_command:
            command = command.as_module()
            self._notes.append(f"The program `vllm` of this build does not start, so `-m {command.program[-1]}` ran.")
        if any(word.startswith("--config=") for word in command.words):
            self._notes.append("vLLM ignores --config=FILE, here as in your deployment. Write it as --config FILE.")
        port = self._port(arguments.get("port"))
        words = [*filled([*command.program, *command.words], deployment, port), *self._address(arguments, port)]
        self._shown, self._socket = shown(words, port), ""
        if arguments.get("data_parallel_size", 1) == 1:  # A call to the ranks is answered by the first replica alone.
            variables = variables | self._running.enter_context(probes.offered(variables))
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
        if arguments.get("host") not in (LOOPBACK, "localhost"):
            self._notes.append(BOUND_TO_LOOPBACK)
        others = [f"--{name.replace('_', '-')}=" for name in _OTHER_TRANSPORTS if arguments.get(name)]
        if others:
            self._notes.append("For the check, the server spoke plain HTTP, in place of TLS or its socket.")
        return ["--host", LOOPBACK, "--port", str(port), *others]

    def unload(self) -> None:
        super().unload()
        self._server = None
