"""Faults of vLLM's API process, between the logits and the reply. Each is on while the file PLANTED_API lists it."""

import functools
import json
import os
from pathlib import Path


def _planted(kind):
    path = Path(os.environ["PLANTED_API"])
    return [fault for fault in json.loads(path.read_text() or "[]") if fault["kind"] == kind]


def _around(owner, name):
    def decorate(change):
        original = getattr(owner, name)
        setattr(owner, name, functools.wraps(original)(lambda *args, **options: change(original, *args, **options)))

    return decorate


def plant_on_api():
    from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
    from vllm.entrypoints.openai.completion.protocol import CompletionRequest

    for kind in (ChatCompletionRequest, CompletionRequest):
        _around(kind, "to_sampling_params")(_parameters)
    _plant_on_parser()
    _plant_on_detokenizer()


def _parameters(original, request, *args, **options):
    for fault in _planted("request_field"):
        if getattr(request, fault["name"]) not in fault.get("unless", ()):
            setattr(request, fault["name"], fault["value"])
    for fault in _planted("default"):
        if fault["name"] not in request.model_fields_set:
            setattr(request, fault["name"], fault["value"])
    described = request.response_format and request.response_format.json_schema
    for fault in _planted("schema") if described else ():
        described.json_schema = json.loads(json.dumps(described.json_schema).replace(fault["old"], fault["new"]))
    return original(request, *args, **options)


def _plant_on_parser():
    from vllm.renderers import chat_utils
    from vllm.tool_parsers.hermes_tool_parser import Hermes2ProToolParser

    @_around(Hermes2ProToolParser, "extract_tool_calls")
    def extract(original, *args, **options):
        found = original(*args, **options)
        for call in found.tool_calls if _planted("strings_trimmed") else ():
            pairs = json.loads(call.function.arguments).items()
            call.function.arguments = json.dumps({k: v.strip() if isinstance(v, str) else v for k, v in pairs})
        for call in found.tool_calls if _planted("wrong_name") else ():
            call.function.name = call.function.name.upper()
        if _planted("first_call_only"):
            found.tool_calls = found.tool_calls[:1]
        return found

    @_around(Hermes2ProToolParser, "extract_tool_calls_streaming")
    def extract_streaming(original, *args, **options):
        delta = original(*args, **options)
        for call in delta.tool_calls if delta and _planted("one_call_index") else ():
            call.index = 0
        return delta

    @_around(chat_utils, "_postprocess_messages")
    def postprocess(original, messages):
        if not _planted("arguments_as_text"):
            original(messages)


def _plant_on_detokenizer():
    from vllm.v1.engine.detokenizer import BaseIncrementalDetokenizer

    @_around(BaseIncrementalDetokenizer, "get_next_output_text")
    def next_text(original, detokenizer, finished, delta):
        if delta and _planted("stop_not_held_back"):
            detokenizer.stop_buffer_length = 0
        if delta and _planted("held_text_lost"):
            finished = False
        text = original(detokenizer, finished, delta)
        if delta and _planted("deltas_by_token"):
            count, detokenizer.given = getattr(detokenizer, "given", 0), len(detokenizer.token_ids)
            return detokenizer.tokenizer.decode(detokenizer.token_ids[count:]) if not text.isascii() else text
        return text
