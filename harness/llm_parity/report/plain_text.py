"""Untrusted text stays text, wherever it is shown."""

import re

# Control characters, and those that change the direction of the text around them.
_HIDDEN = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """Return the text with terminal escapes and the like spelt out. Line breaks and tabs stay."""
    return _HIDDEN.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|#!~&@$]|:(?=//))", r"\\\1", one_line(text))


def code_block(text: str, language: str = "") -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}{language}\n{printable(text)}\n{fence}"


def spreadsheet_cell(text: str) -> str:
    clean = one_line(text)
    return f"'{clean}" if clean.lstrip().startswith(("=", "+", "-", "@")) else clean
