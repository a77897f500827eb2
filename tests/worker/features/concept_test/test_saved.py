import unicodedata
from datetime import UTC, datetime

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.numpy import save_file

from tests.api.support import make_bank, picture
from tokencx_bank_store.saved import SavedConcept, SavedConcepts, SavedInfo
from tokencx_core.datasets import list_photos
from tokencx_core.errors import InvalidOption
from tokencx_worker.engine.methods.backbone import Backbone
from tokencx_worker.explainer import ModelExplainer
from tokencx_worker.explainer.saved_concepts import map_saved_concepts
from tokencx_worker.features.build.build import BuildPlan, build_bank
from tokencx_worker.features.concept_test import mapping
from tokencx_worker.features.concept_test.photos import take
from tokencx_worker.models.loaded import LoadedModel, load_model
from tokencx_worker.models.loading import load_network
from tokencx_worker.passes.progress import RunLog

WEIGHTS = np.random.default_rng(0).normal(0, 0.1, 48).astype(np.float32)
PIXELS = np.array(picture(size=(80, 80)))


def concept(name, **changes):
    info = SavedInfo(
        name=name,
        fingerprint="first",
        layers=["blocks.1"],
        bias=0.5,
        heat_range=(0, 2),
        examples=10,
        auc=1,
        target="tench",
        significant=True,
        verdict="",
        saved_at=datetime.now(UTC),
    )
    return SavedConcept(info.model_copy(update=changes), {"blocks.1": WEIGHTS})


@pytest.fixture
def backbone(home, tiny):
    return Backbone(load_network(home, tiny), tiny.mean, tiny.std, plain_vit=True)


@pytest.mark.parametrize("name", ["../../up", "a/b\\c", "con", "猫" * 64, "caf\u00e9"])
def test_any_name_is_kept_as_text_inside_the_models_folder(tmp_path, name):
    store = SavedConcepts(tmp_path)
    store.save("tiny", concept(name))
    assert [path.parent for path in tmp_path.rglob("*.*")] == [store.folder("tiny")]
    assert store.get("tiny", unicodedata.normalize("NFD", f" {name.upper()}")).info.name == name
    assert store.of("other") == []


def test_a_damaged_or_newer_file_is_named_and_hides_no_other(tmp_path):
    store = SavedConcepts(tmp_path)
    store.save("tiny", concept("dots"))
    (path,) = store.folder("tiny").iterdir()
    store.save("tiny", concept("stripes"))
    newer = concept("dots").info.model_dump_json().replace('version":1', 'version":2')
    for spoil in (
        lambda: path.write_bytes(path.read_bytes()[:-9]),
        lambda: save_file({"blocks.1": WEIGHTS}, path, {"tokencx_concept": newer}),
    ):
        spoil()
        with pytest.raises(InvalidOption, match="damaged or needs a newer"):
            store.get("tiny", "dots")
        assert [info.name for info in store.of("tiny")] == ["stripes"]


def test_a_heatmap_is_the_weights_on_each_patch_and_only_for_the_tested_weights(
    home, tiny, backbone
):
    store = SavedConcepts(home)
    store.save("tiny", concept("dots"))
    saved = [store.get("tiny", "dots")]
    (named,) = map_saved_concepts(LoadedModel(tiny, "first", backbone, 1), saved, PIXELS)
    image = backbone.normalise(torch.tensor(PIXELS))[None]
    (tokens,) = backbone.network.get_intermediate_layers(image, [1])
    cells = (tokens[0].numpy() @ WEIGHTS + 0.5).reshape(5, 5)
    np.testing.assert_allclose(named.heatmap, (cells / 2).clip(0, 1), atol=1e-4)
    assert named.heatmap.std() > 0
    assert named.score == pytest.approx(1 / (1 + np.exp(-cells.mean())), abs=1e-4)

    probed = tiny.model_copy(update={"bare_fingerprint": "first"})
    assert map_saved_concepts(LoadedModel(probed, "with a head", backbone, 1), saved, PIXELS)
    with pytest.raises(InvalidOption, match="other weights"):
        map_saved_concepts(LoadedModel(tiny, "second", backbone, 1), saved, PIXELS)


def test_the_nearest_bank_concept_is_the_one_with_the_same_map(home, settings, tiny):
    bank = make_bank(home, tiny, "first")
    maps = ModelExplainer(load_model(settings, tiny), bank).activations([PIXELS], [1]).values[:, 0]
    first, *_ = mapping.nearest(3 * maps[:, 2].view(1, 5, 5) - 1, maps, 1, {2: "fins"})
    assert (first.concept, first.name, first.correlation) == (2, "fins", pytest.approx(1))


def test_hints_read_a_label_free_bank_for_all_photos(settings, folders, tiny):
    plan = BuildPlan(
        folders / "used", "tiny", "all", rank=4, kind="place", scope="all", crops=False
    )
    bank = build_bank(settings, plan)
    entry = -1
    maps = (
        ModelExplainer(load_model(settings, tiny), bank).activations([PIXELS], [entry]).values[:, 0]
    )
    strongest = int(maps[0].std(dim=(1, 2)).argmax())
    first, *_ = mapping.nearest(maps[:, strongest].view(1, 5, 5), maps, entry, {})
    assert (first.class_id, first.concept, maps.shape) == (-1, strongest, (1, 4, 5, 5))


def test_a_photo_and_its_copy_with_a_faint_mark_are_two_examples(settings, tiny, tmp_path):
    marked = PIXELS.copy()
    marked[8:12, 8:20] = marked[8:12, 8:20] * 0.7 + 0.3 * 255 * (marked[8:12, 8:20] < 128)
    (folder := tmp_path / "pair").mkdir()
    for name, pixels in {"plain": PIXELS, "marked": marked}.items():
        Image.fromarray(pixels).save(folder / f"{name}.png")
    assert (
        len(take(load_model(settings, tiny), list_photos(folder), "them", (1, 9), 0, RunLog())) == 2
    )
