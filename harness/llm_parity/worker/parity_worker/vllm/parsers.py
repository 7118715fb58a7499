"""Reads one reply with each parser that this vLLM has, to name one that fits the model."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

from ..messages import Parsed, ParseWithEach


def parse_with_each(tokenizer: Any, call: ParseWithEach) -> dict[str, Parsed]:
    """A parser that does not fit the tokenizer raises, and so does a release whose parsers are called otherwise."""
    readings: dict[str, Parsed] = {}
    level = logging.root.manager.disable
    logging.disable()  # Many parsers log a traceback for a text that is not theirs.
    try:
        with contextlib.suppress(Exception):
            for flag, choice in _choices(has_tools="tools" in call.body):
                with contextlib.suppress(Exception):
                    readings[flag] = _parsed(tokenizer, call, choice)
    finally:
        logging.disable(level)
    return readings


def _choices(has_tools: bool) -> Iterator[tuple[str, dict[str, str]]]:
    from vllm.reasoning import ReasoningParserManager
    from vllm.tool_parsers import ToolParserManager

    if has_tools:
        for name in ToolParserManager.list_registered():
            yield f"--tool-call-parser {name}", {"tool_parser_name": name}
    else:
        for name in ReasoningParserManager.list_registered():
            yield f"--reasoning-parser {name}", {"reasoning_parser_name": name}


def _parsed(tokenizer: Any, call: ParseWithEach, choice: dict[str, str]) -> Parsed:
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.parser import ParserManager

    request = ChatCompletionRequest(model="model", **call.body)
    parser = ParserManager.get_parser(enable_auto_tools=True, **choice)(tokenizer, request.tools)
    request = parser.adjust_request(request)
    text = tokenizer.decode(call.token_ids[:-1], skip_special_tokens=request.skip_special_tokens)
    reasoning, content, calls = parser.parse(
        text, request, enable_auto_tools=True, model_output_token_ids=call.token_ids
    )
    return content or "", reasoning or "", [(item.name, item.arguments) for item in calls or ()]
