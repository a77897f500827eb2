"""Classes whose parts are planted, so that the right basis and the right lenders are known."""

from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.optimize import linear_sum_assignment
from torch.nn.functional import normalize

from tests.deploy.cluster import class_photos
from tokencx_core.datasets import Entry, StoredImage
from tokencx_worker.engine.concepts.recipes import RECIPES
from tokencx_worker.features.build.borrowing import Lending
from tokencx_worker.features.build.build import BuildPlan, build_bank
from tokencx_worker.features.build.fitting import fit_class
from tokencx_worker.models.loaded import LoadedModel
from tokencx_worker.passes.progress import Progress


def photos_of(parts, count):
    """Each photo shows every part in a way of its own, in six patches."""
    seen = (parts + torch.randn(count, *parts.shape)).repeat(1, 6, 1)
    evidence = normalize((seen + 0.5 * torch.randn_like(seen) - 0.5).relu(), dim=-1)
    return evidence, [
        (Entry(StoredImage(Path(f"{n}.jpg")), f"{n}.jpg"), (8, 8)) for n in range(count)
    ]


def fit_to(parts, evidence, samples, loan):
    basis = fit_class(evidence, samples, 4, 0, RECIPES["smooth_parts"], loan).basis
    cosines = normalize(parts.relu(), dim=1).numpy() @ basis
    return cosines[linear_sum_assignment(cosines, maximize=True)].mean()


@pytest.mark.parametrize("seed", range(3))
def test_a_rare_class_borrows_from_its_kin_alone_and_finds_its_parts_better(tmp_path, seed):
    torch.manual_seed(seed)
    birds, cars, boats = torch.randn(3, 4, 256)
    lending, rare = Lending(tmp_path), photos_of(birds, 2)
    assert lending.add(0, *rare) and lending.add(9, *photos_of(boats, 2))
    for class_id in range(1, 9):
        assert not lending.add(class_id, *photos_of(birds if class_id % 2 else cars, 40))
    loan = lending.loan(0)
    assert sorted(loan.lenders) == [1, 3, 5, 7] and lending.loan(9).lenders == []
    assert fit_to(birds, *rare, loan) > fit_to(birds, *rare, None) + 0.05


@pytest.mark.parametrize("stop_at", ["goldfish", "goldfish: borrowing"])
def test_a_stopped_build_reads_no_class_twice_and_gives_the_same_bank(
    settings, tmp_path, monkeypatch, stop_at
):
    photos, read, evidence = class_photos(tmp_path / "photos", 3, 2), [], LoadedModel.evidence
    whole = build_bank(settings, BuildPlan(photos, "tiny", "whole"))

    def stop(event):
        if isinstance(event, Progress) and event.label == stop_at and len(read) > 2:
            raise KeyboardInterrupt

    def counting(self, pixels, classes, *rest):
        read.extend(classes)
        return evidence(self, pixels, classes, *rest)

    monkeypatch.setattr(LoadedModel, "evidence", counting)
    with pytest.raises(KeyboardInterrupt):
        build_bank(settings, BuildPlan(photos, "tiny", "resumed"), stop)
    resumed = build_bank(settings, BuildPlan(photos, "tiny", "resumed"))
    assert resumed.sha256 == whole.sha256 and read.count(0) == 2
    assert whole.diagnostics(0)["photos"] == 2 and whole.diagnostics(0)["borrowed_from"]
    alone = build_bank(settings, BuildPlan(photos, "tiny", "alone", borrow=False))
    assert alone.diagnostics(0)["borrowed_from"] == []
    assert not np.allclose(alone.basis(0), whole.basis(0), atol=0.01)
