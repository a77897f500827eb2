"""Whether `tokencx repair` helps on photos that it never saw, and whether its verdict says so.

DATA and WORK are those of `benchmarks.quality.audits`, whose models and cache are reused. Each part
adds its rows to `benchmarks/results/repairs.json`. A second run goes on from what WORK holds.

  real      Probes on the sets of `biased/`, repaired from their audits and by the true groups.
  planted   The nine models of `benchmarks.planted_models`, repaired from their audits.
  cost      The CPU time of the whole command on the 400 X-rays, from an empty cache.
"""

import argparse
import csv
import json
import shutil
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from functools import partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from torch import Tensor

from benchmarks.planted_models import LOOK_ALIKES, PLANTS, make_trial, trunk_tokens
from benchmarks.quality.audits import Bench, Rows
from benchmarks.storing import store
from tokencx_bank_store import BankStore
from tokencx_bank_store.repair_inputs import repair_inputs
from tokencx_core.catalog import find_model
from tokencx_core.datasets import read_dataset
from tokencx_core.schemas.repair import Repair, RepairOptions
from tokencx_core.settings import Settings
from tokencx_worker.engine.networks.split import SplitNetwork
from tokencx_worker.features.audit.survey import Survey, survey
from tokencx_worker.features.repair.run import Resources, run
from tokencx_worker.features.repair.verdict import change_interval
from tokencx_worker.models.loaded import LoadedModel, load_model
from tokencx_worker.models.probing import training_photos
from tokencx_worker.passes.cache import PassCache

METHOD = (
    "Each model is repaired with the default options on its training photos alone, and the model "
    "that the repair keeps is scored on the test split. The real models are linear probes on "
    "ResNet-18. Each has one audit, and the three seeds are the repair's: they decide its folds "
    "and its pastes, and not the probe. A test photo goes against the shortcut if its class is "
    "rarer in its group than in the whole training set. Plain DFR is the published recipe on the "
    "same training photos and their true groups: the mean of 20 L1-regularized heads on balanced "
    "subsets, with C chosen on a held-out half. Reweighting is one L2-regularized head on all "
    "photos with balanced group weights and C = 1e-4, a value that an earlier prototype chose "
    "while it saw the test splits. The planted models have one repair each, and are scored on "
    "other photos, with the artefact moved to the other class. No repair sees a test photo, but "
    "the method was revised after its results on styles, skin and the planted models had been "
    "seen, so those figures may be optimistic. The cost is the whole command in one process, with "
    "the new bank and without Python's imports."
)
SETS, SEEDS = ("styles", "xrays", "skin", "actions"), range(3)
Pair = tuple[str, str]  # a class and a group


def real(bench: Bench) -> Rows:
    for name in filter(bench.wants, SETS):
        folder = bench.data / "biased" / name
        model = _loaded(bench, bench.probe(name, folder / "train"))
        with (folder / "groups.csv").open() as file:
            pairs = {row["file"]: (row["label"], row["group"]) for row in csv.DictReader(file)}
        train, test = (_surveyed(bench, model, folder / split) for split in ("train", "test"))
        seen = [pairs[f"train/{photo.name}"] for photo in train.photos]
        score = partial(_scores, test, [pairs[f"test/{p.name}"] for p in test.photos], seen)
        yield f"{name}, before", score(test.logits.argmax(axis=1))
        ways = {"from the audit": {"from_audit": _audit(bench, model, folder / "train")}}
        if len({group for _, group in seen}) > 1:
            ways["by group"] = {"group": "group", "groups": folder / "groups.csv"}
            yield f"{name}, reweighting", score(_reweighted(train, seen, test))
            runs = [score(_dfr(train, seen, test, seed)) for seed in SEEDS]
            yield f"{name}, plain DFR", _means(runs)
        for way, given in ways.items():
            once = partial(_on_test, bench, folder / "train", test, score, given)
            runs = [_kept(bench, f"{name}, {way}, {seed}", partial(once, seed)) for seed in SEEDS]
            yield f"{name}, {way}", _means(runs) | {"runs": runs}


def planted(bench: Bench) -> Rows:
    runs = {
        f"{kind}-{seed}": _kept(bench, f"{kind}-{seed}", partial(_on_moved, bench, kind, seed))
        for kind, seed in product(("logo", "stamp", "strip"), SEEDS)
        if bench.wants(f"{kind}-{seed}")
    }
    yield from runs.items()
    if len(runs) == 9:
        yield "mean", _means([*runs.values()])


def cost(bench: Bench) -> Rows:
    photos = bench.data / "biased/xrays/train"
    model = _loaded(bench, bench.probe("xrays", photos))
    audit, name = _audit(bench, model, photos), model.spec.name
    with TemporaryDirectory() as folder:
        fresh = Bench(bench.data, Path(folder), bench.backbone, [])
        shutil.copytree(bench.home / "models" / name, fresh.home / "models" / name)
        asked = "--model", name, "--name", "fixed", "--from-audit", audit, "--out", fresh.work / "o"
        start = time.process_time()
        fresh.tokencx("repair", photos, *asked)
        seconds = time.process_time() - start
        report = Repair.model_validate_json((fresh.work / "o/results.json").read_bytes())
    yield "xrays", {"photos": report.tuned_on, "cpu_seconds": seconds} | _said(report)


def _on_test(
    bench: Bench,
    photos: Path,
    test: Survey,
    score: Callable[[np.ndarray], dict[str, Any]],
    given: Mapping[str, Any],
    seed: int,
) -> dict[str, Any]:
    report, network = _repaired(bench, test.model, photos, {**given, "seed": seed})
    batches = (test.photos[start : start + 8] for start in range(0, len(test.photos), 8))
    tokens = (torch.stack([*map(test.tokens, batch)]) for batch in batches)
    predicted = np.concatenate([_predicted(network, own, test.block) for own in tokens])
    return score(predicted) | _said(report)


def _on_moved(bench: Bench, kind: str, seed: int) -> dict[str, Any]:
    folders = [bench.data / "birds" / name for name in LOOK_ALIKES]
    trial = make_trial(folders, PLANTS[kind], seed, bench.home, bench.work)
    model = _loaded(bench, trial.spec.name)
    given = {"from_audit": _audit(bench, model, trial.training)}
    report, network = _repaired(bench, model, trial.training, given)
    found = {}
    for name, classes in ("moved", trial.moved(trial.plant)), ("clean", trial.held_out):
        tokens = [trunk_tokens(network, own, PassCache(bench.work / "tokens")) for own in classes]
        for when, own in ("before", model.network), ("after", network):
            right = [
                np.mean(_predicted(own, each, own.depth - 1) == at)
                for at, each in enumerate(tokens)
            ]
            found[f"{name}_{when}"] = float(np.mean(right))
    return found | _said(report)


def _repaired(
    bench: Bench, model: LoadedModel, photos: Path, given: Mapping[str, Any]
) -> tuple[Repair, SplitNetwork]:
    """Return a repair's report and the network that it keeps, which it does not store."""
    spec, options = model.spec, RepairOptions(name="fixed", **given)
    inputs = repair_inputs(BankStore(bench.home), spec, options)
    own = {
        "cache": PassCache(bench.home / "cache"),
        "trained_on": training_photos(bench.home, spec),
    }
    dataset = read_dataset(photos, spec.classes, groups=options.groups)
    result = run(model, dataset, options, resources=Resources(inputs.audit, inputs.bank, **own))
    network = model.network.on(deepcopy(model.network.network))
    network.network.load_state_dict(result.tuned, strict=False)
    return result.report, network


def _said(report: Repair) -> dict[str, Any]:
    against = report.row("against")
    return {
        "shortcut": report.shortcut.title,
        "remedy": next((one.description for one in report.remedies if one.is_chosen), None),
        "verdict": report.verdict,
        "is_kept": report.is_kept,
        "summary": report.summary,
        "reported": against and against.model_dump(include={"before", "after", "change"}),
    }


def _scores(
    test: Survey, pairs: Sequence[Pair], seen: Sequence[Pair], predicted: np.ndarray
) -> dict[str, Any]:
    """Return the accuracies on the test split. `seen` has the pair of each training photo."""
    labels = np.array([photo.class_ids[0] for photo in test.photos])
    before, after = test.logits.argmax(axis=1) == labels, predicted == labels
    groups = {
        ", ".join(pair): float(after[[own == pair for own in pairs]].mean())
        for pair in sorted({*pairs})
    }
    count, of_class, of_group = map(Counter, (seen, *zip(*seen, strict=True)))
    is_against = np.array(
        [not count[c, g] or count[c, g] * len(seen) < of_class[c] * of_group[g] for c, g in pairs]
    )
    return groups | {
        "worst_group": min(groups.values()),
        "mean_of_groups": float(np.mean([*groups.values()])),
        "against": float(after[is_against].mean()),
        "elsewhere": float(after[~is_against].mean()),
        "change_against": change_interval(before[is_against], after[is_against]),
    }


def _dfr(train: Survey, pairs: Sequence[Pair], test: Survey, seed: int) -> np.ndarray:
    """Return the predictions of deep feature reweighting (Kirichenko and others, ICLR 2023)."""
    draws, scaler = np.random.default_rng(seed), StandardScaler().fit(train.features)
    features, labels = scaler.transform(train.features), _labels(train)
    cells = [
        draws.permutation([at for at, p in enumerate(pairs) if p == own])
        for own in sorted({*pairs})
    ]

    def logits(parts: list[np.ndarray], c: float, inputs: np.ndarray) -> np.ndarray:
        rows = np.concatenate([draws.permutation(p)[: min(map(len, parts))] for p in parts])
        head = LogisticRegression(l1_ratio=1, C=c, solver="liblinear", random_state=seed)
        return head.fit(features[rows], labels[rows]).decision_function(inputs)

    def worst_group(c: float) -> float:
        is_right = (logits([rows[::2] for rows in cells], c, features) > 0) == labels
        return min(is_right[rows[1::2]].mean() for rows in cells)

    best = max((1, 0.7, 0.3, 0.1, 0.07, 0.03, 0.01), key=worst_group)
    return sum(logits(cells, best, scaler.transform(test.features)) for _ in range(20)) > 0


def _reweighted(train: Survey, pairs: Sequence[Pair], test: Survey) -> np.ndarray:
    sizes, scaler = Counter(pairs), StandardScaler().fit(train.features)
    weights = [len(pairs) / len(sizes) / sizes[pair] for pair in pairs]
    head = LogisticRegression(C=1e-4).fit(scaler.transform(train.features), _labels(train), weights)
    return head.predict(scaler.transform(test.features))


def _labels(photos: Survey) -> np.ndarray:
    return np.array([photo.class_ids[0] for photo in photos.photos])


@torch.no_grad()
def _predicted(network: SplitNetwork, tokens: Tensor, block: int) -> np.ndarray:
    return network.tail(tokens, block)[0].argmax(dim=1).numpy()


def _loaded(bench: Bench, name: str) -> LoadedModel:
    return load_model(Settings(home=bench.home), find_model(bench.home, name))


def _surveyed(bench: Bench, model: LoadedModel, photos: Path) -> Survey:
    entries = read_dataset(photos, model.spec.classes).entries
    return survey(model, entries, PassCache(bench.home / "cache"))


def _audit(bench: Bench, model: LoadedModel, photos: Path) -> Path:
    if not (folder := bench.work / "audits" / model.spec.name).joinpath("audit.json").exists():
        bench.audit(model.spec.name, photos)
    return folder


def _kept(bench: Bench, name: str, measure: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """Return a measurement from WORK, after making it if it is not there."""
    if not (file := bench.work / "repairs" / f"{name}.json").exists():
        file.parent.mkdir(exist_ok=True)
        file.write_text(json.dumps(measure()))
    return json.loads(file.read_text())


def _means(runs: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    numbers = [name for name, value in runs[0].items() if isinstance(value, float)]
    return {name: float(np.mean([run[name] for run in runs])) for name in numbers}


def main() -> None:
    parts = {part.__name__: part for part in (real, planted, cost)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--only", nargs="+", default=[], help="the sets or models to run")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    bench = Bench(options.data.resolve(), options.work.resolve(), "resnet18", options.only)
    for name, row in parts[options.part](bench):
        print(name, row, flush=True)
        store("repairs", {"method": METHOD, f"{options.part}: {name}": row})


if __name__ == "__main__":
    main()
