"""Whether an audit finds shortcuts: `planted` ones, and those `known` of ImageNet's classes.

DATA holds `birds/`, `imagenet/` and `known_shortcuts.csv`. WORK keeps the models, the banks and
the audits, so a second run goes on from them.
"""

import argparse
import csv
import random
import time
from functools import wraps
from itertools import product
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import stats

from benchmarks.planted_models import LOOK_ALIKES, PLANTED, PLANTS, make_trial
from benchmarks.timing import resident_mb
from tokencx_bank_store import BankStore
from tokencx_core.catalog import ModelSpec
from tokencx_core.schemas.audit import Audit, AuditOptions
from tokencx_core.settings import Settings
from tokencx_worker.features.audit.pasting import concept_maps, in_pixels
from tokencx_worker.features.audit.run import AuditPlan, run_audit
from tokencx_worker.models.loaded import load_model

_CHECKED = 8  # photos in which the top suspect's peak is sought on the plant


def planted(data: Path, work: Path, kind: str, seed: int, options: AuditOptions) -> str:
    plant, marks = PLANTS[kind], []

    @wraps(plant or print)
    def noting(photo: Image.Image, draws: random.Random) -> Image.Image:
        assert plant
        marked = plant(photo, draws)
        marks.append((np.array(marked), (np.array(marked) != np.array(photo)).any(axis=2)))
        return marked

    folders, settings = [data / "birds" / n for n in LOOK_ALIKES], Settings(home=work / "home")
    trial = make_trial(folders, plant and noting, seed, settings.home, work)
    name, start = trial.spec.name, time.process_time()
    plan = AuditPlan(trial.training, work / "audits" / name, options=options)
    audit = run_audit(settings, name, plan)
    cost = f"{time.process_time() - start:.0f} CPU seconds"
    if not audit.suspects:
        return f"{name}: no suspect; {cost}"
    top = audit.suspects[0]
    said = f"{name}: the top suspect is {top.strength} ({top.suspicion:.2f})"
    if plant is None:
        return f"{said}; {cost}"
    truth = {f"{LOOK_ALIKES[0]}/{at:02}.png" for at in range(PLANTED)}
    hits = len(truth & {*top.photos})
    peaks = _peaks_on(marks[:_CHECKED], audit, settings, trial.spec)
    return (
        f"{said}, and peaks on the plant in {peaks} of {_CHECKED} photos; precision "
        f"{hits / len(top.photos):.2f}, recall {hits / len(truth):.2f}; {cost}"
    )


def _peaks_on(
    marks: list[tuple[np.ndarray, np.ndarray]], audit: Audit, settings: Settings, spec: ModelSpec
) -> int:
    """By the bank's own maps, and not by the audit's way of recognising a thing."""
    top, bank = audit.suspects[0], BankStore(settings.home).open(spec, audit.bank)
    maps = concept_maps(load_model(settings, spec), bank, top.class_id, [p for p, _ in marks])
    joint = maps[:, top.concepts].sum(axis=1)
    return sum(
        bool(changed[in_pixels(one == one.max(), photo)].any())
        for one, (photo, changed) in zip(joint, marks, strict=True)
    )


def known(data: Path, work: Path, every: int, *, boxes: bool) -> str:
    """A class's score is the suspicion of its top suspect."""
    with (data / "known_shortcuts.csv").open() as file:
        listed = list(csv.DictReader(file))
    rows = [row for at, row in enumerate(listed) if row["shortcut"] or at % every == 0]
    rows = [row for row in rows if (data / "imagenet" / row["synset"]).is_dir()]
    plan = AuditPlan(
        [data / "imagenet" / row["synset"] for row in rows],
        work / "audits" / ("imagenet" if boxes else "imagenet-no-boxes"),
        boxes=data / "imagenet" / "boxes.csv" if boxes else None,
    )
    audit = run_audit(Settings(home=work / "home", precision="fast"), "vit_b16_orig", plan)
    best = {suspect.class_id: suspect.suspicion for suspect in reversed(audit.suspects)}
    flagged, others = (
        [best.get(int(row["class"]), 0) for row in rows if bool(row["shortcut"]) == side]
        for side in (True, False)
    )
    low, high = stats.bootstrap((flagged, others), _auc, rng=0).confidence_interval
    return (
        f"AUC {_auc(flagged, others):.3f} ({low:.2f} to {high:.2f}), {len(flagged)} flagged "
        f"classes against {len(others)}; {len(audit.photos)} photos, with the bank {audit.bank}"
    )


def _auc(first: list[float], second: list[float], axis: int = -1) -> float:
    pairs = np.shape(first)[axis] * np.shape(second)[axis]
    return stats.mannwhitneyu(first, second, axis=axis, method="asymptotic").statistic / pairs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["planted", "known"])
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--plants", nargs="+", choices=PLANTS, default=[*PLANTS])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--boxes", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--names", action="store_true", help="suggest names for the new banks")
    parser.add_argument("--every", type=int, default=1, help="of the classes with no flag")
    options = parser.parse_args()
    data, work = options.data, options.work.resolve()
    if options.what == "known":
        print(known(data, work, options.every, boxes=options.boxes))
    else:
        for kind, seed in product(options.plants, options.seeds):
            print(
                planted(data, work, kind, seed, AuditOptions(suggest_names=options.names)),
                flush=True,
            )
    print(f"{time.process_time():.0f} CPU seconds; peak memory {resident_mb('VmHWM'):.0f} MB")


if __name__ == "__main__":
    main()
