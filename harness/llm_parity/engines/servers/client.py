"""JSON over HTTP, with bounded retries. A server that does not answer gives no judgement, and never a divergence."""

import json
import os
import re
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import tenacity

from llm_parity.engines.protocol import EngineFailure
from llm_parity.errors import describe
from llm_parity.system import secrets

KEY_VARIABLE = "PARITY_API_KEY"
_TRIES = 4
_FIRST_WAIT, _LONGEST_WAIT = 0.5, 30.0
_REPLY_LIMIT = 128 * 2**20
Answer = TypeVar("Answer")


class Refused(EngineFailure):
    """The server understood, and said no."""

    def __init__(self, message: str, reply: bytes, status: int) -> None:
        super().__init__("inconclusive", message)
        self.reply, self.status = reply, status


class Forbidden(EngineFailure):
    """The key is wrong, or a gateway keeps this route closed."""


@dataclass
class _Unusable(Exception):
    """Another try may go better."""

    problem: str
    retry_after: str = ""
    timed_out: bool = False

    def __str__(self) -> str:
        return self.problem


def _gives_up(state: Any) -> bool:
    return bool(state.attempt_number >= (2 if state.outcome.exception().timed_out else _TRIES))


def _wait(state: Any) -> float:
    asked = state.outcome.exception().retry_after
    return min(float(asked) if asked.isdecimal() else _FIRST_WAIT * 2 ** (state.attempt_number - 1), _LONGEST_WAIT)


def _start_of(reply: bytes) -> str:
    """Return the start of a reply, scrubbed before it is cut, so that no half of a key stays."""
    return secrets.scrub(reply[:4096].decode(errors="replace"))[:400]


class Client:
    def __init__(self, url: str, timeout: float, key: str | None = None) -> None:
        import httpx

        self.url, self._timeout = url.rstrip("/").removesuffix("/v1"), timeout
        self.api = "/v1"
        """Where OpenAI's routes are, below the URL."""
        key = key or os.environ.get(KEY_VARIABLE, "").strip()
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
        return self._retried(path, lambda: self._call_once(path, body, must_be_json, final))

    def post(self, path: str, body: dict[str, Any]) -> bytes:
        """Return a reply or a stream as it came. An internal error is a refusal: it may be what the request shows."""
        return self._retried(path, lambda: self._content(path, body, lambda status, content: status == 500)[0])

    def _retried(self, path: str, attempt: Callable[[], Answer]) -> Answer:
        retrying = tenacity.Retrying(retry=tenacity.retry_if_exception_type(_Unusable), stop=_gives_up, wait=_wait)
        try:
            return retrying(attempt)
        except tenacity.RetryError as error:
            last = error.last_attempt
            message = (
                f"{self.url}{path} gave no usable answer in {last.attempt_number} tries; the last gave "
                f"{last.exception()}. Check the address, and the server's own log."
            )
            raise EngineFailure("inconclusive", message) from None

    def _call_once(
        self, path: str, body: dict[str, Any] | None, must_be_json: bool, final: re.Pattern[bytes] | None
    ) -> Any:
        content, retry_after = self._content(path, body, lambda status, reply: bool(final and final.search(reply)))
        try:
            return json.loads(content)
        except (ValueError, RecursionError):
            if not must_be_json:
                return None
            raise _Unusable(f"a malformed reply, which is not JSON: {_start_of(content)[:80]!r}", retry_after) from None

    def _content(
        self, path: str, body: dict[str, Any] | None, is_final: Callable[[int, bytes], bool]
    ) -> tuple[bytes, str]:
        """Return the reply, and any Retry-After."""
        import httpx

        try:
            status, retry_after, content = self._send(path, body)
        except httpx.ReadTimeout:
            raise _Unusable(f"no answer in {self._timeout:g} s", timed_out=True) from None
        except httpx.HTTPError as error:
            raise _Unusable(describe(error, 200)) from None
        if status in (401, 403):
            raise Forbidden("inconclusive", f"{self.url}{path} wants a key (HTTP {status}). Set {KEY_VARIABLE}.")
        if status != 200:
            problem = f"HTTP {status}: {_start_of(content)}"
            if status == 501 or is_final(status, content) or (status < 500 and status not in (408, 429)):
                raise Refused(f"{self.url}{path} refused the request with {problem}", content, status)
            raise _Unusable(problem, retry_after)
        return content, retry_after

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
