from types import SimpleNamespace

import pytest

from tokencx_bank_store import ConceptNames
from tokencx_core.errors import InvalidBank

BANK = SimpleNamespace(name="mine", sha256="0" * 64)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_names_saved_in_another_encoding_are_refused_and_left_whole(tmp_path, encoding):
    names = ConceptNames(tmp_path)
    names.give("tiny", BANK, 0, 0, "écailles")
    (file,) = tmp_path.rglob("0.json")
    text = file.read_text("utf-8")
    file.write_text(text, encoding)
    with pytest.raises(InvalidBank, match="save that file as UTF-8"):
        names.give("tiny", BANK, 0, 1, "fins")
    assert file.read_text(encoding) == text
    file.write_text(text, "utf-8-sig")  # as Notepad does
    assert names.of("tiny", BANK, 0) == {0: "écailles"}
