from typing import get_args

import pytest

from llm_parity.errors import InputError
from llm_parity.records.case import Prompt
from llm_parity.workloads.material import Ability, Material
from llm_parity.workloads.prompt_file import MOST_PROMPTS, read_with_notes
from llm_parity.workloads.scenarios import SCENARIOS


def test_text_has_one_prompt_a_line_and_blank_lines_do_not_count(tmp_path):
    (tmp_path / "p.txt").write_bytes("\r\n one \r\n\r\n  \r\ntwo\u2028lines".encode("utf-16"))
    assert read_with_notes(tmp_path / "p.txt")[0] == (Prompt(prompt=" one "), Prompt(prompt="two\u2028lines"))


def test_json_lines_are_known_by_their_content(tmp_path):
    (tmp_path / "p.txt").write_text(
        '{"id": 1, "prompt": "a"}\n{"token_ids": [1]}\n{"messages": [{"role": "user", "content": "b"}]}'
    )
    first, second, third = read_with_notes(tmp_path / "p.txt")[0]
    assert (first.prompt, second.token_ids, third.messages[0]["content"]) == ("a", (1,), "b")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("\n \n", "no prompts"),
        ('{"prompt": "a"}\n{"prompt"', "line 2 is not valid JSON"),
        ('{"promt": "a"}', "Did you mean 'prompt'"),
        ('{"prompt": "a", "image": "cat.png"}', "an image"),
        ('{"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}', "an image"),
        ('{"prompt": ""}', "empty prompt"),
        ('{"prompt": "\\ud800"}', "surrogate"),
        ('{"token_ids": [-1]}', "negative"),
        ('{"token_ids": ["a"]}', "token_ids"),
        ('{"messages": [{"content": "a"}]}', "role"),
        pytest.param('"x"\n' * (MOST_PROMPTS + 1), "limit", id="too many"),
    ],
)
def test_bad_prompts_are_refused_with_the_cause(tmp_path, content, cause):
    (tmp_path / "p.jsonl").write_text(content)
    with pytest.raises(InputError, match=cause):
        read_with_notes(tmp_path / "p.jsonl")


@pytest.mark.parametrize("name", [name for name in SCENARIOS if name != "images"])
def test_every_scenario_fits_the_context(name):
    material = Material(
        [(1, 2, 3)],
        [(4, 5)],
        tuple(range(6, 40)),
        max_tokens=8,
        adapter=0,
        context=128,
        prose=lambda length: tuple(range(length)),
        named_lengths=(64, 4096),
        affordable_length=10_000,
        default_prompts=((1, 2), (3,)),
        rare_tokens=tuple(range(300)),
        abilities=frozenset(get_args(Ability)),
    )
    assert 8 < SCENARIOS[name].build(material).longest <= 128
