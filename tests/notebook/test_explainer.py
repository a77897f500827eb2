"""The whole workflow from Python, on folders, datasets and loaders."""

import copy
import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset, SubsetRandomSampler, TensorDataset
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder

import tokencx
from tests.notebook.support import (
    COLOURS,
    KNOWN,
    LABELS,
    PHOTO,
    SAID,
    as_input,
    by_colour,
    class_folders,
    cnn,
    pairs,
    probabilities,
    small,
)
from tests.worker.models.support import coloured
from tokencx.cli import main
from tokencx.notebook.models import working
from tokencx_core.errors import InvalidOption
from tokencx_core.settings import Settings
from tokencx_worker.explainer import ModelExplainer
from tokencx_worker.models import device

pytestmark = pytest.mark.filterwarnings("ignore:.*a softmax is assumed")

CROPPING = v1.Compose([v1.Resize(40), v1.CenterCrop(32), v1.ToTensor(), v1.Normalize(0.4, 0.3)])


def read(photos, model=None, **keywords):
    """Each photo's logits and classes, as a long task gets them."""
    session = tokencx.Explainer(model or by_colour(), **KNOWN | (keywords or SAID))._session
    with session.running(photos) as (loaded, found, _):
        entries = found.dataset(loaded.spec).entries
        logits = ModelExplainer(loaded).logits([loaded.read(entry).input for entry in entries])
    return logits, entries


def colours_and_classes(photos, **keywords):
    logits, entries = read(photos, **keywords)
    return [
        (int(own.argmax()), entry.class_ids) for own, entry in zip(logits, entries, strict=True)
    ]


class OwnDesign(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = cnn()[:-2], cnn()[-1]

    def forward(self, images):
        return None, self.head(self.body(images).view(len(images), -1))


MODELS = {
    "timm cnn": lambda: (small("cnn"), {}),
    "timm vit": lambda: (small(), {}),
    "own design": lambda: (OwnDesign(), KNOWN | {"transform": CROPPING}),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", MODELS)
def test_a_saved_model_answers_as_the_module_did_by_name_and_in_a_command(kind, tmp_path, capsys):
    model, keywords = MODELS[kind]()
    explainer = tokencx.Explainer(model, **keywords).fit(class_folders(tmp_path / "photos"), rank=2)
    explainer.name_concept("red", 1, "a  speck")
    PHOTO.resize((60, 40)).save(photo := tmp_path / "photo.png")
    answer = explainer.explain(photo, target="red", contributions=True)
    (ours,), without_crops = answer.explanations, tokencx.Answer(**dict(answer))
    assert answer.picture().height > without_crops.picture(photo=photo).height
    assert {concept.id: concept.name for concept in ours.concepts} == {0: None, 1: "a speck"}

    explainer.save("mine", home := tmp_path / "home")
    reopened = tokencx.Explainer("mine", home=home)
    again = reopened.explain(photo, target="red")
    reopened.name_concept("red", 0, "a blot").save()
    capsys.readouterr()
    flags = ["--model", "mine", "--target", "red", "--contributions", "--home", str(home)]
    assert main(["explain", str(photo), *flags]) == 0

    (theirs,) = json.loads(capsys.readouterr().out)["explanations"]
    assert again.view == pytest.approx(answer.view, abs=0.6)
    np.testing.assert_allclose(probabilities(again), probabilities(answer), atol=2e-3)
    assert (ours.bank.sha256, ours.bank.rank) == (theirs["bank"]["sha256"], 2)
    np.testing.assert_allclose(ours.saliency, theirs["saliency"], atol=0.02)
    assert {each["id"]: each["name"] for each in theirs["concepts"]} == {0: "a blot", 1: "a speck"}
    assert again._crops == answer._crops
    with pytest.raises(InvalidOption, match="already"):
        explainer.save("mine", home)


@pytest.mark.parametrize("kind", ["vit", "cnn"])
def test_an_answers_regions_are_those_that_a_command_exports(kind, tmp_path):
    photo = coloured((60, 60, 90), seed=0).resize((900, 700))
    photo.paste((230, 40, 40), (300, 200, 620, 480))
    photo.save(path := tmp_path / "photo.jpg")
    tokencx.Explainer(model := small(kind)).save("mine", home := tmp_path / "home")
    line = f"explain {path} --model mine --home {home} --format coco --out {tmp_path}/out"
    assert main(line.split()) == 0
    (exported,) = json.loads((tmp_path / "out/tokencx-coco.json").read_text())["annotations"]

    for answer in tokencx.explain(model, path), tokencx.explain("mine", path, home=home):
        (region,), (rough,) = answer.regions(), answer.regions(refine="none")
        x0, y0, x1, y1 = region.mask.box
        assert [x0, y0, x1 - x0, y1 - y0] == pytest.approx(exported["bbox"], abs=2)
        assert region.mask.area == pytest.approx(exported["area"], rel=0.002)
        assert rough.mask.area != pytest.approx(exported["area"], rel=0.02)


def test_regions_warn_if_the_module_has_changed_since_the_answer():
    answer = tokencx.explain(model := cnn(), PHOTO, **KNOWN, **SAID)
    model[-1].bias.data += 1

    with pytest.warns(UserWarning, match="rougher than an export"):
        assert answer.regions()


def test_a_model_whose_preprocessing_cannot_be_stored_is_not_saved(tmp_path):
    equalizing = v1.Compose([v1.functional.equalize, *CROPPING.transforms])

    with pytest.raises(InvalidOption, match="does something else"):
        tokencx.Explainer(cnn(), transform=equalizing, **KNOWN).save("mine", tmp_path)
    with pytest.raises(InvalidOption, match="does not say how"):
        tokencx.Explainer(cnn(), **KNOWN).save("mine", tmp_path)

    assert not [*tmp_path.glob("models/*")]


def test_a_bank_is_set_aside_once_the_weights_change(tmp_path):
    explainer = tokencx.Explainer(model := cnn(), **KNOWN, **SAID).fit(pairs(), rank=2)
    assert explainer.explain(PHOTO).explanations[0].concept_source == "bank"

    model[0].weight.data *= 1.5
    answer = explainer.explain(PHOTO)

    assert answer.explanations[0].concept_source == "image"
    assert "changed since its bank was fitted" in answer.warnings[0]
    with pytest.raises(InvalidOption, match="changed since"):
        explainer.save("mine", tmp_path)


@pytest.mark.parametrize("kind", ["vit", "cnn"])
def test_a_later_bank_takes_over_and_a_bare_backbone_gets_a_label_free_one(kind):
    explainer = tokencx.Explainer(small(kind, num_classes=0))
    with pytest.raises(InvalidOption, match=r"Explainer.fit\(photos, kind='place'\)"):
        explainer.explain(PHOTO)

    for rank in (2, 3):
        explainer.fit([photo for photo, _ in pairs()], kind="place", rank=rank, objective="plain")
        assert len(explainer.explain(PHOTO).explanations[0].concepts) == rank


@pytest.mark.slow
def test_a_concept_is_tested_mapped_and_saved(tmp_path):
    def photos(colour, count, start=0):
        return [coloured(colour, start + seed) for seed in range(count)]

    random = [coloured(np.random.default_rng(n).integers(40, 210, 3), n) for n in range(24)]
    explainer = tokencx.Explainer(cnn(), **KNOWN, **SAID)

    report = explainer.test_concept(
        photos(COLOURS[0], 10),
        "red",
        {"green": photos(COLOURS[1], 10, 50)},
        random=random,
        save=True,
    )
    report.write(tmp_path / "test")
    explainer.save("mine", tmp_path / "home")

    assert json.loads((tmp_path / "test/results.json").read_text())["images"] == report.images == 10
    assert report._repr_html_().startswith("<iframe")
    both = explainer, tokencx.Explainer("mine", home=tmp_path / "home")
    scores = [
        [each.explain(coloured(c, 99), concepts="green").saved_concepts[0].score for c in COLOURS]
        for each in both
    ]
    assert np.argmax(scores[0]) == 1
    np.testing.assert_allclose(*scores, atol=1e-4)


def test_a_datasets_classes_are_matched_by_name_before_their_numbers(tmp_path):
    folder = ImageFolder(class_folders(tmp_path), lambda image: as_input(image.resize((32, 32))))
    assert folder.classes != LABELS
    loader = DataLoader(Subset(folder, range(1, 9)), batch_size=4, shuffle=True)

    found = colours_and_classes(loader)

    assert len(found) == 8
    assert all(ids == (colour,) for colour, ids in found)


class Rows(list):
    """As a dataset of Hugging Face: rows by index, and the classes' names in `features`."""


def with_column(column):
    names = ["blue", "red", "green"]
    rows = Rows({"img": photo, column: names.index(LABELS[at])} for photo, at in pairs(1))
    rows.features = {column: SimpleNamespace(names=names)}
    return rows


def arrays():
    return [(np.array(photo), at) for photo, at in pairs(1)]


DATASETS = {
    "numbered folders": lambda folder: ImageFolder(class_folders(folder, ["1", "10", "2"], 1)),
    "target_transform": lambda folder: ImageFolder(
        class_folders(folder, count=1), target_transform=lambda y: LABELS.index(sorted(LABELS)[y])
    ),
    "a column 'labels'": lambda _: with_column("labels"),
    "a column of another name": lambda _: with_column("fine_label"),
    "a generator of names": lambda _: ({"image": p, "label": LABELS[at]} for p, at in pairs(1)),
    "a sampler": lambda _: DataLoader(
        [(photo, 0) for photo, _ in arrays()] + arrays(), 2, sampler=SubsetRandomSampler([3, 4, 5])
    ),
    "rows that are not collated": lambda _: DataLoader(pairs(1), 2, collate_fn=list),
    "columns of lists": lambda _: DataLoader(
        pairs(1), 2, collate_fn=lambda b: [*zip(*b, strict=True)]
    ),
    "a loader without batches": lambda _: DataLoader(arrays(), None),
}


@pytest.mark.parametrize("kind", DATASETS)
def test_a_dataset_gives_the_photos_and_labels_that_the_users_loop_gets(kind, tmp_path):
    assert sorted(colours_and_classes(DATASETS[kind](tmp_path))) == [(at, (at,)) for at in range(3)]


def test_a_dataset_of_other_classes_is_refused(tmp_path):
    with pytest.raises(InvalidOption, match="'mauve' names none"):
        read(ImageFolder(class_folders(tmp_path, ["red", "red", "mauve"])))
    with pytest.raises(InvalidOption, match="one size"):
        read(pairs(1), transform=as_input)
    with pytest.raises(InvalidOption, match="the label 3"):
        read([(PHOTO, 3)])


@pytest.mark.parametrize("keywords", [SAID, {"activation": "sigmoid"}])
def test_a_datasets_tensors_reach_the_module_unchanged(keywords):
    tensors = torch.randn(5, 3, 24, 24, generator=torch.Generator().manual_seed(0)) * 3
    tensors[0] = as_input(PHOTO.resize((24, 24)))
    marks = torch.tensor([[1.0, 0, 1], *[[0, 0, 0]] * 4])

    logits, entries = read(TensorDataset(tensors, marks), model := cnn(), **keywords)

    torch.testing.assert_close(logits, model(tensors).detach(), atol=1e-5, rtol=0)
    assert [(e.class_ids, e.is_negative) for e in entries[:2]] == [((0, 2), False), ((), True)]


def test_a_folders_photos_go_through_the_users_transform(tmp_path):
    transform = v1.Compose([v1.ToTensor(), v1.Resize((32, 32)), nn.Tanh()])

    logits, entries = read(class_folders(tmp_path, count=1), model := cnn(), transform=transform)

    inputs = torch.stack([transform(pairs(1)[entry.class_id][0]) for entry in entries])
    torch.testing.assert_close(logits, model(inputs).detach(), atol=1e-5, rtol=0)


def test_an_audit_counts_what_the_users_own_loop_counts_and_shows_its_report(tmp_path):
    right, wrong = pairs(4), [(photo, (at + 1) % 3) for photo, at in pairs(2)]
    rows = [(as_input(photo.resize((32, 32))) * 1.01, at) for photo, at in right + wrong]
    loader = DataLoader(rows, batch_size=4, sampler=SubsetRandomSampler(range(9, 18)))
    explainer = tokencx.Explainer(by_colour(), **KNOWN)

    report = explainer.audit(loader, tmp_path / "out", suggest_names=False)

    assert (report.accuracy.count, report.accuracy.photos) == (3, 9)
    assert json.loads((tmp_path / "out/audit.json").read_text())["verdict"] == report.verdict
    assert "srcdoc" in report._repr_html_()
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(InvalidOption, match="will not replace"):
        explainer.audit(loader, tmp_path)


def test_photos_of_no_class_count_as_errors_of_a_multi_label_model():
    rows = [(photo, torch.eye(3)[at] * (at < 2)) for photo, at in pairs(4)]
    explainer = tokencx.Explainer(by_colour(-2.0), labels=LABELS, activation="sigmoid", **SAID)

    report = explainer.audit(rows, None, suggest_names=False)

    assert (report.accuracy.count, report.accuracy.photos) == (8, 12)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["cnn", "vit"])
def test_a_repair_returns_a_tuned_copy_of_the_module(kind, tmp_path):
    model, photos = small(kind), pairs(8)
    before = copy.deepcopy(model.state_dict())
    explainer = tokencx.Explainer(model).fit(photos, rank=2)

    repaired = explainer.repair(photos, "red:0,1", out=tmp_path / "out")

    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    changed = {n for n, own in repaired.state_dict().items() if not torch.equal(own, before[n])}
    assert 0 < len(changed) < len(before) / 2
    assert type(repaired) is type(model)
    assert all(own.requires_grad and own.grad is None for own in repaired.parameters())
    report, repaired = explainer.repair_report, repaired.eval()
    held = [photos[int(name.removeprefix("dataset[")[:-1])] for name in report.held_out]
    answers = tokencx.explain(repaired, [photo for photo, _ in held])
    hits = sum(a.predictions[0].class_id == at for a, (_, at) in zip(answers, held, strict=True))
    assert report.accuracy[0].after.count == hits
    assert (tmp_path / "out/report.html").is_file()


@pytest.mark.parametrize("older_switch", [True, False])
def test_the_users_tf32_setting_survives_saving_and_reopening_on_a_gpu(
    older_switch, tmp_path, monkeypatch
):
    monkeypatch.setattr(device, "check_card", lambda index: None)
    monkeypatch.setattr(device, "set_up_cuda", lambda **_: pytest.fail("A switch was set."))
    top = torch.backends
    backends = top, top.cudnn, top.mkldnn, top.cuda.matmul, top.mkldnn.matmul
    before = [each.fp32_precision for each in backends]
    try:
        if older_switch:
            torch.set_float32_matmul_precision("high")
        else:
            torch.backends.fp32_precision = "tf32"
        set_by_user = [each.fp32_precision for each in backends]

        tokencx.Explainer(cnn(), **KNOWN, **SAID).save("mine", tmp_path)
        with working("mine"):
            assert device.choose_device(Settings(device="cuda")).type == "cuda"

        assert [each.fp32_precision for each in backends] == set_by_user
    finally:
        torch.set_float32_matmul_precision("highest")
        for each, precision in zip(backends, before, strict=True):
            each.fp32_precision = precision
