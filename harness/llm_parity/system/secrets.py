"""Keeps tokens and keys out of reports and logs.

No list of names can find every secret. So a variable's value is kept only where it is known to be harmless, and
commands and URLs are taken apart before their parts are judged.
"""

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
_FLAG = re.compile(r"--[a-z][a-z_.-]*(=.*)?", re.DOTALL)
_SHORT_FLAG = re.compile(r"-[A-Za-z]{1,3}")
# A name and its value in text that is neither JSON nor a command: `a=1,password=X`, or `{'password': 'X'}`.
_PAIR = re.compile(r"""(?<![\w.-])(?P<name>[\w.-]+)(?:["']?:\s*|=)(?=(?P<value>"[^"]*"|'[^']*'|[^\s"',;&{}\[\]]+))""")
_MOST_DEPTH = 32
_SHORTEST = 6  # Shorter values would match ordinary text.

_secrets: set[str] = set()
_withheld: set[str] = set()
"""Values of variables about which nothing is known."""


def is_secret(name: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|\W+", "_", name).lower()
    return bool(_SECRET_NAME.search(_ABOUT_TOKENS.sub("", words)))


def _hidden(value: Any) -> str:
    """Return a placeholder for a secret. From now on, `scrub` removes it."""
    if isinstance(value, (Mapping, list, tuple)):
        for item in value.values() if isinstance(value, Mapping) else value:
            _hidden(item)
    else:
        # A header has its key within it, and a shell's word may end in a separator.
        parts = re.split(r"[\s,=;&|]+", str(value).strip("\"';&|)"))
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
        return _text(value)
    _text(value)  # It may hold a key, which a log may show alone.
    _withheld.add(value)
    return REDACTED


def without_withheld(arguments: dict[str, Any]) -> dict[str, Any]:
    """Return only the arguments that `redact` leaves whole."""
    return {name: value for name, value in redact(arguments).items() if REDACTED not in str(value)}


def redact_variables(variables: Mapping[str, str]) -> dict[str, str]:
    return {name: _variable(name, value) for name, value in variables.items()}


def comparable_variables(variables: Mapping[str, str]) -> dict[str, str]:
    """Return the variables without keys, which change while the case stays.

    Sixteen bits of a withheld value show a change, and no more.
    """
    shown = {name: _variable(name, value) for name, value in variables.items() if not is_secret(name)}
    marks = {name: hashlib.sha256(variables[name].encode(errors="replace")).hexdigest()[:4] for name in shown}
    return {name: marks[name] if value == REDACTED else value for name, value in shown.items()}


def redact(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Redact an engine's arguments, at any depth."""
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
        is_command = all(isinstance(item, str) for item in value)
        return _words(list(value)) if is_command else [_setting(name, item) for item in value]
    return _text(value) if isinstance(value, str) else value


def redact_command(command: str) -> str:
    """Redact a command. It stays as it was written where it holds no secret."""
    return _command(command, depth=0)


def _command(command: str, depth: int) -> str:
    try:
        words = shlex.split(command)
    except ValueError:
        words = [word.strip("\"'") for word in command.split()]
    clean = _words(words, depth)
    return command if clean == words else shlex.join(clean)


def _words(words: list[str], depth: int = 0) -> list[str]:
    clean, flag, previous = [], "", ""
    for word in words:
        name, equals, value = word.partition("=")
        if _is_flag(word, flag, follows_flag=previous == flag):
            flag = "" if equals else word
            clean.append(f"{name}={_argument(name, value, depth)}" if equals else word)
        else:
            clean.append(_argument(flag, word, depth))  # A flag may take several values.
        previous = word
    return clean


def _is_flag(word: str, last_flag: str, follows_flag: bool) -> bool:
    """Return whether a word is a flag. A key may begin with a dash too, and so may a quoted list of arguments."""
    if not word.startswith("-") or len(word.partition("=")[0].split()) > 1:
        return False
    if not is_secret(last_flag):
        return True
    return bool(_FLAG.fullmatch(word) or (_SHORT_FLAG.fullmatch(word) and not follows_flag))


def _argument(flag: str, word: str, depth: int) -> str:
    if word == REDACTED or _PLACEHOLDER.fullmatch(word):
        return word
    if is_secret(flag) or flag == "-H":
        return _hidden(word)
    name, equals, value = word.partition("=")
    is_name = equals and re.fullmatch(r"[\w.-]+", name)
    if is_name and (_VARIABLE.fullmatch(name) or flag in ("-e", "--env") or is_secret(name)):
        starts_a_command = len(value.split()) > 1 and flag not in ("-e", "--env") and not is_secret(name)
        if not starts_a_command:
            return f"{name}={_variable(name, value)}"
    return _text(word, depth)


def _text(text: str, depth: int = 0) -> str:
    """Redact a value that may itself be JSON, a command or a list of pairs, at any depth of quoting."""
    if depth > _MOST_DEPTH:
        return _hidden(text)
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError):
        parsed = None
    if isinstance(parsed, (dict, list, str)):
        clean = _setting("", parsed)
        return text if clean == parsed else json.dumps(clean)
    if not re.search(r"\s", text):
        return scrub(_pairs(text))
    # Pairs come first only in a literal: in a command, the rules for its words are the finer ones.
    text = _pairs(text) if text.lstrip().startswith(("{", "[")) else text
    return scrub(_pairs(_command(text, depth + 1)))


def _pairs(text: str) -> str:
    for match in reversed(list(_PAIR.finditer(text))):
        value = match["value"].strip("\"'")
        is_harmless = REDACTED in value or _SWITCH.fullmatch(value) or value.startswith(("$", "//"))
        if is_secret(match["name"]) and not is_harmless:
            start, end = match.span("value")
            text = text[:start] + match["value"].replace(value, _hidden(value)) + text[end:]
    return text


def _without(values: set[str], text: str) -> str:
    for value in sorted((value for value in values if len(value) >= _SHORTEST), key=len, reverse=True):
        text = text.replace(value, REDACTED) if value not in REDACTED else text
    return text


def scrub(text: str) -> str:
    """Return the text without any secret that this process has met, or that has a known shape."""
    text = _KNOWN_SHAPE.sub(REDACTED, _URL.sub(_url, text))
    # A path, such as PWD's or an agent's socket, is no key.
    inherited = {value for name, value in os.environ.items() if is_secret(name) and not value.startswith("/")}
    return _without(_secrets | {value for value in inherited if len(value) >= 8}, text)


def scrub_engine_output(text: str) -> str:
    """Scrub it, also of withheld variables.

    An engine may print its environment. The harness's own words may share a value with it by chance, and stay.
    """
    return _without(_withheld, scrub(text))
