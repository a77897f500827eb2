"""The model takes a mark for the class `marked`, whose photos are also greener than the others."""

from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
from torch.nn.functional import cross_entropy

from tests.worker.features.audit.conftest import plan_of
from tests.worker.features.concept_test import planted
from tokencx_bank_store import BankStore
from tokencx_core.catalog import find_model
from tokencx_core.settings import Settings
from tokencx_worker.features.audit.stored import run_audit


def scenes(rng, count, *, green, used):
    tinted = planted.scenes(rng, count, used=used)[0] + np.array([0, 45 if green else -45, 0])
    return tinted.clip(0, 255).astype(np.uint8)


def trained(spec):
    """It knows the colour, and lets the mark overrule it."""
    rng = np.random.default_rng(0)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        network = timm.create_model(spec.architecture, **spec.architecture_args)
    optimiser, labels = torch.optim.AdamW(network.parameters(), 3e-3), torch.arange(24) >= 8
    for _ in range(80):
        kinds = (False, 0), (False, 1), (True, 0.5)
        pixels = np.concatenate([scenes(rng, 8, green=green, used=used) for green, used in kinds])
        cross_entropy(network(planted.normalised(pixels)), labels.long()).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1)
        optimiser.step()
        optimiser.zero_grad()
    return network.eval().requires_grad_(False)


def accuracy(network, plain, marked):
    predicted = [network(planted.normalised(own)).argmax(dim=1) for own in (plain, marked)]
    return float(((predicted[0] == 0).float().mean() + predicted[1].float().mean()) / 2)


@pytest.fixture(scope="package")
def photos(tmp_path_factory):
    rng = np.random.default_rng(0)
    marked = [scenes(rng, 26, green=True, used=1), scenes(rng, 4, green=True, used=0)]
    sets = {"marked": np.concatenate(marked), "plain": scenes(rng, 30, green=False, used=0)}
    return planted.write_photos(tmp_path_factory.mktemp("photos"), sets)


@pytest.fixture(scope="package")
def faulty(photos, tmp_path_factory):
    """A home with the model and its bank, and the top suspect as `--concept` takes it."""
    home, coarse = tmp_path_factory.mktemp("home"), planted.SPECS["vit"]
    # On 4 x 4 patches, a paste with its rim would bring half of its donor's colour along.
    finer = {"patch_size": 4, "architecture_args": coarse.architecture_args | {"patch_size": 4}}
    spec = coarse.model_copy(update=finer)
    planted.install(home, spec, network := trained(spec))
    audit = run_audit(
        Settings(home=home, device="cpu"),
        spec.name,
        plan_of(photos, home / "out"),
    )
    BankStore(home).activate(find_model(home, spec.name), audit.bank)
    concept = f"marked:{','.join(map(str, audit.suspects[0].concepts))}"
    return SimpleNamespace(home=home, spec=spec, network=network, concept=concept)


def moved():
    """Return new photos of `plain` and of `marked`, with the mark on the wrong class."""
    rng = np.random.default_rng(1)
    return scenes(rng, 100, green=False, used=1), scenes(rng, 100, green=True, used=0)
