import pytest

from llm_parity.errors import InputError
from llm_parity.system.files import read_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding, end):
    (tmp_path / "f").write_bytes(f"é一{end}b{end}".encode(encoding))
    assert read_text(tmp_path / "f", 1) == "é一\nb\n"


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"a\n\xe9", "line 2"), ("ab".encode("utf-16-le"), "UTF-16"), (b"a" * (2**20 + 1), "limit of 1 MB")],
    ids=["latin-1", "no mark", "too large"],
)
def test_text_that_cannot_be_read_is_refused_with_the_cause(tmp_path, content, cause):
    (tmp_path / "f").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        read_text(tmp_path / "f", 1)
