"""`tokencx evaluate`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from tokencx.cli.build import PlaceScope
from tokencx.cli.precision import Precision
from tokencx.cli.terminal import Device, Home, Seed, reporting, say
from tokencx_core.errors import InvalidOption
from tokencx_core.recipes import BankKind

_OWN_FLAGS = {
    "token_cx": (
        *("target", "listing", "boxes", "masks", "mask_value", "keypoints"),
        *("steps", "groups", "compare"),
    ),
    "place": ("scope", "rank", "seeds"),
}


class Target(StrEnum):
    predicted = "predicted"
    true = "true"


def evaluate(
    context: typer.Context,
    folder: Annotated[Path, typer.Argument(help="Use the photos in this folder, at any depth.")],
    model: Annotated[str, typer.Option(help="Explain this model.")],
    out: Annotated[
        Path, typer.Option(help="Scores gather in this folder, and none is computed twice.")
    ],
    kind: Annotated[
        BankKind, typer.Option(help="With place, label-free concepts are scored instead of maps.")
    ] = "token_cx",
    method: Annotated[
        list[str] | None,
        typer.Option(
            help="Score this method, or all. You may repeat it. Write token_cx:BANK to name a "
            "bank, and METHOD:SAMPLES to draw fewer samples. PLACE's methods are plain, gram, "
            "kl, sae and gated_sae.",
            show_default="the one-pass methods",
        ),
    ] = None,
    metric: Annotated[
        list[str] | None,
        typer.Option(
            help="Compute cost, boxes, masks, keypoints, sparseness, curves, faithfulness, "
            "sensitivity, randomisation or all. You may repeat it. PLACE's metrics are cost, "
            "reconstruction, sparsity, stability, agreement and importance; the last two need "
            "a head.",
            show_default="the first six; PLACE: four",
        ),
    ] = None,
    target: Annotated[
        Target,
        typer.Option(help="Explain each photo's predicted class, or the true one from its label."),
    ] = Target.predicted,
    photos: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="Take only this many photos, balanced by class. A larger sample contains the "
            "smaller. PLACE takes this many of each class.",
            show_default="all; PLACE: 100, or 250 for all",
        ),
    ] = None,
    listing: Annotated[
        Path | None,
        typer.Option("--list", help="Use only the photos that this table or list names."),
    ] = None,
    boxes: Annotated[
        Path | None,
        typer.Option(
            help="Read the objects' boxes from this table, COCO JSON file or folder of Pascal VOC "
            "files."
        ),
    ] = None,
    masks: Annotated[
        Path | None,
        typer.Option(
            help="Read the objects' masks from this table, with the columns file and mask. A "
            "mask's path starts at the table's folder."
        ),
    ] = None,
    mask_value: Annotated[
        list[int] | None,
        typer.Option(help="This value marks the object in a mask. You may repeat it."),
    ] = None,
    keypoints: Annotated[
        Path | None,
        typer.Option(
            help="Read the objects' parts from this table, with the columns file, part, x and y."
        ),
    ] = None,
    steps: Annotated[
        int,
        typer.Option(
            min=2, max=1000, help="The deletion and insertion curves take this many steps."
        ),
    ] = 100,
    groups: Annotated[
        int | None,
        typer.Option(
            min=3,
            help="The faithfulness estimate removes only this many groups of pixels, evenly spaced "
            "in the map's order.",
            show_default="all",
        ),
    ] = None,
    seed: Seed = 0,
    compare: Annotated[
        list[Path] | None,
        typer.Option(
            help="Compare the ranking of the methods with that in another model's --out folder. "
            "You may repeat it."
        ),
    ] = None,
    scope: PlaceScope = None,
    rank: Annotated[
        int | None,
        typer.Option(
            min=1, max=128, help="PLACE fits this many concepts.", show_default="a build's"
        ),
    ] = None,
    seeds: Annotated[
        int, typer.Option(min=1, max=100, help="PLACE repeats each fit with this many seeds.")
    ] = 3,
    report_only: Annotated[
        bool,
        typer.Option(
            "--report-only",
            help="Report what --out holds, even while a run adds to it, and compute nothing.",
        ),
    ] = False,
    precision: Precision = None,
    device: Device = None,
    home: Home = None,
) -> None:
    """Score explanation methods on your photos. Run it again to resume, or to add to a run."""
    _check_flags(context, kind)
    from tokencx_core.settings import load_settings
    from tokencx_worker.features.evaluate import run
    from tokencx_worker.features.evaluate.ledger import Ledger
    from tokencx_worker.features.evaluate.plan import EvaluationPlan
    from tokencx_worker.features.evaluate.reporting.files import write_report
    from tokencx_worker.features.evaluate.reporting.page import losses

    settings = load_settings(precision=precision, device=device, home=home)
    if kind == "place":
        from tokencx_worker.features.evaluate.place.ledger import PlaceLedger
        from tokencx_worker.features.evaluate.place.report import write_place_report
        from tokencx_worker.features.evaluate.place.run import PlacePlan, evaluate_place

        chosen = tuple(method or ()), tuple(metric or ())
        wanted = PlacePlan(folder, model, out, *chosen, scope, rank, photos, seeds, seed)
        if not report_only:
            with reporting() as on_progress:
                evaluate_place(settings, wanted, on_progress)
        write_place_report(PlaceLedger.read(out), out)
        typer.echo(out / "report.html")
        return

    plan = EvaluationPlan(
        folder,
        model,
        out,
        methods=tuple(method or ()),
        metrics=tuple(metric or ()),
        target=target.value,
        photos=photos,
        listing=listing,
        boxes=boxes,
        masks=masks,
        mask_values=tuple(sorted(mask_value or ())),
        keypoints=keypoints,
        steps=steps,
        groups=groups,
        seed=seed,
    )
    others = [Ledger.read(other) for other in compare or ()]
    with reporting() as on_progress:
        ledger = Ledger.read(out) if report_only else run.evaluate(settings, plan, on_progress)
    results = write_report(ledger, others)
    for line in losses(results):
        say(line)
    if others and not results["transfer"]:
        say("No rank transfer: the runs need three methods that differ, on the same photos.")
    if not any(score.values for score in ledger.scores()):
        cause = results["failures"][0]["reason"] if results["failures"] else ""
        raise InvalidOption(f"No photo got a score. {cause}".strip())
    if failures := sum(failure["count"] for failure in results["failures"]):
        say(f"{failures} scores failed; the report says why.")
    typer.echo(out / "report.html")


def _check_flags(context: typer.Context, kind: BankKind) -> None:
    for option in context.command.params:
        source = context.get_parameter_source(option.name or "")
        for owner, names in _OWN_FLAGS.items():
            if owner != kind and option.name in names and source and source.name == "COMMANDLINE":
                raise InvalidOption(f"{option.opts[0]} goes with --kind {owner}; leave it out.")
