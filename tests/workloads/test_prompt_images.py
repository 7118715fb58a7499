import json

import pytest
from PIL import Image

from llm_parity.errors import InputError
from llm_parity.records.images import image_part, images_in
from llm_parity.system import pictures
from llm_parity.workloads.prompt_file import read_with_notes


@pytest.fixture
def read(tmp_path):
    (folder := tmp_path / "prompts").mkdir()
    for place in (tmp_path / "outside.png", folder / "beside.png"):
        Image.new("RGB", (8, 6)).save(place)
    (folder / "link.png").symlink_to(tmp_path / "outside.png")
    (folder / "text.png").write_text("no image")

    def run(part):
        (folder / "p.jsonl").write_text(json.dumps({"messages": [{"role": "user", "content": [part]}]}))
        return read_with_notes(folder / "p.jsonl")[0][0]

    return run


@pytest.mark.parametrize(
    "part",
    [
        image_part("beside.png"),
        image_part(pictures.url_of(Image.new("RGB", (8, 6)))),
        {"type": "image", "path": "beside.png"},
        {"type": "input_image", "image_url": "beside.png"},
    ],
)
def test_an_image_is_read_as_openai_or_transformers_names_it(read, part):
    assert [pictures.opened(url).size for url in images_in(read(part).messages)] == [(8, 6)]


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("https://example.invalid/a.png", "none is fetched"),
        ("../outside.png", "outside"),
        ("link.png", "outside"),
        ("absent.png", "not a file"),
        ("text.png", "cannot be read"),
        pytest.param(pictures.url_of(Image.new("1", (5000, 5000))), "pixels", id="too large"),
    ],
)
def test_a_bad_image_is_refused_with_the_cause(read, source, cause):
    with pytest.raises(InputError, match=cause):
        read(image_part(source))
