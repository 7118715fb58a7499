"""Starts a server, and sends it requests."""

import os
import socket
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any

import httpx

from llm_parity.engines.repro.parts.judging import Request
from llm_parity.system.processes import Child


class Server:
    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/").removesuffix("/v1")
        self.child: Child | None = None

    def call(self, path: str, body: dict[str, Any] | None = None) -> Any:
        return self.send(path, body).raise_for_status().json()

    def send(self, path: str, body: dict[str, Any] | None) -> httpx.Response:
        key = os.environ.get("VLLM_API_KEY" if self.child else "PARITY_API_KEY")
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        with httpx.Client(headers=headers, timeout=900, trust_env="//127.0.0.1" not in self.url) as client:
            return client.request("POST" if body else "GET", self.url + path, json=body)


def serve(command: list[str], folder: str | None, **placeholders: str) -> Server:
    """Start the server on loopback, and wait until it answers. It ends with this script."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        placeholders["port"] = str(spare.getsockname()[1])
    for name, value in placeholders.items():
        command = [word.replace(f"{{{name}}}", value) for word in command]
    server = Server(f"http://127.0.0.1:{placeholders['port']}")
    server.child = Child(command, cwd=folder if folder and os.path.isdir(folder) else None)
    while server.child.process.poll() is None:
        try:
            server.call("/v1/models")
            return server
        except httpx.HTTPError as error:
            if isinstance(error, httpx.HTTPStatusError) and error.response.status_code != 503:
                raise
            time.sleep(0.5)
    raise RuntimeError("the server ended before it was ready")


def complete(server: Server, request: Request, model: str, salt: str) -> Any:
    """Return the reply in the shape that vLLM's Python class gives."""
    time.sleep(0.02 * request.get("arrives_at", 0))
    body = {"model": model, "prompt": request["prompt"], "cache_salt": salt, "repetition_penalty": 1, "top_k": -1}
    body |= {"logprobs": 5, "return_tokens_as_token_ids": True, **request["sampling"]}
    if server.child is None:  # A seed can crash vLLM on a CPU, and others may depend on this server.
        body.pop("seed", None)
    reported = server.call("/v1/completions", body)["choices"][0]["logprobs"]
    tokens = [int(name.removeprefix("token_id:")) for name in reported["tokens"]]
    logprobs = [
        {int(name.removeprefix("token_id:")): SimpleNamespace(logprob=value) for name, value in step.items()}
        for step in reported["top_logprobs"]
    ]
    return SimpleNamespace(outputs=[SimpleNamespace(token_ids=tokens, logprobs=logprobs)])


def send(
    server: Server,
    requests: list[Request],
    models: dict[Any, str],
    others: list[str],
    keep_cache: bool,
    complete: Any = complete,
) -> list[Any]:
    """Send each batch's requests at once. `others` are adapters that are asked for beside them, and not judged."""
    replies, salt = {}, uuid.uuid4().hex
    for number in sorted({request.get("batch", 0) for request in requests}):
        salt = salt if keep_cache else uuid.uuid4().hex
        with ThreadPoolExecutor(8) as pool:
            for index, request in enumerate(requests):
                if request.get("batch", 0) == number:
                    for other in others if request.get("beside_adapters") else ():
                        pool.submit(complete, server, request, other, salt)
                    replies[index] = pool.submit(complete, server, request, models[request.get("adapter")], salt)
    return [replies[index].result() for index in range(len(requests))]


def served_text_faults(
    server: Server, model: str, tokenizer: Any, texts: list[str], chats: list[dict[str, Any]]
) -> int:
    pairs = [({"prompt": text}, tokenizer(text).input_ids) for text in texts]
    for chat in chats:
        options = {"tools": chat.get("tools"), **chat.get("chat_template_kwargs", {})}
        ids = tokenizer.apply_chat_template(chat["messages"], add_generation_prompt=True, return_dict=False, **options)
        pairs.append((chat, ids))
    faults = 0
    for body, right in pairs:
        if (served := server.call("/tokenize", {"model": model, **body})["tokens"]) != right:
            print(f"The server makes {served} of {body!r}, and transformers {right} <-- FAULT")
            faults += 1
    return faults
