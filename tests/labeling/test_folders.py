"""`tokencx explain` on folders: exports, scores and resuming."""

import csv
import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from pycocotools.coco import COCO

from tests.api.support import make_bank, picture
from tests.labeling.support import answer_with, labeled
from tokencx.batch import grouping, tables
from tokencx.cli import main, terminal

NAMES = ["=x.jpg", "=x.png", "sub/é 1.jpg"]


@pytest.fixture
def run(url, tmp_path, monkeypatch, capsys):
    (tmp_path / "photos/sub").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "photos")
    for seed, name in enumerate(NAMES):
        picture(seed, (300, 170)).save(name)

    def run(*arguments, code=0):
        command = ["explain", ".", "--url", url, "--out", "../out", "--target", "tench"]
        assert main([*command, *arguments]) == code
        return capsys.readouterr()

    return run


def rows(name):
    with Path(f"../out/tokencx-{name}.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.slow
def test_each_export_finds_its_photos(run):
    run("--format", "coco,cvat", "--format", "labelme", "--format", "label_studio")
    dataset = COCO("../out/tokencx-coco.json")
    assert [image["file_name"] for image in dataset.imgs.values()] == NAMES
    expected = labeled(answer_with()).regions[0].mask.to_array()
    np.testing.assert_array_equal([*map(dataset.annToMask, dataset.anns.values())], [expected] * 3)
    images = ElementTree.parse("../out/tokencx-cvat.xml").iter("image")
    assert [image.get("name") for image in images] == NAMES
    files = Path("../out/labelme").rglob("*.json")
    photos = [(f.parent / json.loads(f.read_text())["imagePath"]).resolve() for f in files]
    assert sorted(photos) == [Path(name).resolve() for name in NAMES]

    run("--format", "label_studio", "--image-url", "s3://bucket/pets")
    tasks = json.loads(Path("../out/tokencx-label_studio.json").read_text())
    assert tasks[2]["data"]["image"] == "s3://bucket/pets/sub/é 1.jpg"
    run("--format", "label_studio", "--image-url", "/data/local-files/?d=pets")
    tasks = json.loads(Path("../out/tokencx-label_studio.json").read_text())
    assert tasks[2]["data"]["image"] == "/data/local-files/?d=pets/sub/%C3%A9%201.jpg"


def test_the_scores_are_one_row_for_each_concept_and_names_stay_text(run):
    run()
    found = [(row["path"], row["concept_name"], row["score"]) for row in rows("scores")]
    assert found[:2] == [("'=x.jpg", "fins", "2.0"), ("'=x.jpg", "", "1.0")]
    assert len(found) == 6


def test_a_method_without_concepts_has_one_row():
    (row,) = tables.score_rows(Path("a.jpg"), answer_with(concepts=False))
    named = dict(zip(tables.SCORE_COLUMNS, row, strict=True))
    assert (named["label"], named["score"]) == ("tench", None)


@pytest.mark.slow
def test_a_second_run_computes_only_what_changed(run, queue, home, tiny):
    def computed(*arguments):
        queue.asked.clear()
        assert len(run(*arguments).out.splitlines()) == 3
        return len(queue.asked)

    assert computed() == 3
    Path("../out/=x.jpg.png").unlink()
    assert computed("--format", "png,coco", "--threshold", "0.5", "--refine", "none") == 0
    assert Path("../out/=x.jpg.png").exists()
    picture(9).save("=x.png")
    record = Path("../out/=x.jpg.json")
    record.write_bytes(record.read_bytes()[:100])
    assert computed() == 2
    make_bank(home, tiny, "second", rank=2)
    assert computed() == 3
    assert computed("--target", "goldfish") == 3


@pytest.mark.slow
def test_a_concept_named_since_the_first_run_gets_its_name(run, queue, name_concept):
    run()
    sheet = Path("../out/=x.jpg.png").read_bytes()
    name_concept(0, 0, "scales")
    run()
    assert len(queue.asked) == 3
    assert {row["concept_name"] for row in rows("scores")} == {"fins", "scales"}
    assert Path("../out/=x.jpg.png").read_bytes() != sheet


def test_a_corrected_labelme_file_is_kept(run):
    run("--format", "labelme")
    file = Path("../out/labelme/=x.json")
    file.write_text('{"version": "6.3.1"}')
    assert "Kept 1 corrected" in run("--format", "labelme", "--shape", "box").err
    assert file.read_text() == '{"version": "6.3.1"}'
    assert "rectangle" in Path("../out/labelme/sub/é 1.json").read_text()


@pytest.mark.slow
def test_unreadable_photos_are_listed_until_they_are_mended(run, monkeypatch):
    monkeypatch.setattr(terminal, "LINE_EVERY_S", 0)
    Path("bad.jpg").write_text("hello")
    said = run(code=1).err.splitlines()
    assert "4 of 4 photos" in said
    assert said[-1] == "Could not read bad.jpg"
    assert [row["path"] for row in rows("skipped")] == ["bad.jpg"]
    picture().save("bad.jpg")
    run()
    assert not Path("../out/tokencx-skipped.csv").exists()


@pytest.mark.slow
def test_a_server_gets_one_job_for_the_photos_and_keeps_none(run, queue, home, monkeypatch):
    submitted, real = [], queue.submit_job
    monkeypatch.setattr(queue, "submit_job", lambda job: submitted.append(job) or real(job))
    monkeypatch.setattr(grouping, "_GATHER_SECONDS", 0.3)
    run("--format", "json")
    assert (len(submitted), len(queue.asked)) == (1, 3)
    assert not list(home.glob("jobs/*/job.json"))


@pytest.mark.slow
def test_other_photos_into_the_same_folder_lose_nothing_and_leave_no_stale_export(run, url):
    run("--format", "coco")
    run("--format", "json")
    coco = Path("../out/tokencx-coco.json").read_bytes()  # the same answers, so it has stayed
    Path("../tuesday").mkdir()
    picture(7).save("../tuesday/=x.jpg")
    for _ in range(2):
        assert main(["explain", "../tuesday", "--url", url, "--out", "../out"]) == 0

    paths = [row["path"].lstrip("'") for row in rows("scores")]
    assert paths == [name for name in [*NAMES, "../tuesday/=x.jpg"] for _ in range(2)]
    assert json.loads(Path("../out/=x.jpg.json").read_text())["path"] == "=x.jpg"
    assert not Path("../out/tokencx-coco.json").exists()
    assert Path("../out/tokencx-coco.outdated.json").read_bytes() == coco
