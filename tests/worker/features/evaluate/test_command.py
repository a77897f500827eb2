"""`tokencx evaluate`, from its arguments to its files."""

import csv
import json
from collections import Counter

import numpy as np
import pytest
import torch
from filelock import FileLock
from PIL import Image
from safetensors.torch import save_file
from scipy.stats import pearsonr

from tests.oracles import normalised, plain_evidence, plain_maps
from tokencx.cli import main
from tokencx_core.catalog import BUILT_IN, model_folder
from tokencx_worker.engine.methods.backbone import Backbone
from tokencx_worker.engine.methods.probe import Probe
from tokencx_worker.engine.networks import seeded_network
from tokencx_worker.features.evaluate.contenders import Contender, ContenderMapper
from tokencx_worker.models.loaded import LoadedModel
from tokencx_worker.models.loading import load_network

NAMES = [f"{('tench', 'goldfish')[n % 2]}/{n}.png" for n in range(12)]


@pytest.fixture
def photos(tmp_path):
    """Each has a box over its left half."""
    rng, folder = np.random.default_rng(0), tmp_path / "photos"
    for name in NAMES:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8)).resize((80, 80)).save(
            folder / name
        )
    rows = "".join(f"{name},0,0,40,80\n" for name in NAMES)
    (folder / "boxes.csv").write_text(f"file,x0,y0,x1,y1\n{rows}")
    return folder


@pytest.fixture
def run(photos, home, tmp_path):
    def evaluate(options, *, out="out", model="tiny", code=0):
        common = ["--model", model, "--out", tmp_path / out, "--boxes", photos / "boxes.csv"]
        arguments = ["evaluate", photos, *common, "--home", home, "--device", "cpu"]
        assert main([*map(str, arguments), *options.split()]) == code
        return None if code else json.loads((tmp_path / out / "results.json").read_text())

    return evaluate


@pytest.fixture
def maps_made(monkeypatch):
    made, real = Counter(), ContenderMapper.map

    def counted(self, contender, probe):
        made[contender.label] += 1
        return real(self, contender, probe)

    monkeypatch.setattr(ContenderMapper, "map", counted)
    return made


def value(results, method, score):
    return results["methods"][method]["scores"][score]["value"]


def first_photo(tmp_path, photos):
    with (tmp_path / "out/photos.csv").open(encoding="utf-8-sig") as file:
        row = next(csv.DictReader(file))
    return normalised(Image.open(photos / row["photo"])), int(row["target"]), row["photo"]


def test_scores_equal_those_from_plain_autograd_and_loops(run, tmp_path, photos, home, tiny):
    results = run("--method saliency --metric all --photos 1 --steps 4 --groups 5")
    network, (image, target, _) = load_network(home, tiny), first_photo(tmp_path, photos)
    logits = network(image.requires_grad_())[0]
    assert target == logits.argmax()
    found = torch.autograd.grad(logits[target], image)[0].abs().sum((0, 1))
    image, order = image.detach(), found.flatten().argsort(descending=True)

    expected = {"box_energy": found[:, :40].sum() / found.sum(), "box_pointing": order[0] % 80 < 40}
    for name in ("deletion", "insertion"):
        curve = []
        for step in range(5):
            top = torch.zeros(6400).index_fill(0, order[: 1600 * step], 1).view(80, 80)
            shown = image * (top if name == "insertion" else 1 - top)
            curve.append(network(shown).softmax(1)[0, target])
        expected[name] = (sum(curve) - (curve[0] + curve[-1]) / 2) / 4
    features, sums, drops = found.flatten().repeat(3), [], []
    for group in (0, 30, 60, 89, 119):  # of 120
        places = features.argsort(descending=True, stable=True)[160 * group : 160 * (group + 1)]
        changed = image.contiguous().clone()
        changed.view(-1)[places] = image.min()
        sums.append(float(features[places].sum()))
        drops.append(logits[target].item() - network(changed)[0, target].item())
    expected["faithfulness_estimate"] = pearsonr(sums, drops).statistic
    for name, number in expected.items():
        assert value(results, "saliency", name) == pytest.approx(float(number), rel=2e-3), name

    assert value(results, "centre", "box_energy") == pytest.approx(0.5)
    assert value(results, "centre", "max_sensitivity") == 0
    assert value(results, "centre", "randomised_correlation") == pytest.approx(1)
    assert value(results, "saliency", "max_sensitivity") > 0.01
    assert value(results, "saliency", "randomised_correlation") < 0.8


def test_banks_compete_on_the_true_class(run, make_bank, tmp_path, photos, home, tiny):
    banks = [make_bank(name, seed=seed) for seed, name in enumerate("ab")]
    results = run("--method token_cx:a --method token_cx --target true --metric boxes --photos 1")
    image, target, name = first_photo(tmp_path, photos)
    assert target == name.startswith("goldfish") and results["target"] == "true"
    evidence = plain_evidence(load_network(home, tiny), image, target, tiny.block)[2]
    for bank in banks:
        found = torch.tensor(plain_maps(evidence, bank.basis(target))["saliency"]).view(1, 1, 5, 5)
        found = torch.nn.functional.interpolate(found, 80, mode="bilinear")
        share = float(found[..., :40].sum() / found.sum())
        assert value(results, f"token_cx:{bank.name}", "box_energy") == pytest.approx(
            share, abs=1e-4
        )


@pytest.mark.slow
def test_only_what_is_new_is_computed(run, maps_made, photos, tmp_path):
    first = run("--method saliency --metric boxes --photos 3")
    maps_made.clear()
    more = run("--method rise:4 --metric boxes --photos 3")
    assert maps_made == {"rise:4": 3}
    assert value(more, "saliency", "box_energy") == value(first, "saliency", "box_energy")
    maps_made.clear()
    run("--method saliency --metric boxes --metric curves --steps 2 --photos 4")
    assert maps_made == {"saliency": 1, "random": 1, "centre": 1}

    (photos / "boxes.csv").write_text((photos / "boxes.csv").read_text().replace(",40,", ",80,"))
    changed = run("--method saliency --metric boxes --metric curves --steps 3 --photos 4")
    assert value(changed, "saliency", "box_energy") == 1
    assert len(changed["methods"]["saliency"]["curves"]["deletion"]) == 4
    Image.new("RGB", (80, 80), "red").save(photos / first_photo(tmp_path, photos)[2])
    maps_made.clear()
    last = run("--method saliency --metric boxes --photos 4")
    assert maps_made["saliency"] == 1
    assert last["methods"]["saliency"]["scores"]["deletion"]["photos"] == 3


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_results(run, tmp_path):
    options = "--method smoothgrad:2 --metric boxes"
    whole = run(options)
    scores = tmp_path / "out/scores.jsonl"
    scores.write_bytes(scores.read_bytes()[:1500])
    for kept in list((tmp_path / "out/maps").rglob("*.npy"))[::2]:
        kept.write_bytes(b"")
    assert run(options) == whole == run("--report-only")


def test_failures_are_counted_and_names_stay_text(run, photos, tmp_path):
    (photos / "=<b>broken.jpg").write_text("no picture")
    Image.new("RGB", (80, 80)).save(photos / "<i>.png")
    results = run("--method saliency --metric sparseness")
    cell = results["methods"]["saliency"]["scores"]["sparseness"]
    assert (cell["photos"], cell["failures"]) == (13, 1)
    assert cell["interval"][0] < cell["value"] < cell["interval"][1]
    page = (tmp_path / "out/report.html").read_text("utf-8")
    assert "=&lt;b&gt;broken.jpg" in page and "<i>" not in page and "data:image/jpeg" in page
    assert "'=<b>broken.jpg" in (tmp_path / "out/photos.csv").read_text("utf-8")


def test_warnings_reach_the_results_and_a_later_report(run, photos, tmp_path):
    Image.new("RGB", (80, 80)).save(photos / "tench" / "no box.png")
    warning = "1 of 13 photos have no boxes to be scored on."
    assert warning in run("--method rollout --metric boxes")["warnings"]
    assert warning in run("--report-only")["warnings"]
    assert warning in (tmp_path / "out/report.html").read_text("utf-8")


def test_a_flat_map_fails_and_a_baselines_win_is_said(run, monkeypatch, capsys):
    def made_up(method, probe, samples):
        return torch.tensor([[0.0, 1.0]]) * (method == "rollout")

    monkeypatch.setattr("tokencx_worker.features.evaluate.contenders.attribute", made_up)
    results = run("--method saliency --method rollout --metric boxes")
    assert results["methods"]["saliency"]["scores"]["box_energy"]["failures"] == 12
    assert results["failures"][0]["reason"] == "The map is flat."
    assert "Energy, boxes: centre beats rollout." in capsys.readouterr().err


@pytest.mark.slow
def test_another_family_has_na_and_transfers(run, home, tmp_path):
    arguments = {"img_size": 64, "window_size": 4, "embed_dim": 32, "depths": (2, 1, 1, 1)}
    changes = {"name": "swin", "repository": None, "input_size": 64, "architecture_args": arguments}
    spec = BUILT_IN["swin_b"].model_copy(update=changes | {"stage": None, "block": 0})
    (folder := model_folder(home, "swin")).mkdir()
    (folder / "model.json").write_text(spec.model_dump_json())
    save_file(
        seeded_network(spec.architecture, **arguments).state_dict(), folder / "model.safetensors"
    )
    run("--metric boxes --photos 3")
    names = "rollout", "token_cx", "saliency", "input_x_gradient", "libra_fullgrad"
    options = " ".join(f"--method {name}" for name in names)
    results = run(
        f"{options} --metric boxes --photos 3 --compare {tmp_path}/out", model="swin", out="b"
    )
    assert [name for name, m in results["methods"].items() if not m["fits"]] == [
        "token_cx",
        "rollout",
    ]
    assert set(results["transfer"]["box_energy"]["pairs"][0]["methods"]) == set(names[2:])
    assert "n/a" in (tmp_path / "b/report.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--method gradcam", "no method 'gradcam'"),
        ("--method saliency:5", "draws no samples"),
        ("--method rise:1", "2 to 100000"),
        ("--method token_cx:gone", "no bank 'gone'"),
        ("--metric masks", "needs --masks"),
        ("--metric speed", "no metric 'speed'"),
        ("--compare nowhere", "holds no evaluation"),
        ("--target true", "true class of 1 photos is unknown"),
    ],
)
def test_a_mistake_is_one_line_and_writes_nothing(run, options, cause, capsys, photos, tmp_path):
    Image.new("RGB", (8, 8)).save(photos / "loose.png")
    run(options, code=1)
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line and not (tmp_path / "out").exists()


def test_a_folder_takes_one_kind_of_run_and_one_at_a_time(run, capsys, tmp_path):
    run(options := "--method rollout --metric boxes --photos 1")
    run(f"{options} --target true", code=1)
    assert "the target predicted, not true" in capsys.readouterr().err
    with FileLock(tmp_path / "out/.lock"):
        run(options, code=1)
    assert "Another run" in capsys.readouterr().err


def test_the_random_maps_peak_favours_no_place(home, tiny):
    backbone = Backbone(load_network(home, tiny), tiny.mean, tiny.std, plain_vit=True)
    mapper, hits = ContenderMapper(LoadedModel(tiny, "", backbone, 1), 0), []
    for seed in range(2000):
        found = mapper.map(Contender("random", "random"), Probe(backbone, torch.zeros(0), 0, seed))
        found = torch.nn.functional.interpolate(found[None, None], 80, mode="bilinear")[0, 0]
        hits.append(found[16:64, 16:64].max() == found.max())
    assert np.mean(hits) == pytest.approx((48 / 80) ** 2, abs=0.03)
