"""JSON over HTTP, with bounded retries. A server that does not answer gives no judgement, and never a divergence."""

import json
import os
import re
import time
from typing import Any

from llm_parity.engines.protocol import EngineFailure
from llm_parity.errors import describe
from llm_parity.system import secrets

KEY_VARIABLE = "PARITY_API_KEY"
_TRIES = 4
_FIRST_WAIT, _LONGEST_WAIT = 0.5, 30.0
_REPLY_LIMIT = 128 * 2**20


class Refused(EngineFailure):
    """The server understood, and said no."""

    def __init__(self, message: str, reply: bytes) -> None:
        super().__init__("inconclusive", message)
        self.reply = reply


class Forbidden(EngineFailure):
    """The key is wrong, or a gateway keeps this route closed."""


def _start_of(reply: bytes) -> str:
    """Return the start of a reply, scrubbed before it is cut, so that no half of a key stays."""
    return secrets.scrub(reply[:4096].decode(errors="replace"))[:400]


class Client:
    def __init__(self, url: str, timeout: float) -> None:
        import httpx

        self.url, self._timeout = url.rstrip("/").removesuffix("/v1"), timeout
        self.api = "/v1"
        """Where OpenAI's routes are, below the URL."""
        key = os.environ.get(KEY_VARIABLE, "").strip()
        # Redirects are not followed, so the key goes to the named host alone.
        self._http = httpx.Client(
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=httpx.Timeout(timeout, connect=min(timeout, 10)),
            trust_env=httpx.URL(url).host not in ("127.0.0.1", "localhost", "::1"),
        )

    def status(self, path: str) -> int | None:
        import httpx

        try:
            return self._http.get(self.url + path, timeout=5).status_code
        except httpx.HTTPError:
            return None

    def optional(self, path: str, body: dict[str, Any] | None = None) -> Any:
        """Call a route. Return None where the server has no such route, or keeps it closed."""
        try:
            return self.call(path, body, must_be_json=False)
        except (Refused, Forbidden):
            return None

    def call(
        self,
        path: str,
        body: dict[str, Any] | None = None,
        must_be_json: bool = True,
        final: re.Pattern[bytes] | None = None,
    ) -> Any:
        """Call a route. An error reply that `final` matches is a refusal, whatever its status."""
        import httpx

        for attempt in range(_TRIES):
            wait = _FIRST_WAIT * 2**attempt
            try:
                status, retry_after, content = self._send(path, body)
            except httpx.ReadTimeout:
                problem = f"no answer in {self._timeout:g} s"
                if attempt:
                    break
            except httpx.HTTPError as error:
                problem = describe(error, 200)
            else:
                problem = f"HTTP {status}: {_start_of(content)}"
                if status in (401, 403):
                    raise Forbidden(
                        "inconclusive", f"{self.url}{path} wants a key (HTTP {status}). Set {KEY_VARIABLE}."
                    )
                if status == 200:
                    try:
                        return json.loads(content)
                    except (ValueError, RecursionError):
                        if not must_be_json:
                            return None
                        problem = f"a malformed reply, which is not JSON: {_start_of(content)[:80]!r}"
                elif status == 501 or (final and final.search(content)) or (status < 500 and status not in (408, 429)):
                    raise Refused(f"{self.url}{path} refused the request with {problem}", content)
                wait = min(float(retry_after), _LONGEST_WAIT) if retry_after.isdecimal() else wait
            if attempt < _TRIES - 1:
                time.sleep(wait)
        message = f"{self.url}{path} gave no usable answer in {attempt + 1} tries; the last gave {problem}."
        raise EngineFailure("inconclusive", f"{message} Check the address, and the server's own log.")

    def _send(self, path: str, body: dict[str, Any] | None) -> tuple[int, str, bytes]:
        import httpx

        deadline, content = time.monotonic() + self._timeout, bytearray()
        with self._http.stream("GET" if body is None else "POST", self.url + path, json=body) as reply:
            for chunk in reply.iter_bytes():
                content += chunk
                if len(content) > _REPLY_LIMIT:
                    raise EngineFailure("inconclusive", f"{self.url}{path} sent over {_REPLY_LIMIT >> 20} MB.")
                if time.monotonic() > deadline:
                    raise httpx.ReadTimeout("the reply trickles")
            return reply.status_code, reply.headers.get("retry-after", ""), bytes(content)

    def close(self) -> None:
        self._http.close()
