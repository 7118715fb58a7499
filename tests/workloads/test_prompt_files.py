"""Prompt files as people have them. Each gives the right prompts, or a message that names the cause."""

import gzip
import json
import resource
import subprocess
import sys

import pandas
import pytest

import llm_parity
from llm_parity.checkpoints.find import find
from llm_parity.errors import InputError
from llm_parity.records.case import Prompt
from llm_parity.reference.tokenizer import ReferenceTokenizer
from llm_parity.workloads.prompt_file import read_with_notes
from suites.findings import said
from suites.variants import with_files

USER, PIRATE = {"role": "user", "content": "Rain falls"}, {"role": "system", "content": "Be a pirate."}
ANSWER, PARTS = (
    {"role": "assistant", "content": "Down."},
    {"role": "user", "content": [{"type": "text", "text": "Rain"}]},
)
CALL = {
    "role": "assistant",
    "tool_calls": [{"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}],
}
RESULT, TOOLS = (
    {"role": "tool", "tool_call_id": "1", "content": "wet"},
    [{"type": "function", "function": {"name": "f"}}],
)
TEXTS, CHAT = [Prompt(prompt="Rain falls"), Prompt(prompt="Snow, too")], [Prompt(messages=[USER])]
OPTIONS = {"tools": TOOLS, "chat_template_kwargs": {"brief": True}}


def lines(*records):
    return "\n".join(map(json.dumps, records))


FILES = {
    "array.json": (json.dumps([{"prompt": one.prompt} for one in TEXTS], indent=1), TEXTS),
    "array.txt": (json.dumps([{"Prompt": one.prompt} for one in TEXTS], indent=1), TEXTS),
    "strings.txt": ('["Rain falls", "Snow, too"]', TEXTS),
    "brackets.txt": ("[INST] Rain\n[1, 2]", [Prompt(prompt="[INST] Rain"), Prompt(prompt="[1, 2]")]),
    "text.jsonl": (lines({"text": "Rain falls"}, {"text": "Snow, too"}), TEXTS),
    "alpaca.txt": (lines({"instruction": "Sum", "input": "1, 2", "output": "3"}), [Prompt(prompt="Sum\n\n1, 2")]),
    "sharegpt.json": (
        lines({"conversations": [{"from": "human", "value": "Rain falls"}, {"from": "gpt", "value": "a"}]}),
        CHAT,
    ),
    "batch.jsonl": (
        lines({"custom_id": "1", "body": {"model": "m", "messages": [USER]}}),
        [Prompt(messages=[USER], parameters={})],
    ),
    "sft.jsonl": (lines({"messages": [USER, ANSWER]}), CHAT),
    "trl.jsonl": (lines({"prompt": [USER], "completion": [ANSWER]}), CHAT),
    "system.jsonl": (lines({"system": PIRATE["content"], "messages": [USER]}), [Prompt(messages=[PIRATE, USER])]),
    "parts.jsonl": (lines({"messages": [PARTS]}), [Prompt(messages=[PARTS])]),
    "call.jsonl": (lines({"messages": [USER, CALL, RESULT]}), [Prompt(messages=[USER, CALL, RESULT])]),
    "tools.jsonl": (lines({"messages": [USER], **OPTIONS}), [Prompt(messages=[USER], **OPTIONS)]),
    "table.csv": ('id,Prompt\n1,Rain falls\n2,"Snow, too"', TEXTS),
    "excel.csv": ("id;prompt\n1;Rain falls\n2;Snow, too", TEXTS),
    "table.tsv": ("prompt\tid\nRain falls\t1\nSnow, too\t2", TEXTS),
    "list.yaml": ("prompts:\n  - Rain falls\n  - Snow, too", TEXTS),
}
FORMS = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "crlf and blank lines": lambda text: f"\n{text}\n".replace("\n", "\r\n\r\n").encode(),
}


@pytest.mark.parametrize("name", FILES)
def test_each_kind_of_file_in_each_form(tmp_path, name):
    text, wanted = FILES[name]
    for form in FORMS.values():
        for path, data in ((name, form(text)), (name.upper(), form(text)), (f"{name}.gz", gzip.compress(form(text)))):
            (tmp_path / path).write_bytes(data)
            assert list(read_with_notes(tmp_path / path)[0]) == wanted


def test_parquet_with_chats(tmp_path):
    pandas.DataFrame({"messages": [[USER], [USER, RESULT]]}).to_parquet(tmp_path / "p.parquet")
    assert list(read_with_notes(tmp_path / "p.parquet")[0]) == [*CHAT, Prompt(messages=[USER, RESULT])]


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("p.csv", "id,sentence\n1,a", "'id', 'sentence'"),
        ("p.csv", "prompt\nSnow, too", "line 2 has 2 cells"),
        ("p.csv", 'prompt\n"open', "quotes"),
        ("p.jsonl", lines({"question": "a", "text": "b"}), "text and question"),
        ("p.txt", lines({"sentence": "a"}), "'sentence'"),
        ("p.json", '[\n{"prompt": "a"},\n{"prompt" "b"}]', "line 3"),
        ("p.json", '{"train": ["a"], "test": ["b"]}', "'train', 'test'"),
        ("p.yaml", "- Question: why?\n  Answer: so\n- yes", "True"),
        ("p.yaml", "a: &a [x]\nb: [*a, *a]", "aliases"),
        ("p.yaml", "- !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("p.parquet", "prompt", "Parquet"),
        ("p.jsonl.gz", "{}", "gzip"),
    ],
)
def test_what_is_ambiguous_or_broken_is_named(tmp_path, name, text, words):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=words):
        read_with_notes(tmp_path / name)


def test_what_is_left_aside_is_said_and_a_plain_file_has_no_note(tmp_path):
    (tmp_path / "p.jsonl").write_text(lines({"messages": [USER, ANSWER], "source": "web"}))
    (tmp_path / "p.txt").write_text("Rain falls")
    unused, answers = read_with_notes(tmp_path / "p.jsonl")[1]
    assert ("Not used: source" in unused, "assistant's answer" in answers) == (True, True)
    assert read_with_notes(tmp_path / "p.txt")[1] == ()


@pytest.mark.parametrize("name", ["long.txt", "many.txt", "bomb.txt.gz", "nested.json", "repeated.parquet"])
@pytest.mark.slow
def test_the_limits_hold_under_a_cap_on_memory(tiny_model, tmp_path, name):
    if name.endswith("parquet"):
        pandas.DataFrame({"prompt": pandas.Categorical(["a" * 2**20] * 3000)}).to_parquet(tmp_path / name)
    else:
        unit = {"many.txt": b"a\n", "nested.json": b"[],"}.get(name, b"a b ")
        data = unit * (31 * 2**20 // len(unit))
        (tmp_path / name).write_bytes(gzip.compress(data, 1) * 60 if name.endswith("gz") else data)
    command = [sys.executable, "-m", "llm_parity", "check", tiny_model, "--prompts", tmp_path / name]
    capped = lambda: resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))  # noqa: E731
    ran = subprocess.run(command, capture_output=True, text=True, preexec_fn=capped, timeout=120)
    assert (ran.returncode, "Traceback" in ran.stderr) == (2, False), ran.stderr


TEMPLATE = (
    "{% for tool in tools or [] %}<{{ tool.function.name }}>{% endfor %}{% if brief %}Be brief.{% endif %}"
    "{% for said in messages %}{{ said.role + ': ' + said.content }}"
    "{% for call in said.tool_calls or [] %}{{ call.function.arguments | tojson }}{% endfor %}{% endfor %}"
)


@pytest.fixture
def chatty(small, tmp_path):
    (with_files(small, tmp_path / "model") / "chat_template.jinja").write_text(TEMPLATE)
    return tmp_path / "model"


def test_tools_arguments_parts_and_calls_reach_the_references_template(chatty):
    tokenizer = ReferenceTokenizer(find(str(chatty)), None, False)
    text = tokenizer.decode(tokenizer.encode_chat([PARTS, CALL, RESULT], **OPTIONS))
    assert text == "<f>Be brief.user: Rainassistant: {}tool: wet"


@pytest.mark.engine
@pytest.mark.slow
@pytest.mark.parametrize("engine", ["vllm", "transformers"])
def test_and_they_reach_the_engines_template(chatty, tmp_path, engine):
    records = [{"system": "Be a pirate.", "messages": [PARTS, CALL, RESULT], **OPTIONS}]
    (tmp_path / "p.jsonl").write_text(lines(*records, {"messages": [USER], "chat_template_kwargs": {"unheard_of": 1}}))
    (case,) = llm_parity.check(chatty, engine=engine, prompts=tmp_path / "p.jsonl", max_tokens=2, require="all").cases
    assert (case.verdict, "chat_template_kwargs" in said(case, "template-ignores")) == ("pass", True), case.findings
