"""`tokencx banks name` and `search`: the commands that look at concepts through SigLIP."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tokencx.cli.banks import Model, owner_of
from tokencx.cli.precision import Precision
from tokencx.cli.terminal import Bank as BankName
from tokencx.cli.terminal import Device, Home, print_table, reporting, say

if TYPE_CHECKING:
    from tokencx_bank_store import Bank
    from tokencx_core.catalog import ModelSpec
    from tokencx_core.settings import Settings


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
        typer.Option(help="Offer the words of this text file too, which has one in each line."),
    ] = None,
    again: Annotated[
        bool, typer.Option("--again", help="Look at the photos anew, as after `banks index`.")
    ] = False,
    precision: Precision = None,
    device: Device = None,
    home: Home = None,
) -> None:
    """Suggest a name for each concept, where SigLIP is sure enough. Your own names stay."""
    from tokencx_core.settings import load_settings
    from tokencx_core.text import to_text
    from tokencx_worker.features.name.banks import name_bank, photos_under

    settings = load_settings(precision=precision, device=device, home=home)
    spec, opened = _open(settings, model, bank)
    lines = to_text(words.read_bytes(), words).splitlines() if words else []
    find = photos_under(settings, photos or ())
    with reporting() as on_progress:
        named = name_bank(
            settings, spec, opened, words=lines, find=find, again=again, on_progress=on_progress
        )
    typer.echo(
        f"{spec.name}/{opened.name}: {named.suggested:,} of {named.concepts:,} concepts have a "
        "suggested name, which is model-labelled."
    )


def search(
    text: Annotated[str, typer.Argument(help='Look for this, in English: "a watermark".')],
    model: Model = None,
    bank: BankName = None,
    limit: Annotated[int, typer.Option(min=1, help="List this many concepts.")] = 20,
    as_json: Annotated[bool, typer.Option("--json", help="Print the list as JSON.")] = False,
    device: Device = None,
    home: Home = None,
) -> None:
    """List the concepts, over all classes, that fit a text best."""
    from tokencx_bank_store import ConceptNames
    from tokencx_core.classes import EVERY_CLASS
    from tokencx_core.schemas.answer import Naming
    from tokencx_core.settings import load_settings
    from tokencx_worker.features.name.banks import search_bank

    settings = load_settings(device=device, home=home)
    spec, opened = _open(settings, model, bank)
    rows = []
    for match in search_bank(settings, opened, text, limit):
        called = ConceptNames(settings.home).with_suggestions(spec.name, opened, match.class_id)
        label = (EVERY_CLASS if opened.for_all else spec.classes[match.class_id]).label
        rows.append({"label": label} | vars(match) | called.get(match.concept, Naming())._asdict())
    if as_json:
        found = {"model": spec.name, "bank": opened.name, "concepts": rows}
        typer.echo(json.dumps(found, indent=2))
        return
    print_table(
        ["FIT", "CLASS", "LABEL", "CONCEPT", "NAME", "SUGGESTED"],
        [
            [f"{row['fit']:.1f}"]
            + [row[key] for key in ("class_id", "label", "concept")]
            + [row[key] or "-" for key in ("name", "suggested_name")]
            for row in rows
        ],
    )
    say("FIT counts standard deviations above a usual concept; under 3 it may well be chance.")


def _open(settings: "Settings", model: str | None, bank: str | None) -> tuple["ModelSpec", "Bank"]:
    from tokencx_bank_store import BankStore
    from tokencx_core.catalog import find_model

    store = BankStore(settings.home)
    if bank:
        spec = owner_of(bank, model, settings.home)
    else:
        spec = find_model(settings.home, model or store.preferred_models(settings)[0])
    return spec, store.open(spec, bank)
