"""`tokencx label-studio`."""

from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from tokencx.cli.terminal import Bank, Home, Model, Regions, RegionsKind

if TYPE_CHECKING:
    from pathlib import Path

    from tokencx.client.labels import Vocabulary

app = typer.Typer(help="Set up a Label Studio project.", no_args_is_help=True)

# Okabe and Ito's colours, which stay apart with any colour vision; yellow is too pale for text.
_COLOURS = ("#E69F00", "#56B4E9", "#009E73", "#0072B2", "#D55E00", "#CC79A7")


class Tool(StrEnum):
    mask = "mask"
    polygon = "polygon"
    box = "box"
    point = "point"
    ellipse = "ellipse"
    bitmask = "bitmask"


@app.command()
def config(
    classes: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[CLASS]...",
            help="Offer these classes, named by index, synset or label. Name none with a bank for "
            "all photos.",
        ),
    ] = None,
    shape: Annotated[
        list[Tool] | None,
        typer.Option(help="Offer this drawing tool. You may repeat it.", show_default="mask"),
    ] = None,
    regions: Regions = RegionsKind.object,
    model: Model = None,
    bank: Bank = None,
    concepts: Annotated[
        list[str] | None,
        typer.Option(help="Add a label for this saved concept. You may repeat it."),
    ] = None,
    url: Annotated[
        str | None, typer.Option(help="Take the classes and concepts from this server.")
    ] = None,
    home: Home = None,
) -> None:
    """Print a labeling config for these classes."""
    from contextlib import ExitStack
    from xml.etree import ElementTree
    from xml.etree.ElementTree import Element, SubElement

    from tokencx.client import Client
    from tokencx.client.labels import concept_labels, vocabulary_on_server
    from tokencx_core.errors import InvalidOption
    from tokencx_core.exports.label_studio import CHOICES, IMAGE, TAGS
    from tokencx_core.regions import class_label
    from tokencx_core.schemas.options import ModelOptions

    saved = ModelOptions.parse({"concepts": concepts}).concepts
    with ExitStack() as stack:
        if url:
            known = vocabulary_on_server(stack.enter_context(Client(url)), model, bank)
        else:
            known = _vocabulary_here(home, model, bank)
        chosen = known.choose(classes or [])
        if not (chosen or saved):
            raise InvalidOption("Name the classes to label, or a saved concept with --concepts.")
        labels = names = [] if known.is_for_all else [class_label(c, known.classes) for c in chosen]
        if regions is RegionsKind.concepts or known.is_for_all:
            labels = [*concept_labels(chosen, known.concepts_of, known.classes).values()]
        labels = labels + known.saved(saved)

    view = Element("View")
    options = {"model": model, "bank": bank, "concepts": ",".join(saved)}
    pinned = {f"tokencx_{name}": value for name, value in options.items() if value}
    SubElement(view, "Image", {"name": IMAGE, "value": f"${IMAGE}", "zoom": "true", **pinned})
    tools = dict.fromkeys(shape or [Tool.mask])
    for tool in tools:
        if len(tools) > 1:  # their rows of labels look alike
            SubElement(view, "Header", value=TAGS[tool])
        control = SubElement(view, f"{TAGS[tool]}Labels", name=tool.value, toName=IMAGE)
        for index, label in enumerate(dict.fromkeys(labels)):
            SubElement(control, "Label", value=label, background=_COLOURS[index % len(_COLOURS)])
    if names and known.activation != "regression":
        choices = SubElement(view, "Choices", name=CHOICES, toName=IMAGE, showInline="true")
        if known.multi_label:
            choices.set("choice", "multiple")
        for name in names:
            SubElement(choices, "Choice", value=name)
    ElementTree.indent(view)
    print(ElementTree.tostring(view, "us-ascii").decode())


def _vocabulary_here(home: "Path | None", model: str | None, name: str | None) -> "Vocabulary":
    from contextlib import suppress

    from tokencx.client.labels import Vocabulary
    from tokencx_bank_store import BankStore, ConceptNames
    from tokencx_bank_store.saved import SavedConcepts
    from tokencx_core.catalog import find_model
    from tokencx_core.errors import UnknownBank
    from tokencx_core.settings import load_settings

    settings = load_settings(home=home, models=model)
    store, saved = BankStore(settings.home), SavedConcepts(settings.home)
    models = store.preferred_models(settings)
    owners = (each for each in models if name and store.has(each, name))
    spec = find_model(settings.home, next(owners, models[0]))
    is_for_all = False
    with suppress(UnknownBank):  # the labels of objects need no bank
        is_for_all = store.open(spec, name).for_all

    def concepts_of(class_id: int) -> dict[int, str | None]:
        bank = store.open(spec, name)
        names = ConceptNames(settings.home).of(spec.name, bank, class_id)
        return {k: names.get(k) for k in range(bank.rank) if class_id in bank.class_ids}

    return Vocabulary(
        spec.classes,
        is_for_all,
        concepts_of,
        lambda: [each.name for each in saved.of(spec.name)],
        spec.activation,
        spec.multi_label,
    )
