"""PLACE on real photos: its objectives against each other, and serving against a forward pass.

    tokencx models add dino --from facebook/dinov2-small
    tokencx models add mae --from facebook/vit-mae-base
    python -m benchmarks quality.place scores DATA OUT dino mae vit_b16_orig
    python -m benchmarks quality.place serving DATA OUT dino mae vit_b16_orig

DATA has train/ and val/, with a folder for each synset. A bare backbone gets a probe from val/, as
a model of its own. Everything is kept in OUT, so a stopped run resumes.
"""

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.timing import report
from tokencx_bank_store import BankStore
from tokencx_core.catalog import find_model, model_names
from tokencx_core.datasets import list_photos, shuffled
from tokencx_core.images import model_input, read_photo
from tokencx_core.recipes import Scope
from tokencx_core.schemas.evaluate import EvaluateOptions
from tokencx_core.settings import Settings, load_settings
from tokencx_core.tasks import Task
from tokencx_worker.explainer.batches import BatchExplainer
from tokencx_worker.features.build.build import BuildPlan, build_bank
from tokencx_worker.features.evaluate.place.summary import COLUMNS
from tokencx_worker.models.probing import probe_model
from tokencx_worker.passes.progress import ignore
from tokencx_worker.serving.jobs.launch import Launch, evaluate

# Tench, English springer, church, garbage truck and parachute.
SYNSETS = ("n01440764", "n02102040", "n03028079", "n03417042", "n03888257")
PHOTOS = {"train": 80, "val": 15}


def sample(data: Path, out: Path, part: str) -> Path:
    """A folder of links to the photos that are used."""
    for synset in SYNSETS:
        (folder := out / part / synset).mkdir(parents=True, exist_ok=True)
        for photo in shuffled(list_photos(data / part / synset).entries, 0)[: PHOTOS[part]]:
            if not (folder / photo.path.name).exists():
                (folder / photo.path.name).symlink_to(photo.path.resolve())
    return out / part


def with_head(settings: Settings, model: str, photos: Path) -> str:
    if find_model(settings.home, model).has_head:
        return model
    if (name := f"{model}-probed") not in model_names(settings.home):
        probe_model(settings, model, photos, name=name)
    return name


def scores(settings: Settings, model: str, args: argparse.Namespace) -> None:
    model = with_head(settings, model, sample(args.data, args.out, "val"))
    scopes: dict[Scope, int] = {"classes": args.seeds, "all": args.seeds_for_all}
    for scope, seeds in filter(lambda item: item[1], scopes.items()):
        out = args.out / f"{model}-{scope}"

        def plan(method: Sequence[str], metric: Sequence[str], seeds: int) -> dict[str, Any]:
            return {"method": method, "metric": metric, "seeds": seeds}

        quick, own = ("cost", "reconstruction", "sparsity"), ("plain", "gram")
        plans = [
            plan(own, (*quick, "stability"), seeds=seeds),
            plan(("sae", "gated_sae"), quick, seeds=min(seeds, args.sae_seeds)),
            plan((*own, "kl"), (*quick, "agreement"), seeds=min(seeds, args.kl_seeds)),
        ]
        if args.importance and scope == "classes":
            plans.append(plan(("gram", "sae", "gated_sae"), ("importance",), seeds=1))
        for each in (each for each in plans if each["seeds"]):
            options = EvaluateOptions(kind="place", scope=scope, **each)
            task = Launch(settings, model, [sample(args.data, args.out, "train")], out, ignore)
            report = evaluate(task, options)
        show(f"{model}, {scope}", report.results)


def show(title: str, results: dict[str, Any]) -> None:
    methods = results["methods"]
    print(f"\n{title}: mean, standard deviation and (seeds)")
    for name, column in COLUMNS.items():
        cells = [
            f"{method} {cell['value']:.3f} ± {cell['deviation'] or 0:.3f} ({cell['seeds']})"
            for method, own in methods.items()
            if (cell := own.get(name))
        ]
        if cells:
            print(f"  {column.title:20}{', '.join(cells)}")
    plain, gram = methods["plain"], methods["gram"]
    before, after = (each["stability"]["by_class"] for each in (plain, gram))
    for key, facts in results["classes"].items():
        print(f"  W-Stab of {facts['label']}: {before[key]:.3f} to {after[key]:.3f}")
    ratio = gram["fit_seconds"]["value"] / plain["fit_seconds"]["value"]
    print(f"  Gram takes {ratio:.2f} times as long as plain", flush=True)


def serving(settings: Settings, model: str, args: argparse.Namespace) -> None:
    """The worker's whole answer for one photo, against timm's own forward pass."""
    photos, store = sample(args.data, args.out, "train"), BankStore(settings.home)
    spec = find_model(settings.home, model)
    path = shuffled(list_photos(args.data / "val" / SYNSETS[0]).entries, 0)[0].path
    pixels = model_input(read_photo(path, max_pixels=10**8, max_bytes=2**26), spec)
    explainer = BatchExplainer(settings.model_copy(update={"models": (model,)}))
    explainer.models.load()
    backbone = explainer.models.get(model).backbone
    image = backbone.normalise(torch.from_numpy(pixels))[None]
    contenders: dict[str, Callable[[], object]] = {"forward pass": lambda: backbone.network(image)}

    def answer(task: Task) -> None:
        if isinstance(outcome := explainer.run([task])[0], Exception):
            raise outcome

    plan = partial(BuildPlan, photos, model, kind="place", importance=0, crops=False)
    plans = [plan("benchmark-all", rank=100, per_class=args.bank_photos, scope="all")]
    if spec.has_head:
        plans.append(plan("benchmark-classes", per_class=args.bank_photos // len(SYNSETS)))
    for each in plans:
        is_built = each.name in store.names(model)
        bank = store.open(spec, each.name) if is_built else build_bank(settings, each)
        task = Task(pixels, model, () if bank.for_all else bank.class_ids[:1], bank=bank.name)
        contenders[f"{bank.name}, rank {bank.rank}"] = partial(answer, task)
    if args.rounds:
        with torch.inference_mode():
            report(model, contenders, args.rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["scores", "serving"])
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--seeds-for-all", type=int, default=1)
    parser.add_argument("--kl-seeds", type=int, default=2)
    parser.add_argument("--sae-seeds", type=int, default=2)
    parser.add_argument("--importance", action="store_true", help="also Sobol, C-Del and C-Ins")
    parser.add_argument("--bank-photos", type=int, default=40, help="of the banks that are served")
    parser.add_argument("--rounds", type=int, default=20)
    args = parser.parse_args()
    for model in args.models:
        (scores if args.what == "scores" else serving)(load_settings(), model, args)


if __name__ == "__main__":
    main()
