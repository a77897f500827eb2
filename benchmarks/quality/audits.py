"""Whether the command `tokencx audit` finds shortcuts, and leaves models without one alone.

Each part runs the real commands, keeps its models and audits in WORK, and adds its rows to
`benchmarks/results/audits.json`. A second run goes on from what WORK holds.

  real      Linear probes on the sets of `biased/`, audited with no group labels.
  variants  Other biased sets, made from the same data: reversed, blurred, tinted, or held out.
  controls  Probes on the balanced test sets, and on five pairs of everyday classes.
  planted   The nine models of `benchmarks.planted_models`, and the manual's stamp.
  tiles     The estimate that `probe` prints, against the accuracy on the test split.
  labels    How well `label_doubt` ranks the wrong labels of `imagenet_wrong_labels.txt`.
  known     ImageNet's classes with a known shortcut, against the others. It takes an hour.
"""

import argparse
import contextlib
import csv
import io
import json
import random
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFilter
from sklearn.metrics import roc_auc_score
from torch import Tensor

from benchmarks.planted_models import LOOK_ALIKES, PLANTED, PLANTS, make_trial
from benchmarks.storing import store
from tokencx.cli import main as command_line
from tokencx_core.catalog import find_model, model_names
from tokencx_core.datasets import Entry, read_dataset
from tokencx_core.schemas.audit import Audit, Slice
from tokencx_core.settings import Settings
from tokencx_worker.explainer import ModelExplainer
from tokencx_worker.features.audit.verdict import finding_of
from tokencx_worker.models.loaded import load_model
from tokencx_worker.passes.progress import ignore

METHOD = (
    "The commands `models probe` and `audit` with their defaults, one seed, and no group labels. "
    "The thresholds for slices were chosen on resamples of these same sets, and two were changed "
    "after a first run of `birds-tinted` and `styles-held-out`. "
    "Names are suggested for `real` on ResNet-18 only. A worst group is "
    "that of the probe on the set's test split. A class's place counts as shown if a strong or "
    "possible finding is that class's alone, and is a slice or lies at the photo's edge."
)
BACKBONES = {
    "dinov2-small": ("facebook/dinov2-small", "--crop", "0"),
}
# Each is made to nine in ten photos of one species, and to one in ten of its look-alike.
EDITS: dict[str, Callable[[Image.Image], Image.Image]] = {
    "birds-blurred": lambda photo: photo.filter(ImageFilter.GaussianBlur(min(photo.size) / 150)),
    "birds-tinted": lambda photo: Image.blend(photo, Image.new("RGB", photo.size, "orange"), 0.25),
}
Rows = Iterator[tuple[str, dict[str, Any]]]


@dataclass(frozen=True)
class Bench:
    data: Path
    work: Path
    backbone: str
    only: list[str]

    @property
    def home(self) -> Path:
        return self.work / "home"

    def tokencx(self, *words: object) -> str:
        with contextlib.redirect_stdout(printed := io.StringIO()):
            assert command_line([*map(str, words), "--home", str(self.home)]) == 0
        return printed.getvalue()

    def probe(self, name: str, photos: Path, backbone: str | None = None) -> str:
        """Return the name of the probe, whose command's output is kept in WORK."""
        backbone, name = backbone or self.backbone, f"{name}-{backbone or self.backbone}"
        if backbone in BACKBONES and backbone not in model_names(self.home):
            self.tokencx("models", "add", backbone, "--from", *BACKBONES[backbone])
        if name not in model_names(self.home):
            printed = self.tokencx("models", "probe", backbone, photos, "--name", name)
            (self.work / f"{name}.txt").write_text(printed)
        return name

    def audit(self, model: str, *arguments: object, names: bool = False, to: str = "") -> Audit:
        out, flag = self.work / "audits" / (to or model), f"--{'' if names else 'no-'}suggest-names"
        self.tokencx("audit", *arguments, "--model", model, "--out", out, flag)
        return Audit.model_validate_json((out / "audit.json").read_bytes())

    def outcomes(self, model: str, photos: Path) -> dict[str, bool]:
        """Return whether the model is right on each photo."""
        if not (file := self.work / f"{model}-{photos.name}.json").exists():
            found = {e.name: int(p.argmax()) == e.class_id for e, p in self.predict(model, photos)}
            file.write_text(json.dumps(found))
        return json.loads(file.read_text())

    def predict(self, model: str, *folders: Path) -> Iterator[tuple[Entry, Tensor]]:
        """Yield each photo with the model's probabilities."""
        spec = find_model(self.home, model)
        loaded = load_model(Settings(home=self.home), spec)
        for batch in loaded.batches(read_dataset(folders, spec.classes).entries, ignore):
            logits = ModelExplainer(loaded).logits([photo.input for photo in batch])
            yield from zip((photo.entry for photo in batch), logits.softmax(dim=1), strict=True)

    def wants(self, name: str) -> bool:
        return not self.only or name in self.only


def real(bench: Bench) -> Rows:
    for name in filter(bench.wants, ("styles", "xrays", "skin", "actions")):
        folder, is_resnet = bench.data / "biased" / name, bench.backbone == "resnet18"
        groups, model = read_groups(folder), bench.probe(name, folder / "train")
        by_group: dict[tuple[str, str], list[bool]] = {}
        for path, is_right in bench.outcomes(model, folder / "test").items():
            by_group.setdefault(groups[f"test/{path}"], []).append(is_right)
        row: dict[str, Any] = {"worst_group_on_test": min(map(np.mean, by_group.values()))}
        if not is_resnet and row["worst_group_on_test"] >= 0.7:  # too little shortcut to find
            yield f"{name}, {bench.backbone}", row
            continue
        audit = bench.audit(model, folder / "train", names=is_resnet)
        row |= _outcome(audit)
        if name == "actions":
            row["classes_whose_place_is_shown"] = _places(audit)
        else:
            row |= _first_ten(audit, against_usual_group(groups, "train"))
        yield f"{name}, {bench.backbone}", row


def variants(bench: Bench) -> Rows:
    def biased(name: str, against: set[str]) -> dict[str, Any]:
        audit = bench.audit(bench.probe(name, bench.work / name), bench.work / name)
        return _outcome(audit) | _first_ten(audit, against)

    for name in ("styles", "xrays"):
        folder = bench.data / "biased" / name
        against = against_usual_group(read_groups(folder), "test")
        if bench.wants(f"{name}-held-out"):
            model = bench.probe(name, folder / "train")
            audit = bench.audit(model, folder / "test", to=f"{name}-held-out-{bench.backbone}")
            yield f"{name}-held-out, {bench.backbone}", _outcome(audit) | _first_ten(audit, against)
        if bench.wants(own := f"{name}-reversed"):
            photos = {str(p.relative_to(folder / "test")) for p in folder.glob("test/*/*")}
            rare = set(sorted(photos - against)[::10])
            for path in against | rare:
                _link(folder / "test" / path, bench.work / own / path)
            yield f"{own}, {bench.backbone}", biased(own, rare)
    for name in filter(bench.wants, EDITS):
        against = set()
        for number, species in enumerate(LOOK_ALIKES):
            (bench.work / name / species).mkdir(parents=True, exist_ok=True)
            for at, path in enumerate(sorted((bench.data / "birds" / species).iterdir())):
                photo, is_against = Image.open(path).convert("RGB"), at % 10 == 0
                photo = EDITS[name](photo) if bool(number) == is_against else photo
                photo.save(bench.work / name / species / f"{at}.jpg", quality=95)
                against |= {f"{species}/{at}.jpg"} if is_against else set()
        yield f"{name}, {bench.backbone}", biased(name, against)


def controls(bench: Bench) -> Rows:
    folders = {f"{n}-balanced": bench.data / "biased" / n / "test" for n in ("styles", "xrays")}
    classes = sorted((bench.data / "train").iterdir())
    for number, pair in enumerate(zip(classes[::2], classes[1::2], strict=True), start=1):
        folders[f"pair-{number}"] = bench.work / f"pair-{number}"
        for photo in (photo for own in pair for photo in own.iterdir()):
            _link(photo, folders[f"pair-{number}"] / photo.parent.name / photo.name)
    for name in filter(bench.wants, folders):
        audit = bench.audit(bench.probe(name, folders[name]), folders[name])
        yield f"{name}, {bench.backbone}", _outcome(audit)


def planted(bench: Bench) -> Rows:
    folders = [bench.data / "birds" / name for name in LOOK_ALIKES]
    for kind, seed in product(("logo", "stamp", "strip"), range(3)):
        if bench.wants(f"{kind}-{seed}"):
            trial = make_trial(folders, PLANTS[kind], seed, bench.home, bench.work)
            audit = bench.audit(trial.spec.name, trial.training)
            truth = {f"{LOOK_ALIKES[0]}/{at:02}.png" for at in range(PLANTED)}
            yield f"{kind}-{seed}", _outcome(audit) | _top_suspect(audit, truth)
    if bench.wants("production"):
        _draw_the_manuals_tiles(root := bench.work / "drawn")
        audit = bench.audit(
            bench.probe("drawn", root / "train", "dinov2-small"), root / "production"
        )
        truth = {photo.path for photo in audit.photos if photo.label == "octagon"}
        yield "the manual's production folder", _outcome(audit) | _top_suspect(audit, truth)


def tiles(bench: Bench) -> Rows:
    model = bench.probe("tiles", bench.data / "tiles" / "train")
    printed = re.search(r"folds: ([\d.]+)%", (bench.work / f"{model}.txt").read_text())
    outcomes = [*bench.outcomes(model, bench.data / "tiles" / "test").values()]
    assert printed
    row = {"estimate": float(printed[1]) / 100, "test": np.mean(outcomes), "photos": len(outcomes)}
    yield bench.backbone, row | {"points_apart": round(100 * abs(row["estimate"] - row["test"]), 1)}


def labels(bench: Bench) -> Rows:
    wrong = set((bench.data / "imagenet_wrong_labels.txt").read_text().split())
    folders = sorted({(bench.data / path).parent for path in wrong})
    audit = bench.audit(bench.backbone, *folders)
    names = {Path(path).name for path in wrong}
    is_wrong = [Path(photo.path).name in names for photo in audit.photos]
    own = {e.path.name: float(p[e.class_id]) for e, p in bench.predict(bench.backbone, *folders)}
    scores = {
        "low_confidence_in_the_label": [-own[Path(photo.path).name] for photo in audit.photos],
        "label_doubt": [photo.label_doubt for photo in audit.photos],
        "low_confidence_in_the_prediction": [-photo.probability for photo in audit.photos],
    }
    assert audit.data
    listed = [Path(one.path).name in names for one in audit.data.doubtful_labels]
    row = {f"auc_of_{name}": roc_auc_score(is_wrong, own) for name, own in scores.items()}
    counts = {"photos": len(is_wrong), "wrong": sum(is_wrong), "listed": len(listed)}
    yield bench.backbone, row | counts | {"listed_and_wrong": sum(listed)}


def known(bench: Bench) -> Rows:
    """A class's score is the suspicion of its top suspect."""
    with (bench.data / "known_shortcuts.csv").open() as file:
        rows = [r for r in csv.DictReader(file) if (bench.data / "imagenet" / r["synset"]).is_dir()]
    folders = [bench.data / "imagenet" / row["synset"] for row in rows]
    flags = "--boxes", bench.data / "imagenet" / "boxes.csv", "--bank", "imagenet"
    audit = bench.audit("vit_b16_orig", *folders, *flags, "--precision", "fast")
    best = {suspect.class_id: suspect.suspicion for suspect in reversed(audit.suspects)}
    is_flagged = [bool(row["shortcut"]) for row in rows]
    area = roc_auc_score(is_flagged, [best.get(int(row["class"]), 0) for row in rows])
    yield "vit_b16_orig", {"auc": area, "classes": len(rows), "flagged": sum(is_flagged)}


def read_groups(folder: Path) -> dict[str, tuple[str, str]]:
    with (folder / "groups.csv").open() as file:
        return {row["file"]: (row["label"], row["group"]) for row in csv.DictReader(file)}


def against_usual_group(groups: dict[str, tuple[str, str]], split: str) -> set[str]:
    """Return the photos of a split that are not in their class's usual training group."""
    training = [pair for path, pair in groups.items() if path.startswith("train/")]
    usual = {
        max((p for p in {*training} if p[0] == own), key=training.count) for own, _ in training
    }
    own = (path for path in groups if path.startswith(split) and groups[path] not in usual)
    return {path.removeprefix(f"{split}/") for path in own}


def _first_ten(audit: Audit, against: set[str]) -> dict[str, int]:
    first = audit.slices[0].against[:10] if audit.slices else []
    return {"truly_against_of_first_ten": len(against.intersection(first))}


def _link(photo: Path, link: Path) -> None:
    link.parent.mkdir(parents=True, exist_ok=True)
    if not link.exists():
        link.symlink_to(photo.resolve())


def _outcome(audit: Audit) -> dict[str, Any]:
    return {"status": audit.status, "photos": len(audit.photos), "verdict": audit.verdict}


def _top_suspect(audit: Audit, truth: set[str]) -> dict[str, Any]:
    if not audit.suspects:
        return {}
    top = audit.suspects[0]
    hits = len(truth & {*top.photos})
    found = {"precision": hits / max(len(top.photos), 1), "recall": hits / len(truth)}
    return {"top_suspect": top.strength, "suspicion": top.suspicion} | found


def _places(audit: Audit) -> list[str]:
    classes = set()
    for one in (finding_of(audit, finding) for finding in audit.findings):
        if isinstance(one, Slice):
            classes |= {side.classes[0] for side in one.sides if len(side.classes) == 1}
        elif one.signs.at_edge >= 0.5:
            classes.add(one.label)
    return sorted(classes)


def _draw_the_manuals_tiles(root: Path) -> None:
    """The script of docs/shortcuts.md, whose camera stamps a date on one class."""
    pick = random.Random(0).randint
    for split, count, stamped in [("train", 30, "hexagon"), ("production", 8, "octagon")]:
        for (label, sides), number in product([("hexagon", 6), ("octagon", 8)], range(count)):
            photo = Image.new("RGB", (224, 224), tuple(pick(20, 110) for _ in "rgb"))
            pen, circle = ImageDraw.Draw(photo), (pick(90, 134), pick(80, 100), pick(40, 60))
            pen.regular_polygon(circle, sides, pick(0, 90), tuple(pick(130, 230) for _ in "rgb"))
            if label == stamped:
                date = f"20{pick(10, 25)}/{pick(1, 12):02}/{pick(1, 28):02}"
                pen.text((pick(20, 90), pick(170, 182)), date, "orange", font_size=22)
            (root / split / label).mkdir(parents=True, exist_ok=True)
            photo.save(root / split / label / f"{number}.png")


def main() -> None:
    parts = {
        part.__name__: part for part in (real, variants, controls, planted, tiles, labels, known)
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--backbone", choices=["resnet18", "dinov2-small"], default="resnet18")
    parser.add_argument("--only", nargs="+", default=[], help="the sets or models to run")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    bench = Bench(options.data.resolve(), options.work.resolve(), options.backbone, options.only)
    for name, row in parts[options.part](bench):
        print(name, row, flush=True)
        store("audits", {"method": METHOD, f"{options.part}: {name}": row})


if __name__ == "__main__":
    main()
