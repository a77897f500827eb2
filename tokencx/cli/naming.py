"""`tokencx banks name` and `tokencx banks search`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tokencx.cli.banks import Model, owner_of
from tokencx.cli.precision import Precision
from tokencx.cli.terminal import Bank as BankName
from tokencx.cli.terminal import Device, Home, print_table, reporting, say
from tokencx_core.errors import InvalidOption

if TYPE_CHECKING:
    from collections.abc import Sequence

    from tokencx_bank_store import Bank
    from tokencx_core.catalog import ModelSpec
    from tokencx_core.settings import Settings
    from tokencx_core.tasks import Floats


def name(
    bank: Annotated[
        str | None,
        typer.Argument(help="Name the concepts of this bank.", show_default="the active one"),
    ] = None,
    model: Model = None,
    photos: Annotated[
        list[Path] | None,
        typer.Option(
            help="The bank was built from this folder. Name it if the bank keeps no pictures. "
            "The flag may be repeated."
        ),
    ] = None,
    words: Annotated[
        Path | None,
        typer.Option(
            help="Let SigLIP also choose from this text file, which has one word in each line. "
            "Later runs keep these words until you give another file."
        ),
    ] = None,
    again: Annotated[
        bool,
        typer.Option("--again", help="Embed the exemplars again, for example after `banks index`."),
    ] = False,
    sheets: Annotated[
        Path | None,
        typer.Option(
            help="Instead of running SigLIP, draw each concept's exemplars on sheets in this "
            "folder, with a table in which to name them."
        ),
    ] = None,
    table: Annotated[
        Path | None,
        typer.Option("--from", help="Read names from this table, and store them as your own."),
    ] = None,
    labelled_by: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL",
            help="This model filled in the table, so store its names as model-labelled "
            "suggestions.",
        ),
    ] = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Let the table replace your existing names.")
    ] = False,
    precision: Precision = None,
    device: Device = None,
    home: Home = None,
) -> None:
    """Name a bank's concepts: with SigLIP, or in a table from sheets of their exemplars."""
    from tokencx_core.settings import load_settings

    modes = {"--sheets": sheets, "--from": table, "--words": words, "--again": again}
    if (sheets or table) and len(given := [flag for flag in modes if modes[flag]]) > 1:
        raise InvalidOption(f"{' and '.join(given)} are separate steps; run one at a time.")
    if not table and (labelled_by is not None or overwrite):
        raise InvalidOption("--labelled-by and --overwrite describe a table; give it with --from.")
    settings = load_settings(precision=precision, device=device, home=home)
    spec, opened = _open(settings, model, bank)
    if table:
        result = _read_table(settings, spec, opened, table, labelled_by, overwrite)
    elif sheets:
        result = _draw(settings, spec, opened, photos or (), sheets)
    else:
        result = _suggest(settings, spec, opened, photos or (), words, again)
    typer.echo(f"{spec.name}/{opened.name}: {result}")


def search(
    text: Annotated[
        str, typer.Argument(help='Look for this name, or this English description: "a watermark".')
    ],
    model: Model = None,
    bank: BankName = None,
    limit: Annotated[int, typer.Option(min=1, help="List this many concepts.")] = 20,
    as_json: Annotated[bool, typer.Option("--json", help="Print the list as JSON.")] = False,
    device: Device = None,
    home: Home = None,
) -> None:
    """List the concepts, over all classes, whose names or exemplars fit a text."""
    from tokencx_bank_store.search import search_concepts
    from tokencx_core.settings import load_settings

    def embed(texts: "Sequence[str]") -> "Floats":
        from tokencx_worker.features.name.siglip import Siglip

        return Siglip(settings).texts(texts).numpy()

    settings = load_settings(device=device, home=home)
    found = search_concepts(settings.home, *_open(settings, model, bank), text, limit, embed)
    if found.note and not found.concepts:
        raise InvalidOption(f"No name holds {text[:80]!r}. {found.note}")
    if as_json:
        typer.echo(found.model_dump_json(indent=2))
        return
    print_table(
        ["FIT", "CLASS", "LABEL", "CONCEPT", "NAME", "SUGGESTED"],
        [
            [
                "-" if each.fit is None else f"{each.fit:.1f}",
                *(each.class_id, each.label, each.concept),
                *(each.name or "-", each.suggested_name or "-"),
            ]
            for each in found.concepts
        ],
    )
    say(
        found.note
        or "Matching names come first. FIT counts standard deviations above an average concept; "
        "under 3 it may well be chance."
    )


def _suggest(
    settings: "Settings",
    spec: "ModelSpec",
    bank: "Bank",
    photos: "Sequence[Path]",
    words: Path | None,
    again: bool,
) -> str:
    from tokencx_core.text import to_text
    from tokencx_worker.features.name.banks import name_bank
    from tokencx_worker.features.name.exemplar_views import photos_under

    lines = to_text(words.read_bytes(), words).splitlines() if words else None
    find = photos_under(settings, photos)
    with reporting() as on_progress:
        named = name_bank(
            settings, spec, bank, words=lines, find=find, again=again, on_progress=on_progress
        )
    if not named.suggested:
        say(
            "The built-in words describe everyday objects, and none fits these photos. Give your "
            "own with --words, or name the concepts from --sheets."
        )
    return (
        f"{named.suggested:,} of {named.concepts:,} concepts have a suggested name, which is "
        "model-labelled."
    )


def _draw(
    settings: "Settings", spec: "ModelSpec", bank: "Bank", photos: "Sequence[Path]", folder: Path
) -> str:
    from tokencx_bank_store.name_table import TABLE
    from tokencx_worker.features.name.exemplar_views import ExemplarViews, photos_under
    from tokencx_worker.features.name.sheets import draw_sheets

    find = photos_under(settings, photos)
    with reporting() as on_progress:
        count = draw_sheets(ExemplarViews(settings, spec, bank, find, on_progress), folder)
    return (
        f"{count:,} sheet{'s' * (count != 1)} in {folder}. Write what lies in each concept's rings "
        f"into {folder / TABLE}, and read that back with --from."
    )


def _read_table(
    settings: "Settings",
    spec: "ModelSpec",
    bank: "Bank",
    table: Path,
    labelled_by: str | None,
    overwrite: bool,
) -> str:
    from tokencx_bank_store.name_table import read_name_table, store_as_own, store_as_suggestions

    if labelled_by is not None and not labelled_by.strip():
        raise InvalidOption("--labelled-by is empty; name the model that filled in the table.")
    names = read_name_table(table, spec, bank)
    count = f"{sum(map(len, names.values())):,} of {bank.rank * len(bank.class_ids):,} concepts"
    if labelled_by:
        store_as_suggestions(settings.home, bank, names, labelled_by.strip())
        return f"{count} got a suggested name, which is model-labelled."
    store_as_own(settings.home, bank, names, overwrite=overwrite)
    return f"{count} got your name."


def _open(settings: "Settings", model: str | None, bank: str | None) -> tuple["ModelSpec", "Bank"]:
    from tokencx_bank_store import BankStore
    from tokencx_core.catalog import find_model

    store = BankStore(settings.home)
    if bank:
        spec = owner_of(bank, model, settings.home)
    else:
        spec = find_model(settings.home, model or store.preferred_models(settings)[0])
    return spec, store.open(spec, bank)
