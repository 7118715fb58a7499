"""Keeps tokens and keys out of reports and logs.

No list of names can find every secret. So a variable's value is kept only where it is known to be harmless, and
commands and URLs are taken apart before their parts are judged.
"""

import contextlib
import hashlib
import json
import os
import re
import shlex
from collections.abc import Mapping
from typing import Any

REDACTED = "<redacted>"
_SECRET_NAME = re.compile(
    r"(^|_)(token|keys?|pass|pwd|pat|auth|bearer|cookies?|headers?|sig|signature|dsn|jwt)(_|$)|"
    r"secret|passw|passphrase|credential|authori[sz]ation|api_?key|(access|auth|api|hf)token"
)
_ABOUT_TOKENS = re.compile(r"(bos|eos|pad|unk|mask|start|end|stop|per)_token|token_(id|len|budget|count)|key_value")
_HARMLESS_VARIABLE = re.compile(
    r"(VLLM|SGLANG|LLAMA|GGML|CUDA|CUBLAS|CUDNN|NVIDIA|NCCL|GLOO|TORCH|PYTORCH|TORCHDYNAMO|TORCHINDUCTOR|TRITON|"
    r"FLASHINFER|HIP|ROCM|ROCR|OMP|KMP|MKL|DNNL|ONEDNN|ATEN|LD|LC)_\w+|PYTHON[A-Z]+|PATH|CC|CXX|LANG|TMPDIR|"
    r"HF_(HOME|HUB_CACHE|ENDPOINT)"
)
_SWITCH = re.compile(r"-?\d{0,5}(\.\d{1,6})?|true|false|on|off|yes|no|none|auto", re.IGNORECASE)
_PLACEHOLDER = re.compile(r"\$\{?\w+\}?|\{\w+\}")
_VARIABLE = re.compile(r"[A-Z_][A-Z0-9_]*")
_KNOWN_SHAPE = re.compile(r"\b(hf_[A-Za-z0-9]{20,}|sk-[\w-]{16,}|gh[pousr]_\w{20,}|glpat-[\w-]{16,})")
_URL = re.compile(r"(?<=\w://)(?:<redacted>|[^\s\"'<>])+")
# Long and random, but not a commit or a hash, by which wheels are filed.
_KEY_IN_A_PATH = re.compile(r"(?![0-9a-f]{40,64}$)(?=.*\d)(?=.*[A-Za-z])(?=.*[A-Za-z0-9]{16})[\w-]{20,}")
_SHORTEST = 6  # Shorter values would match ordinary text.

_secrets: set[str] = set()
_withheld: set[str] = set()
"""Values of variables about which nothing is known."""


def is_secret(name: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|\W+", "_", name).lower()
    return bool(_SECRET_NAME.search(_ABOUT_TOKENS.sub("", words)))


def _hidden(value: Any) -> str:
    """From now on, `scrub` removes it."""
    if isinstance(value, (Mapping, list, tuple)):
        for item in value.values() if isinstance(value, Mapping) else value:
            _hidden(item)
    else:
        parts = re.split(r"[\s,=]+", str(value))  # A header has its key within it.
        _secrets.update([str(value), parts[-1], *(part for part in parts if re.search(r"\d", part))])
    return REDACTED


def _url(match: re.Match[str]) -> str:
    address, asks, query = match[0].partition("?")
    place, slash, path = address.partition("/")
    user, _, host = place.rpartition("@")
    if user and user != REDACTED:
        _hidden(user.rpartition(":")[2] or user)
    folders = path.split("/")
    for at, folder in enumerate(folders[:-1]):
        if _KEY_IN_A_PATH.fullmatch(folder) or (at and folders[at - 1] == "t"):  # Channels have /t/TOKEN/.
            folders[at] = _hidden(folder)
    pairs = [pair.partition("=") for pair in query.split("&")]
    for name, _, value in pairs:
        if is_secret(name):
            _hidden(value)
    query = "&".join(f"{name}={REDACTED}" if value else name and REDACTED for name, _, value in pairs)
    return (f"{REDACTED}@" if user else "") + host + slash + "/".join(folders) + asks + query


def _variable(name: str, value: str) -> str:
    if not value or value == REDACTED or _PLACEHOLDER.fullmatch(value):
        return value
    if is_secret(name):
        return _hidden(value)
    is_path = os.path.isabs(value) and os.path.exists(os.path.dirname(value))
    if _HARMLESS_VARIABLE.fullmatch(name) or _SWITCH.fullmatch(value) or is_path:
        return scrub(value)
    scrub(value)  # It may be a URL, whose key a log may show alone.
    _withheld.add(value)
    return REDACTED


def redact_variables(variables: Mapping[str, str]) -> dict[str, str]:
    return {name: _variable(name, value) for name, value in variables.items()}


def comparable_variables(variables: Mapping[str, str]) -> dict[str, str]:
    """Without keys, which change while the case stays. Sixteen bits of a withheld value show a change, and no more."""
    shown = {name: _variable(name, value) for name, value in variables.items() if not is_secret(name)}
    marks = {name: hashlib.sha256(variables[name].encode(errors="replace")).hexdigest()[:4] for name in shown}
    return {name: marks[name] if value == REDACTED else value for name, value in shown.items()}


def redact(settings: Mapping[str, Any]) -> dict[str, Any]:
    """An engine's arguments, at any depth."""
    return {name: _setting(str(name), value) for name, value in settings.items()}


def _setting(name: str, value: Any) -> Any:
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str) and _VARIABLE.fullmatch(name):
        return _variable(name, value)
    if is_secret(name) and not (isinstance(value, (int, float)) and _SWITCH.fullmatch(str(value))):
        return _hidden(value)
    if isinstance(value, Mapping):
        return redact(value)
    if isinstance(value, (list, tuple)):
        return [_setting(name, item) for item in value]
    return scrub(value) if isinstance(value, str) else value


def redact_command(command: str) -> str:
    """As it was written, where it holds no secret."""
    try:
        words = shlex.split(command)
    except ValueError:
        words = command.split()
    clean, flag = [], ""
    for word in words:
        name, equals, value = word.partition("=")
        if word.startswith("-"):
            flag = "" if equals else word
            clean.append(f"{name}={_argument(name, value)}" if equals else word)
        else:
            clean.append(_argument(flag, word))  # A flag may take several values.
    return command if clean == words else shlex.join(clean)


def _argument(flag: str, word: str) -> str:
    if word == REDACTED or _PLACEHOLDER.fullmatch(word):
        return word
    if is_secret(flag) or flag == "-H":
        return _hidden(word)
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(table := json.loads(word), dict):
            return word if redact(table) == table else json.dumps(redact(table))
    if flag in ("-c", "-lc", "-ec") and word.split()[1:]:  # A command for a shell.
        return redact_command(word)
    name, equals, value = word.partition("=")
    if equals and (_VARIABLE.fullmatch(name) or flag in ("-e", "--env") or is_secret(name)) and "/" not in name:
        return f"{name}={_variable(name, value)}"
    return scrub(word)


def _without(values: set[str], text: str) -> str:
    for value in sorted((value for value in values if len(value) >= _SHORTEST), key=len, reverse=True):
        text = text.replace(value, REDACTED) if value not in REDACTED else text
    return text


def scrub(text: str) -> str:
    """Without any secret that this process has met, or that has a known shape."""
    text = _KNOWN_SHAPE.sub(REDACTED, _URL.sub(_url, text))
    # A path, such as PWD's or an agent's socket, is no key.
    inherited = {value for name, value in os.environ.items() if is_secret(name) and not value.startswith("/")}
    return _without(_secrets | {value for value in inherited if len(value) >= 8}, text)


def scrub_engine_output(text: str) -> str:
    """An engine may print its environment. The harness's own words may share a value with it by chance, and stay."""
    return _without(_withheld, scrub(text))
