"""Each way to name a shortcut, on photos of which some go against it."""

import shutil

import numpy as np
import pytest
import timm
import torch
from PIL import Image

import tokencx
from tests.worker.features.audit.conftest import plan_of
from tests.worker.features.concept_test import planted
from tests.worker.features.repair.conftest import accuracy, moved, scenes
from tokencx.cli import main
from tokencx_core.catalog import model_names
from tokencx_core.schemas.repair import Repair
from tokencx_core.settings import Settings
from tokencx_worker.features.audit.stored import run_audit
from tokencx_worker.features.repair.verdict import Judgement

pytestmark = pytest.mark.slow
SIZES = {"train": (30, 8), "test": (15, 15)}  # of each class: with the shortcut, and against it


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """`photos` has two splits. `groups.csv` and `masks` say where the mark is."""
    root, rng, rows = tmp_path_factory.mktemp("mixed"), np.random.default_rng(3), ["file,mark,kit"]
    for split, (usual, against) in SIZES.items():
        for label, green in ("plain", False), ("marked", True):
            parts = (usual, green), (against, not green)
            pixels = np.concatenate([scenes(rng, n, green=green, used=used) for n, used in parts])
            planted.write_photos(root / "photos" / split, {label: pixels})
            cells = pixels[..., 0].reshape(-1, 4, 8, 4, 8).min(axis=(2, 4)) == 255
            masks = np.uint8(255) * cells.repeat(8, axis=1).repeat(8, axis=2)
            planted.write_photos(root / "masks" / split, {label: masks})
            for at, mask in enumerate(masks):
                rows.append(f"{split}/{label}/{at}.png,{'yes' if mask.any() else 'no'},k{green:d}")
    (root / "groups.csv").write_text("\n".join(rows))
    return root


@pytest.fixture
def home(faulty, tmp_path):
    return shutil.copytree(faulty.home, tmp_path / "home")


@pytest.fixture
def repair(faulty, home, root, tmp_path):
    """Runs the command, and returns its exit code, its report and the new network."""

    def run(*flags, photos="photos", name="fixed"):
        out, file, spec = tmp_path / name, tmp_path / f"{name}.safetensors", faulty.spec
        named = f"--model={spec.name}", f"--name={name}", f"--home={home}", "--device=cpu"
        flags = [flag.format(root=root) for flag in flags]
        code = main(
            ["repair", str(root / photos), *named, f"--out={out}", f"--weights={file}", *flags]
        )
        report = code != 1 and Repair.model_validate_json((out / "results.json").read_bytes())
        arguments = spec.architecture_args | {"checkpoint_path": file}
        return (
            code,
            report,
            file.exists() and timm.create_model(spec.architecture, **arguments).eval(),
        )

    return run


BY_COLUMN = "--group=mark", "--groups={root}/groups.csv"


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        (BY_COLUMN, "balanced_head"),
        ((*BY_COLUMN, "--remedy=tuning"), "balanced_tuning"),
        (("--masks={root}/masks", "--remedy=tuning"), "counterfactual_tuning"),
    ],
)
def test_the_headline_is_what_timm_counts_on_the_test_split(faulty, root, repair, flags, remedy):
    code, report, network = repair(*flags)

    assert (code, report.judged_by, report.tuned_on) == (0, "held_out_photos", 76)
    assert [one.name for one in report.remedies if one.is_chosen] == [remedy]
    names, row = report.shortcut.against, report.row("against")  # less some near-duplicates
    truly = {f"test/{label}/{at}.png" for label in ("marked", "plain") for at in range(15, 30)}
    assert set(names) == truly & set(report.held_out) and len(names) >= 15
    pixels = np.stack([np.array(Image.open(root / "photos" / name)) for name in names])
    truth = torch.tensor(["marked" in name for name in names])
    for rate, own in (row.before, faulty.network), (row.after, network):
        assert rate.count == (own(planted.normalised(pixels)).argmax(dim=1) == truth).sum()
    assert row.after.count > row.before.count
    if remedy != "balanced_tuning":  # the weakest, which is meant for models with no linear head
        assert report.verdict in ("fixed", "reduced")
        assert accuracy(network, *moved()) > 0.75


def test_the_test_splits_labels_change_no_weight_and_it_is_refused_alone(repair, root, capsys):
    swapped = shutil.copytree(root / "photos/train", root / "swapped/train").with_name("test")
    for label, other in ("plain", "marked"), ("marked", "plain"):
        shutil.copytree(root / "photos/test" / label, swapped / other)
    first, second = repair(*BY_COLUMN), repair(*BY_COLUMN, "--force", photos="swapped", name="b")
    torch.testing.assert_close(first[2].state_dict(), second[2].state_dict())
    assert second[1].row("all").after.value < 0.3

    assert repair(*BY_COLUMN, photos="photos/test", name="c")[0] == 1
    assert "never trains on those" in capsys.readouterr().err


def test_an_audits_leading_finding_is_repaired(faulty, root, home, repair, tmp_path, capsys):
    plan = plan_of(root / "photos/train", tmp_path / "audit", groups=root / "groups.csv")
    run_audit(Settings(home=home, device="cpu"), faulty.spec.name, plan)

    code, report, network = repair(f"--from-audit={plan.out}")

    assert code == 0 and report.verdict in ("fixed", "reduced")
    assert accuracy(network, *moved()) > 0.75
    assert repair(f"--from-audit={plan.out}", "--finding=9", name="b")[0] == 1
    assert "no finding 9" in capsys.readouterr().err
    assert repair(f"--from-audit={plan.out}", "--model=fixed", name="b")[0] == 1
    assert "other weights" in capsys.readouterr().err


def test_a_worse_model_is_stored_only_on_request(repair, home, monkeypatch):
    monkeypatch.setattr(Judgement, "is_worse", True)
    code, report, network = repair(*BY_COLUMN)
    assert (code, report.verdict, report.is_kept, network) == (3, "not_fixed", False, False)
    assert "--force" in report.next_step and "fixed" not in model_names(home)
    assert repair(*BY_COLUMN, "--force")[0] == 0
    assert "fixed" in model_names(home)


def test_with_no_counter_example_and_no_location_nothing_is_repaired(faulty, repair, root, home):
    """The column `kit` follows the class, and the photos are those that go with the mark."""
    for label in "plain", "marked":
        (root / "usual" / label).mkdir(parents=True)
        for at in range(30):
            shutil.copy(root / f"photos/train/{label}/{at}.png", root / "usual" / label)
    (root / "usual.csv").write_text((root / "groups.csv").read_text().replace("train/", ""))

    code, report, _ = repair("--group=kit", "--groups={root}/usual.csv", photos="usual")

    assert (code, report.verdict, report.remedies) == (3, "cannot_tell", [])
    assert "No real photo goes against it" in report.summary
    assert "“plain, k1” (you have 0)" in report.to_collect
    assert "fixed" not in model_names(home)


def test_split_by_holds_a_group_out_as_a_whole(repair, capsys):
    assert repair(*BY_COLUMN, "--split-by=kit")[0] == 1  # each class is one group
    assert "independent of each other" in capsys.readouterr().err


def test_python_repairs_a_saved_concept_and_returns_a_module(faulty, root, home, tmp_path):
    rng = np.random.default_rng(4)
    sets = {"mark": planted.scenes(rng, 30, used=1)[0], "random": planted.scenes(rng, 150)[0]}
    planted.write_photos(tmp_path, sets)
    explainer = tokencx.Explainer(faulty.spec.name, home=home, device="cpu")
    given = root / "photos/train/marked", "marked", {"mark": tmp_path / "mark"}
    explainer.test_concept(*given, random=tmp_path / "random", save=True)

    module = explainer.repair(root / "photos", saved_concept="mark")

    assert explainer.repair_report.shortcut.source == "saved_concept"
    assert accuracy(module, *moved()) > 0.75
    assert model_names(home) == model_names(faulty.home)
