"""`tokencx banks build` and `index`: the commands that run a model over a folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tokencx.cli.terminal import Bank, Device, Home, say
from tokencx_core.recipes import DEFAULT_RECIPE, RecipeName

if TYPE_CHECKING:
    from tokencx_worker.building.reading import Report


def build(
    folder: Annotated[
        Path, typer.Argument(help="A folder of class folders, named by synset, index or label.")
    ],
    model: Annotated[str, typer.Option(help="The model to build the bank for.")],
    name: Annotated[str, typer.Option(help="The new bank's name.")],
    rank: Annotated[int, typer.Option(help="Concepts for each class, up to 128.")] = 4,
    per_class: Annotated[int, typer.Option(help="The most photos to take from a class.")] = 100,
    recipe: Annotated[
        RecipeName, typer.Option(help="How evidence becomes concepts.")
    ] = DEFAULT_RECIPE,
    seed: Annotated[int, typer.Option(help="Chooses the photos and starts the NMF.")] = 0,
    activate: Annotated[bool, typer.Option("--activate", help="Make it the active bank.")] = False,
    crops: Annotated[bool, typer.Option(help="Keep pictures of the exemplars.")] = True,
    device: Device = None,
    home: Home = None,
) -> None:
    """Build a bank from photos. Run it again to resume after an interruption."""
    from tokencx_core.settings import load_settings
    from tokencx_worker.building.build import BuildPlan, build_bank

    settings = load_settings(device=device, home=home)
    plan = BuildPlan(folder, model, name, rank, per_class, seed, activate, recipe, crops)
    with _reporting() as report:
        bank = build_bank(settings, plan, report)
    typer.echo(f"Built {name} for {model}: {len(bank.class_ids)} classes at rank {bank.rank}.")
    if not activate:
        say(f"To use it: tokencx banks activate {name} --model {model}")


def index(
    folder: Annotated[Path, typer.Argument(help="Photos, loose or in folders named by class.")],
    model: Annotated[str, typer.Option(help="The model whose bank gets the exemplars.")],
    bank: Bank = None,
    predict: Annotated[
        bool, typer.Option("--predict", help="Ignore folder names; use each photo's prediction.")
    ] = False,
    device: Device = None,
    home: Home = None,
) -> None:
    """Find each concept's best patches in your own photos, and keep their crops."""
    from tokencx_core.settings import load_settings
    from tokencx_worker.building.index import index_folder

    settings = load_settings(device=device, home=home)
    with _reporting() as report:
        done = index_folder(settings, folder, model, bank, predict=predict, report=report)
    typer.echo(f"Indexed {model}/{done.bank}. Photos: {done.photos}. Classes: {done.classes}.")
    if done.outside:
        say(f"Left out, because the bank lacks their class: {done.outside}.")


@contextmanager
def _reporting() -> Iterator["Report"]:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn
    from rich.progress import Progress as Bar

    from tokencx_worker.building.reading import Progress, Skipped

    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    columns = (*Bar.get_default_columns(), MofNCompleteColumn())
    skipped, logged = 0, -1

    with Bar(*columns, console=console, disable=not console.is_terminal, transient=True) as bar:
        row = bar.add_task("Loading the model", total=None)

        def report(event: Progress | Skipped) -> None:
            nonlocal skipped, logged
            if isinstance(event, Skipped):
                skipped += 1
                say(f"Skipped {event.path}: {event.reason}")
                return
            bar.update(row, description=event.label, completed=event.done, total=event.total)
            if not console.is_terminal and (percent := 100 * event.done // event.total) > logged:
                logged = percent
                console.print(f"{event.done}/{event.total} photos ({event.label})")

        yield report

    if skipped:
        say(f"Skipped {skipped}, as listed above.")
