import shutil

import pytest

from tests.worker.features.audit.conftest import MODEL, plan_of
from tokencx.cli import main
from tokencx_worker.features.audit import run
from tokencx_worker.features.audit.gates import accuracy_gate
from tokencx_worker.features.audit.stored import run_audit
from tokencx_worker.validation.rates import rate


@pytest.mark.slow
def test_a_shortcut_and_the_group_that_goes_against_it_fail_their_gates(settings, sets, tmp_path):
    gates = {"fail_on": "shortcut,drift", "min_group_accuracy": 0.5}
    plan = plan_of(sets / "validation", tmp_path / "out", against=sets / "production", **gates)
    audit = run_audit(settings, MODEL, plan)
    outcomes = {gate.name: gate.passed for gate in audit.gates}
    assert outcomes == dict.fromkeys(("shortcut", "drift", "min_group_accuracy"), False)
    assert "The gate shortcut failed." in (tmp_path / "out" / "report.html").read_text()


def test_too_few_photos_pass_no_gate_though_the_model_is_right_on_all(settings, sets, tmp_path):
    photos = sets / "validation" / "plain"
    gates = {"fail_on": ["shortcut", "possible", "drift"], "min_group_accuracy": 0.5}
    audit = run_audit(settings, MODEL, plan_of(photos, tmp_path / "out", against=photos, **gates))
    assert (audit.accuracy.value, audit.against.drift.status) == (1, "inconclusive")
    assert [gate.passed for gate in audit.gates] == [False] * 4


@pytest.mark.parametrize(("least", "passed"), [(0.7, True), (0.71, False)])
def test_the_worst_group_of_five_photos_or_more_decides(least, passed):
    groups = {"a": rate([1] * 7 + [0] * 3), "b": rate([1] * 9), "tiny": rate([0] * 4)}
    gate = accuracy_gate(groups, least)
    assert gate.passed == passed and "is a, at 70 %" in gate.reason and "not judged" in gate.reason


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--fail-on", "drift"], "give --against"),
        (["--fail-on", "regression"], "compare two models"),
        (["--fail-on", "bias"], "'shortcut', 'possible', 'drift' or 'regression'"),
        (["--fail-on", "shortcut"], "--fail-on shortcut needs labelled photos"),
        (["--min-group-accuracy", "0.5"], "--min-group-accuracy needs labelled photos"),
        (["--min-group-accuracy", "70"], "use 0 to 1"),
    ],
)
def test_a_gate_that_cannot_be_evaluated_is_refused_before_any_pass(
    bare_home, sets, tmp_path, capsys, monkeypatch, flags, words
):
    monkeypatch.setattr(run, "survey", None)
    photos = shutil.copytree(sets / "validation" / "plain", tmp_path / "unlabelled")
    home = shutil.copytree(bare_home, tmp_path / "home")
    arguments = "audit", photos, "--model", MODEL, "--out", tmp_path / "out", "--home", home
    assert main([*map(str, (*arguments, *flags))]) == 1
    assert words in capsys.readouterr().err
