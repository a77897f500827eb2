import shutil

import numpy as np
import pytest

from tests.worker.features.concept_test import planted
from tokencx_bank_store import BankStore
from tokencx_core.catalog import find_model
from tokencx_core.schemas.audit import AuditOptions
from tokencx_core.settings import Settings
from tokencx_worker.features.audit.stored import AuditPlan, run_audit

MODEL = planted.SPECS["vit"].name


def plan_of(photos, out, **options):
    return AuditPlan([photos], out, AuditOptions(suggest_names=False, **options))


@pytest.fixture(scope="package")
def sets(tmp_path_factory):
    """The model takes a mark for the class `marked`. In `production` the other class has it.

    Only the first 16 of the 20 photos carry it in `validation`.
    """
    rng, root = np.random.default_rng(0), tmp_path_factory.mktemp("sets")

    def scenes(marked, bare):
        return np.concatenate(
            [planted.scenes(rng, marked, used=1)[0], planted.scenes(rng, bare)[0]]
        )

    planted.write_photos(root / "validation", {"marked": scenes(16, 4), "plain": scenes(0, 20)})
    planted.write_photos(root / "production", {"marked": scenes(0, 12), "plain": scenes(10, 2)})
    return root


@pytest.fixture(scope="package")
def bare_home(tmp_path_factory):
    home, spec = tmp_path_factory.mktemp("bare"), planted.SPECS["vit"]
    planted.install(home, spec, planted.trained(spec, seed=0, unused=0))
    return home


@pytest.fixture(scope="package")
def audited(sets, bare_home, tmp_path_factory):
    """An audit of both sets by a model with no bank: its result, folder and home."""
    root = tmp_path_factory.mktemp("audited")
    home = shutil.copytree(bare_home, root / "home")
    plan = plan_of(sets / "validation", root / "out", against=sets / "production")
    return run_audit(Settings(home=home, device="cpu"), MODEL, plan), plan.out, home


@pytest.fixture
def home(audited, tmp_path):
    """It holds the model and the passes of `audited`. That audit's bank is made the active one."""
    home = shutil.copytree(audited[2], tmp_path / "home")
    BankStore(home).activate(find_model(home, MODEL), audited[0].bank)
    return home


@pytest.fixture
def settings(home):
    return Settings(home=home, models=(MODEL,), device="cpu")
