"""`tokencx.Explainer`: banks from folders and data sets, and a model that the service opens."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchvision.datasets import ImageFolder

import tokencx
from tests.notebook.support import LABELS, PHOTO, class_folders, pairs, small, transform_of
from tokencx.cli import main
from tokencx.notebook.datasets import as_folder
from tokencx_bank_store import BankStore
from tokencx_core.catalog import find_model
from tokencx_core.datasets import read_dataset
from tokencx_core.errors import InvalidOption
from tokencx_core.images import decode, model_input

pytestmark = pytest.mark.filterwarnings("ignore:.*a softmax is assumed")


@pytest.fixture(scope="module")
def spec():
    return tokencx.Explainer(small()).spec


def written(dataset, spec, folder, most=None):
    """Each photo's strongest colour and its classes, as a bank will read them."""
    entries = read_dataset(as_folder(dataset, folder, spec, most, 0), spec.classes).entries
    return [(np.mean(Image.open(e.path), axis=(0, 1)).argmax(), e.class_ids) for e in entries]


def test_a_saved_model_and_bank_answer_in_the_service_as_in_the_notebook(tmp_path, capsys):
    explainer = tokencx.Explainer(small("cnn")).fit(class_folders(tmp_path / "photos"), rank=2)
    PHOTO.save(photo := tmp_path / "photo.png")
    answer = explainer.explain(photo, contributions=True)
    (ours,), without_crops = answer.explanations, tokencx.Answer(**dict(answer))
    assert answer.picture().height > without_crops.picture(photo=photo).height

    explainer.save("mine", home := tmp_path / "home")
    flags = ["--model", "mine", "--contributions", "--home", str(home)]
    capsys.readouterr()
    assert main(["explain", str(photo), *flags]) == 0

    (theirs,) = json.loads(capsys.readouterr().out)["explanations"]
    assert (ours.bank.name, ours.bank.rank) == (theirs["bank"]["name"], 2)
    np.testing.assert_allclose(ours.saliency, theirs["saliency"], atol=1e-4)
    assert ours.joint_drop == pytest.approx(theirs["joint_drop"], abs=1e-4)
    store = BankStore(home)
    assert store.crops(store.open(find_model(home, "mine")), "bank").exemplars(ours.class_id)
    with pytest.raises(InvalidOption, match="already"):
        explainer.save("mine", home)


def test_a_later_bank_takes_over_and_a_bare_backbone_gets_a_label_free_one():
    explainer = tokencx.Explainer(small(num_classes=0))
    with pytest.raises(InvalidOption, match=r"Explainer.fit\(photos, kind='place'\)"):
        explainer.explain(PHOTO)

    for rank in (2, 3):
        explainer.fit([photo for photo, _ in pairs()], kind="place", rank=rank, objective="plain")
        assert len(explainer.explain(PHOTO).explanations[0].concepts) == rank


def test_a_data_sets_classes_are_matched_by_name_before_their_numbers(spec, tmp_path):
    folder = ImageFolder(class_folders(tmp_path / "photos"), transform_of(small()))
    assert folder.classes != LABELS
    loader = DataLoader(Subset(folder, range(1, 9)), batch_size=4, shuffle=True)

    found = written(loader, spec, tmp_path / "out", most=2)

    assert sorted(found) == [(at, (at,)) for at in (0, 0, 1, 1, 2, 2)]


def test_folders_that_are_numbers_keep_the_targets_of_training(spec, tmp_path):
    folder = ImageFolder(class_folders(tmp_path / "photos", ["1", "10", "2"]))
    assert all(ids == (colour,) for colour, ids in written(folder, spec, tmp_path / "out"))


def test_a_data_set_of_other_classes_is_refused(spec, tmp_path):
    folder = ImageFolder(class_folders(tmp_path / "photos", ["red", "red", "mauve"]))
    with pytest.raises(InvalidOption, match="'mauve' names none"):
        written(folder, spec, tmp_path / "out")
    with pytest.raises(InvalidOption, match="the label 3"):
        written([(PHOTO, 3)], spec, tmp_path / "other")


def test_labels_may_be_names_in_records_or_a_mark_for_each_class(spec, tmp_path):
    records = ({"image": photo, "label": LABELS[at]} for photo, at in pairs(1))
    marked = TensorDataset(torch.rand(1, 3, 8, 8), torch.tensor([[1.0, 0.0, 1.0]]))

    assert written(records, spec, tmp_path / "a") == [(at, (at,)) for at in range(3)]
    assert written(marked, spec, tmp_path / "b")[0][1] == (0, 2)


def test_a_preprocessed_photo_of_a_data_set_is_not_cropped_twice(spec, tmp_path):
    tensor = transform_of(small())(PHOTO)
    as_folder([(tensor, 0)], tmp_path / "out", spec, None, 0)

    pixels = model_input(decode((tmp_path / "out" / "0.png").read_bytes(), max_pixels=9999), spec)

    np.testing.assert_allclose(
        (pixels / 255 - spec.mean) / spec.std, tensor.permute(1, 2, 0), atol=1e-5
    )
