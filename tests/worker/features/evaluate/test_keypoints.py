"""Concepts against parts that people marked."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import normalized_mutual_info_score

from tests.oracles import normalised, plain_evidence, plain_maps
from tokencx.cli import main
from tokencx_core.datasets.keypoints import Keypoint, place_keypoints, read_keypoints
from tokencx_core.errors import InvalidOption
from tokencx_worker.features.evaluate.keypoints import nmi
from tokencx_worker.models.loading import load_network

PARTS = {"head": (10, 12), "wing": (40, 44), "tail": (70, 60)}


def test_the_nmi_is_scikit_learns():
    rng = np.random.default_rng(0)
    for _ in range(20):
        parts, concepts = rng.integers(rng.integers(2, 9, (2, 1)), size=(2, 50))
        counts = np.zeros((9, 9))
        np.add.at(counts, (parts, concepts), 1)
        assert nmi(counts) == pytest.approx(normalized_mutual_info_score(parts, concepts))


def test_the_score_is_that_of_plain_autograd_and_leaves_out_a_small_class(
    make_bank, home, tiny, tmp_path
):
    bank, network, rng = make_bank(), load_network(home, tiny), np.random.default_rng(0)
    rows, pairs = ["file,part,x,y"], []
    for name in [f"tench/{n}.png" for n in range(10)] + ["goldfish/0.png"]:
        (path := tmp_path / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        photo = Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8)).resize((80, 80))
        photo.save(path)
        rows += [f"{name},{part},{x},{y}" for part, (x, y) in PARTS.items()]
        evidence = plain_evidence(network, normalised(photo), 0, tiny.block)[2]
        maps = plain_maps(evidence, bank.basis(0))
        strength = torch.tensor(maps["scores"][:, None] * maps["heatmaps"]).view(1, -1, 5, 5)
        strongest = torch.nn.functional.interpolate(strength, 80, mode="bilinear")[0].argmax(0)
        pairs += [(part, int(strongest[y, x])) for part, (x, y) in PARTS.items() if "tench" in name]
    (table := tmp_path / "photos/points.csv").write_text("\n".join(rows))

    flags = "--model tiny --target true --metric keypoints --device cpu --method"
    places = tmp_path / "photos", "--keypoints", table, "--out", tmp_path / "out", "--home", home
    assert main(["evaluate", *map(str, places), *flags.split(), "saliency"]) == 1
    assert main(["evaluate", *map(str, places), *flags.split(), "token_cx"]) == 0
    methods = json.loads((tmp_path / "out/results.json").read_text())["methods"]
    found = methods["token_cx:random"]["scores"]["keypoint_nmi"]
    assert found["value"] == pytest.approx(normalized_mutual_info_score(*zip(*pairs, strict=True)))
    assert found["photos"] == 10 and not methods["centre"]["scores"]
    assert "NMI" in (tmp_path / "out/report.html").read_text()


def test_hidden_parts_are_left_out_and_spellings_joined(tmp_path):
    lines = "Image;Part;X;Y;Visible", "a.jpg;Wing;3,5;9;1", "a.jpg;eye;0;0;0", "b.jpg;wing ;5;6;2"
    (table := tmp_path / "points.csv").write_text("\r\n".join([*lines, "b.jpg;leg;;;"]), "utf-16")
    wanted = [Keypoint("a.jpg", "wing", 3.5, 9), Keypoint("b.jpg", "wing", 5, 6)]
    assert read_keypoints(table) == wanted
    table.write_text("file,part,x,y\na.jpg,wing,0.4,0.5")
    with pytest.raises(InvalidOption, match="fractions"):
        read_keypoints(table)


def test_a_point_follows_the_models_crop(install):
    spec = install("cropping", ("a", "b"))
    points = [Keypoint("", "middle", 502, 101), Keypoint("", "edge", 2, 100)]
    assert place_keypoints(points, (1000, 200), spec) == [("middle", 40, 57)]
    with pytest.raises(InvalidOption, match="outside the photo"):
        place_keypoints(points, (100, 200), spec)
