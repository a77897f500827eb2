"""Tests of a bank's concept, whose examples are made by pasting it on random photos."""

import json

import pytest

from tests.api.support import StuckQueue, assert_problem, serving
from tests.worker.features.concept_test import planted
from tests.worker.features.concept_test.test_command import command
from tokencx.cli import main
from tokencx_core.settings import Settings
from tokencx_worker.features.build.build import BuildPlan, build_bank
from tokencx_worker.features.concept_test.statistics import gcav
from tokencx_worker.features.concept_test.statistics.results import Concept, Effect
from tokencx_worker.features.concept_test.statistics.verdicts import notes

SPEC = planted.SPECS["vit"]


@pytest.fixture(scope="module")
def banked(folders, tmp_path_factory):
    """The mark is all the evidence for its class, so the bank's two concepts split it."""
    home = tmp_path_factory.mktemp("home")
    planted.install(home, SPEC, planted.trained(SPEC, seed=0))
    (home / "photos").mkdir()
    (home / "photos/marked").symlink_to(folders / "marked")
    plan = BuildPlan(home / "photos", SPEC.name, "first", rank=2, activate=True)
    build_bank(Settings(home=home, device="cpu"), plan)
    return home


@pytest.fixture(scope="module")
def findings(banked, folders):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gcav, "_FUSION_STEPS", 5)
        patch.setattr(gcav, "_ALIGNMENT_STEPS", 5)
        assert main(command(banked, folders, banked / "out", "marked:1,0", device="cpu")) == 0
    return json.loads((banked / "out/results.json").read_bytes())


@pytest.mark.slow
def test_the_mark_is_cut_out_and_found_to_be_the_whole_class(findings):
    (mark,) = findings["concepts"]
    assert (mark["name"], mark["direction"], mark["examples"]) == ("marked concept 0+1", "for", 40)
    assert mark["lift"]["share"] == pytest.approx(1, abs=0.25)
    assert findings["random_photos"] + findings["random_concept"]["examples"] == 150 - 40


def test_a_figure_that_seems_to_contradict_the_verdict_is_explained(findings):
    mark = Concept.model_validate(findings["concepts"][0])

    def said(score, auc, slope, **rest):
        tcav = mark.tcav.model_copy(update={"mean": score, "auc": auc})
        changes = {"tcav": tcav, "slope": Effect(share=slope, p=0.001), **rest}
        return " ".join(notes(mark.model_copy(update=changes)))

    assert said(1, 0.9, 0.5) == said(0.5, 0.9, 0, significant=False) == ""
    assert "rests on the lift" in said(1, 0.9, -0.1)
    assert "TCAV score of 0.00 does not weaken" in said(0, 0.9, 0.5)
    assert "leaves the verdict as it is" in said(1, 0.55, 0.5)
    assert "is no finding" in said(1, 0.9, 0, significant=False)


def test_a_wrong_pick_is_refused_at_once(banked, folders, tmp_path, capsys):
    for picks, words in ((["marked:2"], "has no concept 2"), (["marked:0", "1:0"], "Two concepts")):
        assert main(command(banked, folders, tmp_path, *picks)) == 1
        assert words in capsys.readouterr().err
    assert main(command(banked, folders, tmp_path, "marked:0", target="plain")) == 1
    assert "pick one of 'plain'" in capsys.readouterr().err

    url, settings = f"/concepts/{SPEC.name}/tests", Settings(home=banked, image_roots=(folders,))
    body = {"target": "marked", "images": "marked", "random": "random"}
    with serving(settings, StuckQueue()) as client:
        assert_problem(client.post(url, json=body), 422, "invalid_option", "takes 1 to")
        response = client.post(url, json=body | {"bank_concepts": ["marked:2"]})
        assert_problem(response, 422, "invalid_option", "has no concept 2")
        job = client.post(url, json=body | {"bank_concepts": ["marked:0"]}).json()
    assert (job["bank"], job["options"]["bank_concepts"]) == ("first", ["marked:0"])
