"""`vit_b16_orig` against values from a separate implementation."""

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from tokencx_bank_store import BankStore
from tokencx_core.catalog import BUILT_IN
from tokencx_core.images import model_input, read_photo
from tokencx_worker.engine.concepts.evidence import compute_evidence
from tokencx_worker.engine.concepts.scores import concept_maps
from tokencx_worker.engine.networks import fingerprint
from tokencx_worker.engine.networks.vit import SplitViT
from tokencx_worker.engine.solvers.nnls import prepare, solve
from tokencx_worker.models.loading import load_network

SPEC = BUILT_IN["vit_b16_orig"]


@pytest.fixture(scope="module")
def vit(tmp_path_factory, downloading):
    with downloading():
        return SplitViT(load_network(tmp_path_factory.mktemp("home"), SPEC), SPEC.mean, SPEC.std)


@pytest.mark.parametrize("synset", ["n01440764", "n02102040", "n03028079"])
def test_every_stage_matches_the_reference(data, vit, synset):
    path = data / "reference" / f"{synset}.safetensors"
    expected, about = load_file(path), safe_open(path, "pt").metadata()
    photo = read_photo(data / about["photo"], max_pixels=10**8, max_bytes=10**8, at_least=224)
    as_reference = SPEC.model_copy(update={"resample": "bicubic"})
    pixels = torch.from_numpy(model_input(photo, as_reference))[None]
    found = compute_evidence(vit, pixels, torch.tensor([[int(about["target"])]]), SPEC.block)
    tables = prepare(expected.pop("basis")[None])
    activations = solve(found.evidence[0], tables)
    maps = concept_maps(activations, tables.energy_form, found.evidence[0])
    ours = found._asdict() | maps._asdict() | {"activations": activations.mT}
    for name, value in expected.items():
        np.testing.assert_allclose(ours[name].squeeze(), value, atol=1e-4, rtol=0, err_msg=name)


@pytest.mark.slow
def test_the_active_bank_has_concepts_and_exemplars_for_every_class(tmp_path):
    bank = BankStore(tmp_path).verify(SPEC)
    assert (bank.name, bank.fingerprint) == ("imagenet", SPEC.fingerprint)
    assert bank.class_ids == tuple(range(1000))
    for class_id in bank.class_ids:
        assert len(bank.exemplars(class_id, limit=1)) == bank.rank
        assert bank.diagnostics(class_id)["photos"] >= 1
    shipped = bank.folder.parent.rglob("*")
    assert sum(path.stat().st_size for path in shipped if "imagenet" in str(path)) < 30e6


@pytest.mark.parametrize(("name", "recipe"), [("starter", "published"), ("starter-2", "parts")])
def test_the_starter_banks_were_built_on_these_weights(vit, tmp_path, name, recipe):
    bank = BankStore(tmp_path).verify(SPEC, name)
    assert bank.fingerprint == SPEC.fingerprint == fingerprint(vit.network)
    assert (bank.name, bank.rank, bank.recipe) == (name, 4, recipe)
    assert bank.class_ids == (0, 217, 482, 491, 497, 566, 569, 571, 574, 701)
    assert {bank.diagnostics(class_id)["photos"] for class_id in bank.class_ids} == {100}
