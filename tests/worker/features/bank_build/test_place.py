"""PLACE banks, from the command that builds them to the routes that serve them."""

import io
import json
import os

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.optimize import nnls

from tests.api.support import assert_problem, explain, serving, wait_until
from tokencx.cli import main
from tokencx_bank_store import BankConfig, BankStore
from tokencx_core.catalog import find_model
from tokencx_core.errors import InvalidBank
from tokencx_core.images import model_input, read_photo
from tokencx_core.tasks import Task
from tokencx_worker.explainer.batches import BatchExplainer
from tokencx_worker.models.loading import load_network

LABELS = ("all", "cat", "dog")


@pytest.fixture
def build(home, photos):
    def run(spec, flags="--kind place --rank 4 --activate", folder=photos, code=0):
        common = ["banks", "build", str(folder), "--model", spec.name, "--home", str(home)]
        assert bool(main([*common, "--name", "mine", *flags.split()])) == bool(code)
        return None if code else BankStore(home).open(spec, "mine")

    return run


def pixels_of(path, spec):
    return model_input(read_photo(path, max_pixels=10**6, max_bytes=10**6), spec)


def outcomes(settings, *tasks):
    explainer = BatchExplainer(settings.model_copy(update={"models": (tasks[0].model,)}))
    explainer.models.load()
    return explainer.run(tasks)


def test_a_bare_backbone_answers_with_scipys_codes_of_timms_tokens(
    settings, install, build, photos
):
    bank = build(spec := install("bare", ()))
    assert (bank.kind, bank.class_ids, bank.recipe, bank.importance(-1)) == (
        "place",
        (-1,),
        "gram",
        None,
    )
    best = bank.exemplars(-1, 2)[0]
    pixels = pixels_of(photos / best.rel_path, spec)
    (outcome,) = outcomes(settings, Task(pixels, "bare"))
    (found,) = outcome.explanations
    assert (outcome.predictions, outcome.warnings) == ((), ())
    assert (found.class_id, found.probability, found.logit) == (-1, None, None)

    image = (torch.tensor(pixels).permute(2, 0, 1)[None] / 255 - 0.5) / 0.5
    (tokens,) = load_network(settings.home, spec).get_intermediate_layers(image, [spec.block - 1])
    rows = np.hstack([tokens[0].clip(0), (-tokens[0]).clip(0)])
    codes = np.array([nnls(bank.basis(-1), row)[0] for row in rows]).T
    activations = found.concepts.scores[:, None, None] * found.concepts.heatmaps
    np.testing.assert_allclose(activations, codes.reshape(4, 5, 7), atol=1e-3 * codes.max())
    assert (best.patch_id, best.activation) == pytest.approx(
        (codes[2].argmax(), codes[2].max()), 1e-3
    )


@pytest.mark.slow
def test_the_routes_serve_a_bank_for_all_beside_a_class_called_all(
    settings, install, build, photos
):
    build(install("own", LABELS), "--kind place --rank 3 --scope all --activate")
    with serving(settings, models=("own",)) as client:
        (info,) = client.get("/banks/own").json()["banks"]
        assert (info["kind"], info["for_all"]) == ("place", True)
        (entry,) = client.get("/banks/own/classes").json()["classes"]
        assert (entry["class_id"], entry["has_basis"]) == (-1, True)
        assert client.get("/banks/own/classes/all").json()["class_id"] == 0
        assert_problem(client.get("/banks/own/classes/all/exemplars"), 404, "not_found", "class -1")
        assert client.put("/banks/own/classes/-1/concepts/1", json={"name": "sky"}).is_success
        concepts = client.get("/banks/own/classes/-1").json()["concepts"]
        assert [concept["name"] for concept in concepts] == [None, "sky", None]
        assert sum(concept["importance"] for concept in concepts) > 0

        answer = explain(client, (photos / "cat" / "0.png").read_bytes())
        assert len(answer["predictions"]) == 3
        assert "sky" in [concept["name"] for concept in answer["explanations"][0]["concepts"]]

        # The model sees x from 64 to 176 and y from 20 to 100, in cells of 16 pixels.
        for exemplar in client.get("/banks/own/classes/-1/exemplars?limit=3").json()["exemplars"]:
            row, column = divmod(exemplar["patch_id"], 7)
            cells = np.clip([column - 1, row - 1, column + 2, row + 2], 0, [7, 5, 7, 5])
            assert exemplar["box"] == list(16 * cells + [64, 20, 64, 20])
            crop = Image.open(io.BytesIO(client.get(exemplar["crop_url"]).content))
            expected = Image.open(photos / exemplar["rel_path"]).crop(exemplar["box"])
            assert np.abs(np.array(crop, float) - expected).mean() < 5


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["plain", "kl"])
def test_class_folders_give_a_basis_and_importance_each(
    settings, install, build, photos, objective
):
    spec = install("own", LABELS)
    bank = build(spec, f"--kind place --rank 3 --objective {objective} --importance 2 --activate")
    assert (bank.class_ids, bank.recipe) == ((0, 1), objective)
    pixels = pixels_of(photos / "cat" / "0.png", spec)
    (outcome,) = outcomes(settings, Task(pixels, "own", targets=(1, 2), interventions=True))
    cat, dog = outcome.explanations
    assert cat.probability == pytest.approx(dict(outcome.predictions)[1])
    assert (cat.concepts.bank.name, cat.concepts.keep.shape, dog.concepts.bank) == (
        "mine",
        (3,),
        None,
    )
    assert "no basis for class 2 (dog)" in outcome.warnings[0]
    weighted = np.tensordot(bank.importance(1) * cat.concepts.scores, cat.concepts.heatmaps, 1)
    np.testing.assert_allclose(
        cat.saliency, (weighted - weighted.min()) / np.ptp(weighted), atol=1e-4
    )


def test_a_batch_gives_each_photo_its_own_answer_and_warnings(settings, install, build, photos):
    build(spec := install("own", LABELS), "--kind place --scope all --importance 0 --activate")
    tasks = [Task(pixels_of(photos / "cat" / f"{n}.png", spec), "own") for n in range(5)]
    aimed = Task(tasks[4].pixels, "own", targets=(1,))
    *_, fifth, warned = outcomes(settings, *tasks, aimed)
    (alone,) = outcomes(settings, tasks[4])
    assert not fifth.warnings
    assert "no effect" in warned.warnings[0]
    for other in (fifth, warned):
        scores = (each.explanations[0].concepts.scores for each in (other, alone))
        np.testing.assert_allclose(*scores, atol=1e-2)


@pytest.mark.slow
def test_a_bank_outlives_the_probe_but_not_other_weights(settings, home, install, build, photos):
    bare = install("bare", ())
    build(bare)
    assert main(["models", "probe", "bare", str(photos), "--home", str(home)]) == 0
    spec = find_model(home, "bare")
    (outcome,) = outcomes(settings, Task(pixels_of(photos / "cat" / "0.png", spec), "bare"))
    assert (len(outcome.predictions), outcome.explanations[0].class_id) == (2, -1)
    with pytest.raises(InvalidBank, match="other weights"):
        BankStore(home).open(spec).check_weights("another")
    with pytest.raises(InvalidBank, match="other weights"):
        BankStore(home).open(spec.model_copy(update={"bare_fingerprint": "another"}))


@pytest.mark.parametrize("scope", ["all", "classes"])
def test_an_index_of_the_same_photos_finds_the_same_exemplars(home, install, build, photos, scope):
    bank = build(
        install("own", LABELS), f"--kind place --rank 3 --scope {scope} --importance 0 --activate"
    )
    assert main(["banks", "index", str(photos), "--model", "own", "--home", str(home)]) == 0
    for class_id in bank.class_ids:
        sides = BankStore(home).crops(bank, "index").exemplars(class_id), bank.exemplars(class_id)
        indexed, own = ([(e.rel_path, e.patch_id) for e in side if e.rank == 1] for side in sides)
        assert indexed == own != []


@pytest.mark.slow
def test_a_build_over_http_needs_only_its_kind(settings, install, photos):
    install("bare", ())
    with serving(settings, models=("bare",), image_roots=(photos,)) as client:
        body = {"folder": "cat", "name": "mine"}
        refused = client.post("/banks/bare/builds", json=body)
        assert_problem(refused, 422, "invalid_option", 'kind="place"')
        job = client.post("/banks/bare/builds", json=body | {"kind": "place"}).json()
        wait_until(lambda: client.get(f"/jobs/{job['id']}").json()["ended_at"])
        (bank,) = client.get("/banks/bare").json()["banks"]
        assert (bank["for_all"], bank["rank"]) == (True, 8)


@pytest.mark.parametrize(
    ("labels", "flags", "cause"),
    [
        ((), "", "--kind place"),
        ((), "--kind place --objective kl", "models probe"),
        ((), "--kind place --scope classes", "models probe"),
        ((), "--kind place --group 0", "1 to 8"),
        (LABELS, "--kind place --recipe parts", "kind token_cx"),
        (LABELS, "--objective gram", "kind place"),
        (("cat", "dog"), "--kind place", "--scope all"),
    ],
)
def test_options_that_do_not_fit_are_refused_with_the_cure(
    install, build, capsys, labels, flags, cause
):
    build(install("own", labels), flags, code=1)
    assert cause in capsys.readouterr().err


def test_a_build_lists_each_folder_once(install, build, monkeypatch):
    listed, listdir = [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: listed.append(str(path)) or listdir(path))
    build(install("own", LABELS), "--rank 2")
    assert sum(path.endswith("/cat") for path in listed) == 1


def test_the_store_keeps_the_kinds_apart(home, tiny):
    store, fields = BankStore(home), {"model": "tiny", "rank": 2, "block": 2}
    with store.draft(tiny, "old", BankConfig(**fields)) as draft, pytest.raises(InvalidBank):
        draft.add_class(-1, np.ones((48, 2)), [], {})
    with store.draft(tiny, "new", BankConfig(format_version=2, kind="place", **fields)) as draft:
        with pytest.raises(InvalidBank, match="shape"):
            draft.add_class(-1, np.ones((48, 2)), [], {})
        for class_id in (-1, 0):
            draft.add_class(class_id, np.ones((96, 2)), [], {})
        with pytest.raises(InvalidBank, match="beside the one for all"):
            draft.finish()


def test_a_place_bank_has_a_version_of_its_own_and_can_be_imported(
    home, install, build, monkeypatch
):
    bank = build(spec := install("bare", ()))
    assert json.loads((bank.folder / "config.json").read_text())["format_version"] == 2
    monkeypatch.setenv("TOKENCX_HOME", str(home))
    assert main(["banks", "import", str(bank.folder)]) == 0
    copy = BankStore(home).open(spec, "imported")
    assert (copy.kind, copy.sha256, copy.exemplars(-1)) == (
        "place",
        bank.sha256,
        bank.exemplars(-1),
    )
