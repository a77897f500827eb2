"""`tokencx banks build` and `index`: the commands that run a model over a folder."""

from pathlib import Path
from typing import Annotated

import typer

from tokencx.cli.banks import coverage
from tokencx.cli.precision import Precision
from tokencx.cli.terminal import Bank, Device, Home, reporting, say
from tokencx_core.recipes import BankKind, Objective, RecipeName, Scope

_ENOUGH_FOR_PLACE = 50

PlaceScope = Annotated[
    Scope | None,
    typer.Option(
        help="PLACE finds concepts for each class, or one set for all photos.",
        show_default="classes where a folder names one",
    ),
]


def build(
    context: typer.Context,
    folder: Annotated[
        list[Path],
        typer.Argument(
            help="Learn from these photos, in class folders or with a table of labels. PLACE needs "
            "no labels. Several folders or tables make one data set."
        ),
    ],
    model: Annotated[str, typer.Option(help="Build the bank for this model.")],
    name: Annotated[str, typer.Option(help="Give the new bank this name.")],
    kind: Annotated[
        BankKind,
        typer.Option(
            help="A token_cx bank explains classes. A place bank needs no label and no head."
        ),
    ] = "token_cx",
    rank: Annotated[
        int | None,
        typer.Option(
            help="Find this many concepts for each class, up to 128.",
            show_default="4; PLACE: 25, or up to 100 for all",
        ),
    ] = None,
    per_class: Annotated[
        int | None,
        typer.Option(
            "--per-class",
            "--photos",
            help="Take at most this many photos from a class.",
            show_default="100, or 200 for all",
        ),
    ] = None,
    recipe: Annotated[
        RecipeName | None,
        typer.Option(
            help="This recipe turns Token-CX's evidence into concepts.", show_default="smooth_parts"
        ),
    ] = None,
    borrow: Annotated[
        bool | None,
        typer.Option(
            help="A class of under 40 photos borrows from classes with like parts. Until the build "
            "ends, each of its photos takes about 0.3 MB of disk.",
            show_default="with the default recipe",
        ),
    ] = None,
    objective: Annotated[
        Objective | None,
        typer.Option(
            help="PLACE minimises this loss, of which kl needs a head.", show_default="gram"
        ),
    ] = None,
    scope: PlaceScope = None,
    group: Annotated[
        int | None,
        typer.Option(
            help="PLACE averages squares of this many patches a side for its fit, from 1 to 8.",
            show_default="2",
        ),
    ] = None,
    importance: Annotated[
        int | None,
        typer.Option(
            help="PLACE measures each concept's importance on this many photos, if the model has a "
            "head. With 0 it skips that, and is faster.",
            show_default="8",
        ),
    ] = None,
    seed: Annotated[
        int, typer.Option(help="This seed chooses the photos and starts the factorisation.")
    ] = 0,
    activate: Annotated[
        bool, typer.Option("--activate", help="Make the new bank the active one.")
    ] = False,
    suggest_names: Annotated[
        bool,
        typer.Option(
            "--suggest-names", help="Then suggest names for its concepts, as `banks name` does."
        ),
    ] = False,
    crops: Annotated[bool, typer.Option(help="Keep pictures of the exemplars.")] = True,
    precision: Precision = None,
    device: Device = None,
    home: Home = None,
) -> None:
    """Build a bank from photos. Run it again to resume after an interruption."""
    from tokencx_core.schemas.build import BuildOptions
    from tokencx_core.settings import load_settings
    from tokencx_worker.features.build.build import BuildPlan, build_bank

    settings = load_settings(precision=precision, device=device, home=home)
    options = {option: context.params[option] for option in BuildOptions.model_fields}
    plan = BuildPlan(folder, model, name, crops=crops, **options)
    with reporting() as on_progress:
        bank = build_bank(settings, plan, on_progress)
    typer.echo(f"Built {name} for {model}: {coverage(bank)} at rank {bank.rank}.")
    if kind == "place":
        fewest = min(bank.diagnostics(class_id)["photos"] for class_id in bank.class_ids)
        if fewest < _ENOUGH_FOR_PLACE:
            say(f"Only {fewest} photos went into a basis; PLACE wants {_ENOUGH_FOR_PLACE} or more.")
    if not activate:
        say(f"To use it: tokencx banks activate {name} --model {model}")


def index(
    folder: Annotated[
        list[Path], typer.Argument(help="Search these photos, with or without labels.")
    ],
    model: Annotated[str, typer.Option(help="This model's bank gets the exemplars.")],
    bank: Bank = None,
    predict: Annotated[
        bool,
        typer.Option("--predict", help="Ignore the labels, and use each photo's predicted class."),
    ] = False,
    device: Device = None,
    home: Home = None,
) -> None:
    """Find each concept's best patches in your own photos, and keep their crops."""
    from tokencx_core.settings import load_settings
    from tokencx_worker.features.build.index import index_folder

    settings = load_settings(device=device, home=home)
    with reporting() as on_progress:
        done = index_folder(settings, folder, model, bank, predict=predict, on_progress=on_progress)
    classes = f" Classes: {done.classes}." if done.classes else ""
    typer.echo(f"Indexed {model}/{done.bank}. Photos: {done.photos}.{classes}")
    if done.outside:
        say(f"Left out, because the bank lacks their class: {done.outside}.")
