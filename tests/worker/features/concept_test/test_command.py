import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from tests.api.support import assert_problem, encode, picture, serving
from tests.worker.features.concept_test import planted
from tokencx.cli import main
from tokencx_core.schemas.concept_test import ConceptTestOptions
from tokencx_core.settings import Settings
from tokencx_worker.explainer.layers import Layers
from tokencx_worker.features.concept_test.photos import ConceptTestPhotos
from tokencx_worker.features.concept_test.run import run as run_test
from tokencx_worker.features.concept_test.statistics import gcav
from tokencx_worker.models.loaded import load_model
from tokencx_worker.passes.progress import Progress

MARK = "<b>Mark</b> ../é"


def command(home, folders, out, *concepts, model="planted-vit", **flags):
    flags = {"target": "marked", "images": folders / "marked", "random": folders / "random"} | flags
    words = [f"--{flag}={value}" for flag, value in flags.items()]
    words += [f"--concept={concept}" for concept in concepts]
    return ["concepts", "test", f"--model={model}", f"--out={out}", f"--home={home}", *words]


@pytest.fixture(scope="module", params=["vit", "cnn"])
def tested(request, folders, tmp_path_factory):
    spec, home = planted.SPECS[request.param], tmp_path_factory.mktemp("home")
    planted.install(home, spec, planted.trained(spec, seed=0))
    given = {MARK: "used", "unused": "unused", "nothing": "nothing"}
    concepts = [f"{name}={folders / folder}" for name, folder in given.items()]
    words = command(home, folders, home / "out", *concepts, model=spec.name, device="cpu")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gcav, "_FUSION_STEPS", 25)  # three fusions a concept take most of the time
        patch.setattr(gcav, "_ALIGNMENT_STEPS", 25)
        assert main([*words, "--save"]) == 0
    results = json.loads((home / "out" / "results.json").read_text("utf-8"))
    return SimpleNamespace(spec=spec, home=home, words=words, results=results)


@pytest.mark.slow
def test_the_planted_mark_is_significant_and_no_other_concept_is(tested):
    used, unused, nothing = tested.results["concepts"]
    assert (used["name"], used["significant"], used["direction"]) == (MARK, True, "for")
    assert used["lift"]["share"] == pytest.approx(1, abs=0.2)  # the mark is the whole class
    for concept in (unused, nothing, tested.results["random_concept"]):
        assert not concept["significant"]
        assert concept["verdict"].startswith("No evidence")
    assert unused["tcav"]["auc"] > 0.75  # the model sees it, and does not use it


def test_fusing_the_layers_keeps_the_planted_mark(tested):
    used = tested.results["concepts"][0]
    assert used["gcav"]["auc"] > 0.9
    for way in ("tcav", "gcav", "plain_mean"):
        scores = np.array(used[way]["scores"])
        assert len(scores) == len(tested.results["layers"])
        assert used[way]["std"] == pytest.approx(scores.std())
        assert used[way]["rr"] * scores.mean() == pytest.approx(np.ptp(scores))


def test_the_report_gives_each_verdict_and_keeps_names_as_text(tested):
    page = (tested.home / "out" / "report.html").read_text("utf-8")
    assert "The model counts “&lt;b&gt;Mark&lt;/b&gt; ../é” for “marked”" in page
    assert "No evidence that the model relies on “unused”" in page
    assert MARK not in page and "<script" not in page


def test_a_saved_concept_is_found_in_a_new_photo_by_explain(tested):
    photos, marked = planted.scenes(np.random.default_rng(9), 8, used=0.5)
    settings = Settings(home=tested.home, models=(tested.spec.name,), device="cpu")
    with serving(settings) as client:
        listed = client.get(f"/concepts/{tested.spec.name}").json()["concepts"]
        assert [c["name"] for c in listed if c["significant"]] == [MARK]
        for pixels, has_mark in zip(photos, marked, strict=True):
            options = {"concepts": MARK.upper(), "method": "saliency"}
            response = client.post(
                "/explain", content=encode(Image.fromarray(pixels)), params=options
            )
            (found,) = response.json()["saved_concepts"]
            assert (found["name"], found["score"] > 0.5) == (MARK, has_mark)
        unknown = client.post("/explain?concepts=ruler&method=saliency", content=encode(picture()))
        assert_problem(unknown, 422, "invalid_option", "'unused'")


def test_saved_concepts_are_listed_and_removed(tested, tmp_path, capsys):
    home = shutil.copytree(tested.home, tmp_path / "home")
    flags = ["--model", tested.spec.name, "--home", str(home)]
    assert main(["concepts", "remove", "Unused", *flags]) == 0
    assert main(["concepts", "remove", "unused", *flags]) == 1
    assert "no saved concept 'unused'" in capsys.readouterr().err
    assert main(["concepts", "list", "--json", *flags]) == 0
    assert [c["name"] for c in json.loads(capsys.readouterr().out)["concepts"]] == [MARK, "nothing"]


class Reached(Exception):
    pass


def test_a_second_test_computes_only_what_the_cache_lacks(tested, monkeypatch):
    def reach(*_):
        raise Reached

    cache = tested.home / "cache"
    next(cache.iterdir()).write_bytes(b"cut short")
    computed, run = [], Layers._run
    monkeypatch.setattr("tokencx_worker.features.concept_test.run.study", reach)
    monkeypatch.setattr(Layers, "choose", lambda self: tested.results["layers"])
    monkeypatch.setattr(Layers, "_run", lambda *a: computed.append(len(a[1])) or run(*a))
    with pytest.raises(Reached):
        main(tested.words)
    assert computed == [1]


@pytest.mark.slow
def test_a_photo_that_vanishes_midway_is_named_in_the_results(
    settings, tiny, folders, tmp_path, monkeypatch
):
    monkeypatch.setattr(gcav, "_FUSION_STEPS", 1)
    monkeypatch.setattr(gcav, "_ALIGNMENT_STEPS", 1)
    examples = shutil.copytree(folders / "used", tmp_path / "used")
    photos = ConceptTestPhotos.read(folders / "marked", {"mark": examples}, folders / "random")
    gone, before = photos.concepts["mark"].entries[0].path, set(settings.home.rglob("*"))

    def delete(event):
        if isinstance(event, Progress):
            gone.unlink(missing_ok=True)

    options = ConceptTestOptions(target=0, random=folders / "random")
    tested = run_test(load_model(settings, tiny), photos, options, delete)
    assert sum(str(gone) in warning for warning in tested.warnings) == 1
    assert tested.results.concepts[0].examples == len([*examples.iterdir()])
    assert set(settings.home.rglob("*")) == before


@pytest.fixture
def refusal(home, folders, tmp_path, capsys):
    def refuse(*concepts, **flags):
        flags = {"model": "tiny", "target": "tench"} | flags
        assert main(command(home, folders, tmp_path / "out", *concepts, **flags)) == 1
        assert not (tmp_path / "out").exists()
        return capsys.readouterr().err.splitlines()[-1]

    return refuse


def test_copies_and_broken_files_do_not_count_as_examples(refusal, tmp_path):
    (few := tmp_path / "few").mkdir()
    for number in range(12):
        picture(number % 4).save(few / f"{number}.png")
    (few / "notes.jpg").write_text("not a photo")
    message = refusal(f"dots={few}")
    assert "Too few examples for the concept 'dots'" in message
    assert "4 different, readable photos among its 13 files" in message


def test_a_photo_on_both_sides_is_found_under_another_name_size_and_format(
    refusal, folders, tmp_path
):
    ours, theirs = (shutil.copytree(folders / n, tmp_path / n) for n in ("used", "nothing"))
    picture(1, (600, 400)).save(ours / "mine.png")
    picture(1, (600, 400)).resize((300, 200)).save(theirs / "other.jpg", quality=85)
    message = refusal(f"dots={ours}", random=theirs)
    assert "same photos are on both sides" in message
    assert "mine.png" in message and "other.jpg" in message


@pytest.mark.parametrize(
    ("concepts", "flags", "words"),
    [
        (["dots"], {}, "is not NAME=DIR"),
        (["=."], {}, "cannot name a concept"),
        (["a,b=."], {}, "no comma"),
        (["a=.", "A=."], {}, "Two concepts are named"),
        (["a=nowhere"], {}, "No such file or folder"),
        (["a=."], {"target": "tensh"}, "Did you mean 'tench'"),
    ],
)
def test_a_bad_flag_is_named(refusal, concepts, flags, words):
    assert words in refusal(*concepts, **flags)
