"""`tokencx audit`: find the shortcuts that a model leans on."""

from pathlib import Path
from typing import Annotated

import typer

from tokencx.cli.precision import Precision
from tokencx.cli.terminal import Bank, Device, Home, Seed, reporting, say
from tokencx_core.text import one_line

_MOST_PRINTED = 3


def audit(
    context: typer.Context,
    photos: Annotated[
        list[Path],
        typer.Argument(
            help="Audit these photos, best in class folders or with a table of labels. Several "
            "folders or tables make one set."
        ),
    ],
    model: Annotated[str, typer.Option(help="Audit this model.")],
    out: Annotated[
        Path,
        typer.Option(help="Write report.html, predictions.csv and audit.json into this folder."),
    ],
    against: Annotated[
        Path | None,
        typer.Option(
            help="Compare with this second set, such as production's photos: which concepts "
            "appeared, vanished or changed class."
        ),
    ] = None,
    boxes: Annotated[
        Path | None,
        typer.Option(
            help="These boxes, in CSV, Pascal VOC or COCO, say where the objects of PHOTOS are."
        ),
    ] = None,
    bank: Bank = None,
    new_bank: Annotated[
        bool,
        typer.Option(
            "--new-bank",
            help="Build a bank from these photos even if the model has one. A bank only knows "
            "what its own photos showed.",
        ),
    ] = False,
    suggest_names: Annotated[
        bool,
        typer.Option(
            help="Suggest names for a new bank's concepts, if the extra `siglip` is installed. The "
            "first time, that downloads 0.8 GB."
        ),
    ] = True,
    per_class: Annotated[
        int | None,
        typer.Option(
            min=1,
            help="Take at most this many photos from a class. Each photo keeps up to 0.2 MB in "
            "the home's cache for a week.",
            show_default="all",
        ),
    ] = None,
    seed: Seed = 0,
    precision: Precision = None,
    device: Device = None,
    home: Home = None,
) -> None:
    """Find a model's errors and shortcuts. Run it again to resume after an interruption."""
    from tokencx_core.schemas.audit import AuditOptions
    from tokencx_core.settings import load_settings
    from tokencx_worker.features.audit.report import repair_command
    from tokencx_worker.features.audit.run import AuditPlan, run_audit
    from tokencx_worker.features.audit.sentences import title

    settings = load_settings(precision=precision, device=device, home=home)
    options = AuditOptions(**{name: context.params[name] for name in AuditOptions.model_fields})
    with reporting() as on_progress:
        plan = AuditPlan(photos, out, against, boxes, options)
        found = run_audit(settings, model, plan, on_progress)
    for warning in found.warnings:
        say(f"warning: {warning}")
    lines = [found.verdict]
    clear = [suspect for suspect in found.suspects if suspect.strength != "weak"]
    for number, suspect in enumerate(clear[:_MOST_PRINTED], start=1):
        lines += ["", f"Suspect {number}, {suspect.strength}: {title(suspect)}"]
        lines += [f"  {line}" for line in (*suspect.reasons, *suspect.findings)]
        lines += [f"  To repair: {repair_command(found, suspect)}"]
    if found.against and found.against.changes:
        lines += ["", *(change.summary for change in found.against.changes[:_MOST_PRINTED])]
    for line in (*lines, "", str(out / "report.html")):
        typer.echo(one_line(line))
