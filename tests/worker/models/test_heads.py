"""One logit, several labels and regression, from `models add` to answers and exports."""

import json
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from scipy.special import expit, rel_entr, softmax

from tests.api.support import encode, explain, serving
from tests.worker.models.support import add, bare_file, coloured, run, served, timm_folder
from tokencx.cli import main
from tokencx_api.label_studio.config import read_config
from tokencx_api.label_studio.filling import fill
from tokencx_core.catalog import find_model
from tokencx_core.regions import better_targets
from tokencx_core.schemas.answer import ExplainAnswer
from tokencx_core.settings import Settings
from tokencx_worker.engine.methods.occluding.rise import masks, rise
from tokencx_worker.engine.methods.probe import Probe
from tokencx_worker.engine.networks import heads
from tokencx_worker.engine.tuned.checked import seeded_pixels
from tokencx_worker.models.loaded import load_model

PHOTO = coloured((200, 30, 30), 0).resize((32, 32))
IMAGE = (torch.tensor(np.array(PHOTO)).permute(2, 0, 1)[None] / 127.5) - 1


def with_logits(home, wanted, *flags, labels=None, problem_type=None):
    """Adds a model that gives `PHOTO` these logits."""
    network = timm_folder(source := home / "source", num_classes=len(wanted))
    network.head.bias += torch.tensor(wanted) - network(IMAGE)[0]
    save_file(network.state_dict(), source / "model.safetensors")
    config = json.loads((source / "config.json").read_text())
    config |= {"label_names": labels, "problem_type": problem_type}
    (source / "config.json").write_text(json.dumps(config))
    return add(home, source, "--crop", 0, *flags)[0]


def client_of(home):
    return serving(Settings(home=home, models=("own",), device="cpu"))


def command(home, *words):
    assert main([*map(str, words), "--home", str(home)]) == 0


def varied(root, *names):
    for name in names:
        (root / name).mkdir(parents=True)
        for at, pixels in enumerate(seeded_pixels(6, (32, 32))):
            Image.fromarray(pixels.numpy()).save(root / name / f"{at}.png")
    return root


def folders(root, colours):
    for name, colour in colours.items():
        (root / name).mkdir(parents=True)
        for seed in range(6):
            coloured(colour, seed).save(root / name / f"{seed}.png")
    return root


def test_one_logit_explains_either_side_and_has_a_bank_for_both(tmp_path):
    with_logits(tmp_path, [-4.0], labels=["defect"])
    photos = varied(tmp_path / "p", "defect", "not defect")
    command(tmp_path, "banks", "build", photos, "--model", "own", "--name", "b", "--activate")

    with client_of(tmp_path) as client:
        default = explain(client, encode(PHOTO))
        other = explain(client, encode(PHOTO), target="defect")["explanations"][0]
        assert client.get("/models/own").json()["labels"] == ["defect", "not defect"]

    found = {each["label"]: each["probability"] for each in default["predictions"]}
    assert found == pytest.approx({"not defect": expit(4), "defect": expit(-4)}, abs=1e-4)
    first = default["explanations"][0]
    assert (first["label"], first["logit"]) == ("not defect", pytest.approx(4, abs=1e-3))
    assert other["logit"] == pytest.approx(-4, abs=1e-3)
    assert first["concept_source"] == other["concept_source"] == "bank"
    assert first["saliency"] != other["saliency"]


@pytest.mark.parametrize(
    ("architecture", "arguments"),
    [
        ("deit_tiny_distilled_patch16_224", {"embed_dim": 12, "depth": 2, "num_heads": 1}),
        ("test_resnet", {}),
        ("test_convnext", {}),
    ],
)
def test_two_labels_name_the_targets_0_and_1(tmp_path, architecture, arguments):
    theirs = timm_folder(tmp_path / "s", architecture, ["good", "bad"], num_classes=1, **arguments)
    spec, _ = add(tmp_path, tmp_path / "s")
    model = load_model(Settings(home=tmp_path, device="cpu"), spec)

    image = torch.randn(1, 3, *spec.size, generator=torch.Generator().manual_seed(0))
    expected = theirs(image) * torch.tensor([-1, 1])
    torch.testing.assert_close(model.backbone.logits(image), expected, atol=1e-3, rtol=1e-4)
    assert spec.classes.of_folder("1").label == "bad"
    assert model.fingerprint == spec.fingerprint


def test_a_folder_named_1_is_not_taken_for_the_low_side(tmp_path):
    classes = with_logits(tmp_path, [0.0], labels=["defect"]).classes
    assert [classes.of_folder(name).label for name in "01"] == ["not defect", "defect"]


def test_a_multi_label_model_gives_every_class_that_it_finds(tmp_path, capsys):
    logits, labels = [3, 2.5, 2, 1.5, 1, 0.5, -1.0], list("abcdefg")
    spec = with_logits(tmp_path, logits, labels=labels, problem_type="multi_label_classification")
    with client_of(tmp_path) as client:
        answer = ExplainAnswer(**explain(client, encode(PHOTO)))
        (task,) = explain(client, encode(PHOTO), format="label_studio")
    capsys.readouterr()
    command(tmp_path, "label-studio", "config", "b", "f", "g", "--model", "own")
    (slot,) = read_config(capsys.readouterr().out, lambda _: spec.classes)

    found = [each.probability for each in answer.predictions]
    assert found == pytest.approx(expit(logits[:6]), abs=1e-4)
    assert task["predictions"][0]["result"][-1]["value"] == {"choices": labels[:6]}
    assert fill(slot, answer)[-1]["value"] == {"choices": ["b", "f"]}
    assert better_targets(answer, {1, 5, 6}) == [1, 5]


def test_a_regression_has_values_and_no_probability(tmp_path, capsys):
    with_logits(tmp_path, [37.0, 180.0], labels=["age", "height"], problem_type="regression")
    with client_of(tmp_path) as client:
        answers = [explain(client, encode(PHOTO), method=m) for m in ("token_cx", "grad_cam")]
        (task,) = explain(client, encode(PHOTO), format="label_studio")
        coco = explain(client, encode(PHOTO), format="coco")
        assert client.post("/explain?format=png", content=encode(PHOTO)).status_code == 200
    capsys.readouterr()
    command(tmp_path, "label-studio", "config", "age", "--model", "own")

    assert ElementTree.fromstring(capsys.readouterr().out).find("Choices") is None
    for answer in answers:
        (first,) = answer["explanations"]
        assert (first["label"], first["probability"], answer["predictions"]) == ("age", None, [])
        assert [each["value"] for each in answer["outputs"]] == pytest.approx([37, 180], abs=1e-2)
    assert {each["type"] for each in task["predictions"][0]["result"]} == {"brushlabels"}
    assert coco["annotations"][0]["attributes"]["output"] == pytest.approx(37, abs=1e-2)


def test_an_older_one_logit_model_keeps_its_digest(tmp_path):
    with_logits(tmp_path, [-4.0])
    path = tmp_path / "models" / "own" / "model.json"
    fields = json.loads(path.read_text())
    del fields["head"]
    path.write_text(json.dumps(fields))
    spec = find_model(tmp_path, "own")
    assert (spec.activation, json.loads(spec.model_dump_json())) == ("sigmoid", fields)


def test_the_activation_can_be_set_later_and_the_bank_stays(tmp_path, capsys):
    before = with_logits(tmp_path, [3.0, 2.0, -3.0], labels=["a", "b", "c"])
    assert "a softmax is assumed" in capsys.readouterr().err
    photos = varied(tmp_path / "p", "a")
    command(tmp_path, "banks", "build", photos, "--model", "own", "--name", "b", "--activate")

    assert run(tmp_path, "set", "own", "--activation", "sigmoid") == 0
    with client_of(tmp_path) as client:
        (first,) = explain(client, encode(PHOTO))["explanations"]
    assert (first["probability"], first["concept_source"]) == (
        pytest.approx(expit(3), 1e-3),
        "bank",
    )
    assert run(tmp_path, "set", "own", "--activation", "softmax") == 0
    assert find_model(tmp_path, "own").digest == before.digest
    assert run(tmp_path, "set", "vit_b16", "--activation", "sigmoid") == 1


@pytest.mark.slow
@pytest.mark.parametrize(("activation", "start"), [("sigmoid", expit(3)), ("regression", 3)])
def test_curves_and_rise_follow_the_activation(tmp_path, activation, start):
    spec = with_logits(tmp_path, [3.0, 2.9], "--activation", activation)
    (photos := tmp_path / "photos").mkdir()
    PHOTO.save(photos / "a.png")
    flags = "--model", "own", "--method", "grad_cam", "--metric", "curves"
    command(tmp_path, "evaluate", photos, *flags, "--out", tmp_path / "out")
    scores = map(json.loads, (tmp_path / "out" / "scores.jsonl").read_text().splitlines())
    curve = next(each for each in scores if "values" in each)["values"]["deletion_curve"]
    assert curve[0] == pytest.approx(start, abs=1e-3)

    backbone = load_model(Settings(home=tmp_path, device="cpu"), spec).backbone
    drawn = torch.stack([*masks(probe := Probe(backbone, IMAGE[0], 0), 8)])
    outputs = backbone.network(IMAGE * drawn[:, None])[:, 0]
    weights = outputs.sigmoid() if activation == "sigmoid" else outputs - outputs.mean()
    expected = (weights[:, None, None] * drawn).sum(0) / 4
    torch.testing.assert_close(rise(probe, 8), expected, atol=1e-4, rtol=0)


def test_the_divergence_equals_scipys():
    first, second = np.random.default_rng(0).normal(size=(2, 5, 3))
    expected = {
        "softmax": rel_entr(softmax(first, 1), softmax(second, 1)),
        "sigmoid": sum(rel_entr(expit(s * first), expit(s * second)) for s in (1, -1)),
        "regression": (first - second) ** 2 / 2,
    }
    for activation, terms in expected.items():
        found = heads.divergence(torch.tensor(first), torch.tensor(second), activation)
        assert float(found) == pytest.approx(terms.sum() / 5)


def _outputs(home, colour):
    backbone = served(home)[1]
    pixels = torch.tensor(np.array(coloured(colour, 99).resize((32, 32))))
    return backbone.logits(backbone.normalise(pixels)[None])[0]


def test_a_probe_of_photos_with_several_labels_is_multi_label(tmp_path):
    bare_file(tmp_path / "w.safetensors", num_classes=0)
    add(tmp_path, tmp_path / "w.safetensors")
    colours = {"red": (200, 30, 30), "green": (30, 200, 30), "red;green": (200, 200, 30)}
    photos = folders(tmp_path / "p", dict(zip("xyz", colours.values(), strict=True)))
    rows = [
        json.dumps({"file_name": f"{folder}/{seed}.png", "label": labels.split(";")})
        for folder, labels in zip("xyz", colours, strict=True)
        for seed in range(6)
    ]
    (photos / "metadata.jsonl").write_text("\n".join(rows))

    assert run(tmp_path, "probe", "own", photos) == 0

    spec = find_model(tmp_path, "own")
    assert (spec.labels, spec.multi_label) == (("green", "red"), True)
    found = [(_outputs(tmp_path, colour) > 0).tolist() for colour in colours.values()]
    assert found == [[False, True], [True, False], [True, True]]


def test_a_probe_fits_a_regression_to_numbers(tmp_path, capsys):
    bare_file(tmp_path / "w.safetensors", num_classes=0)
    add(tmp_path, tmp_path / "w.safetensors")
    photos = folders(tmp_path / "p", {f"{red}.5": (red, 99, 99) for red in (60, 120, 180)})

    assert run(tmp_path, "probe", "own", photos, "--activation", "regression") == 0

    assert "explained variance" in capsys.readouterr().out
    assert float(_outputs(tmp_path, (120, 99, 99))) == pytest.approx(120.5, abs=10)
