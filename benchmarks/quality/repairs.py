"""Whether `repair` frees the models of `benchmarks.planted_models` from their plants.

Each is repaired for its audit's top suspect, on the photos that it was trained on. It is then
scored on other photos, beside the model of the same seed that never saw a plant. DATA and WORK are
those of `benchmarks.planted_models`.
"""

import argparse
from itertools import product
from pathlib import Path

from benchmarks.planted_models import LOOK_ALIKES, PLANTS, Trial, accuracy, make_trial
from tokencx_core.catalog import ModelSpec
from tokencx_core.schemas.audit import Audit, AuditOptions
from tokencx_core.schemas.repair import RepairOptions
from tokencx_core.settings import load_settings
from tokencx_worker.features.audit.stored import AuditPlan, run_audit
from tokencx_worker.features.repair.run import RepairPlan, run_repair


def repaired(trial: Trial, work: Path) -> ModelSpec:
    settings, name = load_settings(home=work / "home"), trial.spec.name
    if not (file := work / "audits" / name / "audit.json").exists():
        run_audit(
            settings,
            name,
            AuditPlan([trial.training], file.parent, AuditOptions(suggest_names=False)),
        )
    audit = Audit.model_validate_json(file.read_bytes())
    concepts = [f"{audit.suspects[0].class_id}:{at}" for at in audit.suspects[0].concepts]
    options = RepairOptions(name=f"fixed-{name}", concepts=concepts, bank=audit.bank)
    return run_repair(settings, RepairPlan(trial.training, name, options), with_bank=False).spec


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--plants", nargs="+", default=["logo", "stamp", "strip"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    work, folders = options.work.resolve(), [options.data / "birds" / name for name in LOOK_ALIKES]
    print("plant, seed: faulty, repaired and never planted, with the plant moved | on clean photos")
    for seed, kind in product(options.seeds, options.plants):
        trial, clean = (
            make_trial(folders, p, seed, work / "home", work) for p in (PLANTS[kind], None)
        )
        models = trial.spec, repaired(trial, work), clean.spec
        rows = (
            " ".join(f"{accuracy(spec, photos, work / 'home', work):.2f}" for spec in models)
            for photos in (trial.moved(trial.plant), trial.held_out)
        )
        print(f"{kind}, {seed}: {' | '.join(rows)}", flush=True)


if __name__ == "__main__":
    main()
