"""Reads one reply with each parser that this SGLang has, to name one that fits the model."""

import contextlib
from typing import Any

from ..messages import Parsed, ParseWithEach


def parse_with_each(tokenizer: Any, call: ParseWithEach) -> dict[str, Parsed]:
    """A parser that does not fit the tokenizer raises."""
    from sglang.srt.entrypoints.openai.protocol import Tool
    from sglang.srt.function_call.function_call_parser import FunctionCallParser
    from sglang.srt.parser.reasoning_parser import ReasoningParser

    readings: dict[str, Parsed] = {}
    text, tools = tokenizer.decode(call.token_ids[:-1]), [Tool(**tool) for tool in call.body.get("tools", ())]
    for name in FunctionCallParser.ToolCallParserEnum if tools else ():
        with contextlib.suppress(Exception):
            content, calls = FunctionCallParser(tools, name, tokenizer).parse_non_stream(text)
            readings[f"--tool-call-parser {name}"] = content or "", "", [(one.name, one.parameters) for one in calls]
    for name in () if tools else ReasoningParser.DetectorMap:
        with contextlib.suppress(Exception):
            reasoning, content = ReasoningParser(name).parse_non_stream(text)
            readings[f"--reasoning-parser {name}"] = content or "", reasoning or "", []
    return readings
