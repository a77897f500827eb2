"""`tokencx repair`: make a model that no longer leans on a shortcut."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tokencx.cli.precision import Precision
from tokencx.cli.terminal import Bank, Device, Home, Seed, print_table, reporting, say
from tokencx_core.errors import InvalidOption
from tokencx_core.text import one_line

if TYPE_CHECKING:
    from tokencx_core.schemas.repair import Repair

_MOST_CLASSES = 20  # in the printed table


def repair(
    photos: Annotated[
        list[Path],
        typer.Argument(
            help="Learn from these photos, in class folders or with a table of labels. Give the "
            "concept's class and as many of the others as you can."
        ),
    ],
    model: Annotated[str, typer.Option(help="Start from this model, which stays as it is.")],
    concept: Annotated[
        list[str],
        typer.Option(
            metavar="LABEL:ID",
            help="The model must stop leaning on this concept of this class, as an audit names "
            "it. You may repeat it; the concepts of one class count as one thing.",
        ),
    ],
    name: Annotated[str, typer.Option(help="Give the new model this name.")],
    bank: Bank = None,
    out: Annotated[
        Path | None, typer.Option(help="Write report.html and results.json into this folder.")
    ] = None,
    weights: Annotated[
        Path | None,
        typer.Option(help="Also write the new weights to this new file, as safetensors for timm."),
    ] = None,
    counterfactuals: Annotated[
        Path | None,
        typer.Option(
            help="Write the photos that it learned from into this new folder, at the model's "
            "input size: each as it is, with the concept pasted on, and painted over."
        ),
    ] = None,
    per_class: Annotated[
        int,
        typer.Option(
            min=4,
            help="Take at most this many photos from a class. Each keeps about 1 MB in the "
            "home's cache for a week.",
        ),
    ] = 100,
    held_out: Annotated[
        float,
        typer.Option(
            min=0.01,
            max=0.5,
            help="Keep this share of the photos for the report. A data set with a train split "
            "keeps its other splits instead.",
        ),
    ] = 0.2,
    seed: Seed = 0,
    precision: Precision = None,
    device: Device = None,
    home: Home = None,
) -> None:
    """Tune a copy of a model to ignore a shortcut. Run it again to resume, or for more files."""
    from tokencx_core.schemas.repair import RepairOptions
    from tokencx_core.settings import load_settings

    settings = load_settings(precision=precision, device=device, home=home)
    options = RepairOptions(
        name=name, concepts=concept, bank=bank, per_class=per_class, held_out=held_out, seed=seed
    )
    _check_places(photos, out, weights, counterfactuals)

    from tokencx_worker.features.repair import files
    from tokencx_worker.features.repair.run import RepairPlan, run_repair

    with reporting() as on_progress:
        repaired = run_repair(settings, RepairPlan(photos, model, options), on_progress)
    _print(repaired.report)
    if weights:
        files.write_weights(settings.home, repaired.spec, weights)
        say(f"To load the weights: {files.loading_code(repaired.spec, weights)}")
    if counterfactuals:
        files.write_counterfactuals(repaired.spec, repaired.training, counterfactuals)
    if out:
        files.write_report(repaired.report, repaired.training, out)
        typer.echo(out / "report.html")


def _check_places(
    photos: list[Path], out: Path | None, weights: Path | None, counterfactuals: Path | None
) -> None:
    if out and out.exists() and not out.is_dir():
        raise InvalidOption(f"--out {out} is a file; name a folder.")
    if weights and weights.suffix != ".safetensors":
        raise InvalidOption(
            f"timm reads a file by its suffix; end --weights {weights} in .safetensors."
        )
    if weights and weights.exists():
        raise InvalidOption(f"--weights {weights} exists already; name a new file.")
    if counterfactuals is None:
        return
    if counterfactuals.exists() and (counterfactuals.is_file() or any(counterfactuals.iterdir())):
        raise InvalidOption(f"--counterfactuals {counterfactuals} is in use; name a new folder.")
    if any(counterfactuals.resolve().is_relative_to(source.resolve()) for source in photos):
        raise InvalidOption(
            f"--counterfactuals {counterfactuals} lies among the photos; name a folder outside."
        )


def _print(report: "Repair") -> None:
    typer.echo(one_line(report.summary) + "\n")
    rows = [*report.accuracy, *report.classes[:_MOST_CLASSES]]
    print_table(
        ["HELD OUT", "PHOTOS", "BEFORE", "AFTER"],
        [[r.photos, r.after.photos, f"{r.before.value:.0%}", f"{r.after.value:.0%}"] for r in rows],
    )
    if report.classes[_MOST_CLASSES:]:
        say("The report in --out has the other classes.")
    for warning in report.warnings:
        say(f"warning: {warning}")
    typer.echo(f"\nAdded {report.new_model}, with the bank {report.new_bank}. {report.next_step}")
