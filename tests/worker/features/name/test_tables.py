"""`banks name --sheets` and `--from`, which need no model."""

import csv

import numpy as np
import pytest
from PIL import Image

from tests.api.support import make_bank
from tokencx.cli import main
from tokencx_bank_store import ConceptNames, Exemplar
from tokencx_bank_store.suggestions import Suggestion, Suggestions


@pytest.fixture
def bank(home, tiny):
    """Concept 0 peaks in the photo's upper right patch, 1 in its middle, and 2 has no exemplar."""
    exemplars = [Exemplar(k, 1, "a", "a.png", 90, 60, at, 1.0) for k, at in enumerate((4, 12))]
    return make_bank(home, tiny, "first", exemplars=exemplars)


@pytest.fixture
def name(home, bank, tmp_path, capsys):
    """Runs `banks name`, on a table with this text if there is one, and returns any error."""

    def run(*flags, table=None):
        if table is not None:
            (tmp_path / "table.csv").write_text(table, "utf-8")
            flags = "--from", tmp_path / "table.csv", *flags
        status = main(["banks", "name", *map(str, flags), "--model", "tiny", "--home", str(home)])
        return capsys.readouterr().err if status else None

    return run


def test_sheets_ring_each_peak_and_their_table_reads_back(name, home, bank, tmp_path):
    out = tmp_path / "sheets"
    assert "no pictures" in name("--sheets", out)
    Image.new("RGB", (90, 60), "green").save(tmp_path / "a.png")
    assert name("--sheets", out, "--photos", tmp_path) is None
    first_photo = np.array(Image.open(out / "sheet-0001.png"))[20:148, :128]
    ring = np.argwhere((first_photo == (255, 0, 255)).all(axis=2))
    assert ring.mean(axis=0) / 128 == pytest.approx([0.1, 0.9], abs=0.02)

    rows = list(csv.reader((out / "names.csv").read_text("utf-8-sig").splitlines()))
    assert [row[2:5] for row in rows[1:3]] == [["0", "tench", "0"], ["0", "tench", "1"]]
    assert "holds no names" in name("--from", out / "names.csv")
    rows[2][5], rows[3][5] = "'=fin", " écailles  "
    assert name(table="\n".join(map(";".join, rows))) is None
    assert ConceptNames(home).of_bank("tiny", bank) == {0: {1: "=fin"}, 1: {0: "écailles"}}
    assert "may hold names" in name("--sheets", out, "--photos", tmp_path)


def test_a_table_replaces_no_name_unless_it_is_told_to(name, home, bank):
    names = ConceptNames(home)
    names.give("tiny", bank, 1, 0, "gills")
    names.give("tiny", bank, 1, 2, "tail")
    table = "label,concept,name\ntench,0,eye\ngoldfish,0,fin\ngoldfish,2,\n"
    assert "'gills', not 'fin'" in name(table=table)
    assert names.of_bank("tiny", bank) == {1: {0: "gills", 2: "tail"}}
    assert name("--overwrite", table=table) is None
    assert names.of_bank("tiny", bank) == {0: {0: "eye"}, 1: {0: "fin", 2: "tail"}}


def test_a_models_table_gives_suggestions_for_the_classes_that_it_names(name, home, bank):
    store, old = Suggestions(home, "tiny", bank), Suggestion(name="x", kind="part", labelled_by="a")
    store.write_names({0: {2: old}, 1: {2: old}}, ["weld"])
    table = "class_id,concept,name,kind\n0,0,watermark,\n0,1.0,rim light,Artefact\n0,2,-,\n1,0,,\n"
    assert name("--labelled-by", "my-vlm", table=table) is None
    found = {k: (s.name, s.kind, s.labelled_by) for k, s in store.names()[0].items()}
    assert found == {0: ("watermark", "artefact", "my-vlm"), 1: ("rim light", "artefact", "my-vlm")}
    assert (store.names()[1], store.words()) == ({2: old}, ["weld"])
    assert ConceptNames(home).of_bank("tiny", bank) == {}


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (",7,0,fin", "no class 7"),
        (",0,3,fin", "0 to 2"),
        (",0,0.5,fin", "whole number"),
        (",0,0,fin", "an earlier row names it 'eye'"),
        (",0,1,#NAME?", "formula"),
        (",0,1," + "a" * 101, "100 characters"),
        ("first.0123456789abcdef,0,1,fin", "whose concepts differ"),
    ],
)
def test_a_faulty_row_is_named_and_nothing_is_stored(name, home, bank, row, cause):
    error = name(table=f"bank,class_id,concept,name\n,0,0,eye\n{row}\n")
    assert "line 3" in error and cause in error
    assert ConceptNames(home).of_bank("tiny", bank) == {}
