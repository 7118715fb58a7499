"""Text going in: tokenisation, added tokens, BOS, the chat template, and the stop tokens."""

from collections.abc import Iterator
from typing import Any, Protocol

from llm_parity.checks.result import CheckResult
from llm_parity.records.finding import (
    Finding,
    did_not_run,
    error,
    errors_in,
    first_of_each_code,
    info,
    listing,
    warning,
)
from llm_parity.records.symptoms import symptom_of
from llm_parity.records.trace import Remedies, TextQuery, TextReply
from llm_parity.records.workload import shared_length

_BEFORE, _SHOWN = 16, 100
TOOLS_IN_ORDER = "Give each tool a name, a description and parameters, in that order."


class Tokenizer(Protocol):
    @property
    def has_chat_template(self) -> bool: ...
    @property
    def bos(self) -> int | None: ...
    @property
    def eos(self) -> int | None: ...
    @property
    def added_tokens(self) -> dict[int, str]: ...
    @property
    def stop_tokens(self) -> set[int]: ...
    @property
    def stop_strings(self) -> list[str]: ...
    @property
    def turn_end(self) -> int | None: ...
    def encode(self, text: str) -> list[int]: ...
    def encode_by_file(self, text: str, special: bool = True) -> list[int] | None: ...
    def encode_chat(self, messages: list[dict[str, Any]], **options: Any) -> list[int]: ...
    def decode(self, token_ids: list[int], skip_special: bool = False) -> str: ...
    def decode_after(self, before: list[int], token_ids: list[int], skip_special: bool = False) -> str: ...


def check_text(query: TextQuery, reply: TextReply, tokenizer: Tokenizer, remedies: Remedies) -> CheckResult:
    every = [*_encodings(query, reply, tokenizer, remedies), *_stops(reply, tokenizer, remedies)]
    findings, symptoms = first_of_each_code(every), list(dict.fromkeys(map(symptom_of, errors_in(every))))
    if reply.texts is None:
        findings.append(did_not_run("text", "the engine does not show its tokenisation"))
        return CheckResult("text", findings, ran=False, symptoms=symptoms)
    parts = {"chats": reply.chats if query.chats else (), "stop tokens": reply.stop_tokens}
    if unseen := [name for name, answer in parts.items() if answer is None]:
        findings.append(info("text", "partly-compared", f"The engine does not show its {' or '.join(unseen)}."))
    return CheckResult("text", findings, symptoms=symptoms)


def _encodings(query: TextQuery, reply: TextReply, tokenizer: Tokenizer, remedies: Remedies) -> Iterator[Finding]:
    for text, got in zip(query.texts, reply.texts or (), strict=False):
        wanted, by_file = tokenizer.encode(text), tokenizer.encode_by_file(text)
        if _same(got, wanted):
            continue
        if by_file is not None and _same(got, by_file):
            message = (
                f"The engine encodes {text[:40]!r} as tokenizer.json does, and transformers' AutoTokenizer does not. "
                "That is the reference's doing: see which of the two your training used."
            )
            yield warning("text", "reference-tokenizer", message)
        else:
            yield _mismatch("tokenisation", f"{text[:40]!r}", got, wanted, tokenizer, remedies.tokenizer)
    for chat, answer in zip(query.whole_chats, reply.chats or (), strict=False):
        wanted = tokenizer.encode_chat(**chat)
        if len(chat) > 1 and wanted == tokenizer.encode_chat(chat["messages"]):
            unused = " and ".join(name for name in chat if name != "messages")
            yield warning("text", "template-ignores", f"The chat template makes no use of the prompts' {unused}.")
        by_file = tokenizer.encode_by_file(tokenizer.decode(wanted), special=False)  # The template has its own BOS.
        if _same(answer, wanted) or _same(answer, by_file or wanted):
            continue
        if chat.get("tools") and _same(answer, tokenizer.encode_chat(**with_tools_in_order(chat))):
            yield warning("text", "chat-template", f"The engine rewrites the tools in a prompt. {TOOLS_IN_ORDER}")
        else:
            yield _mismatch("chat-template", "a chat", answer, wanted, tokenizer, remedies.chat_template)


def with_tools_in_order(chat: dict[str, Any]) -> dict[str, Any]:
    """Return the chat as a server has it once it has read the tools into OpenAI's types."""
    usual = dict.fromkeys(("name", "description", "parameters"))
    functions = [tool["function"] for tool in chat.get("tools", ()) if isinstance(tool.get("function"), dict)]
    return chat | {"tools": [{"type": "function", "function": usual | function} for function in functions] or None}


def _same(got: list[int] | int | str, wanted: list[int]) -> bool:
    return got == (len(wanted) if isinstance(got, int) else wanted)


def _mismatch(
    code: str, what: str, got: list[int] | int | str, wanted: list[int], tokenizer: Tokenizer, remedy: str
) -> Finding:
    if isinstance(got, str):
        return error("text", code, f"The engine refuses {what} that the reference takes ({got}). {remedy}")
    if isinstance(got, int):
        return error(
            "text", code, f"The engine makes {got} tokens of {what}, and the reference {len(wanted)}. {remedy}"
        )
    if got == [tokenizer.bos, *wanted]:
        how = "adds BOS twice" if wanted[:1] == [tokenizer.bos] else "adds a BOS that the reference does not"
        return error("text", "bos", f"For {what}, the engine {how}. Send add_special_tokens=false. {remedy}")
    if wanted == [tokenizer.bos, *got]:
        return error("text", "bos", f"For {what}, the engine leaves out the BOS that the reference adds. {remedy}")
    served, meant = tokenizer.decode(got), tokenizer.decode(wanted)
    if code == "chat-template" and served != meant:
        start = max(0, shared_length(served, meant) - _BEFORE)
        served, meant = (text[start : start + _SHOWN] for text in (served, meant))
        text = (
            f"The engine uses another chat template than this model's. It writes {served!r}, and the model's template"
        )
        return error("text", code, f"{text} {meant!r}. {remedy}")
    at = shared_length(got, wanted)
    added = [tokenizer.added_tokens[token] for token in wanted[at : at + 2] if token in tokenizer.added_tokens]
    if added and code == "tokenisation":
        return error("text", "added-token", f"The engine does not know the added token {added[0]!r}. {remedy}")
    ours, theirs = (f"{ids[at : at + 6]} ({tokenizer.decode(ids[at : at + 6])!r})" for ids in (got, wanted))
    text = f"From token {at} of {what}, the engine has {ours}, and the reference {theirs}. {remedy}"
    return error("text", code, text)


def _stops(reply: TextReply, tokenizer: Tokenizer, remedies: Remedies) -> Iterator[Finding]:
    def named(tokens: set[int] | frozenset[int]) -> str:
        return listing(f"{tokenizer.decode([token])!r} ({token})" for token in sorted(tokens))

    if reply.stop_tokens is not None:
        if missed := tokenizer.stop_tokens - reply.stop_tokens:
            text = f"The reference stops at {named(missed)}, and the engine runs on. {remedies.stop_tokens}"
            yield error("text", "stop-token", text)
        if extra := reply.stop_tokens - tokenizer.stop_tokens:
            text = f"The engine stops at {named(extra)}, and transformers runs on. {remedies.stop_tokens}"
            # To stop at the tokenizer's own EOS is what most people want, whatever the generation config says.
            yield (warning if extra == {tokenizer.eos} else error)("text", "stop-token-extra", text)
    if strings := [text for text in tokenizer.stop_strings if text not in tokenizer.added_tokens.values()]:
        text = f"Engines do not read stop_strings from generation_config.json. Send stop={strings} with each request."
        yield warning("text", "stop-string-default", text)
    if reply.sampling_defaults:
        settings = listing(f"{name}={value}" for name, value in reply.sampling_defaults.items())
        text = f"generation_config.json has {settings}. {remedies.sampling_defaults}"
        yield warning("text", "sampling-defaults", text)
