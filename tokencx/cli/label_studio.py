"""`tokencx label-studio`."""

from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from tokencx.cli.terminal import Bank, Home, Model, Regions, RegionsKind

if TYPE_CHECKING:
    from pathlib import Path

    from tokencx.client.labels import ConceptsOf

app = typer.Typer(help="Set up a Label Studio project.", no_args_is_help=True)

# Okabe and Ito's colours, which stay apart with any colour vision; yellow is too pale for text.
_COLOURS = ("#E69F00", "#56B4E9", "#009E73", "#0072B2", "#D55E00", "#CC79A7")


class Tool(StrEnum):
    mask = "mask"
    polygon = "polygon"
    box = "box"
    point = "point"


@app.command()
def config(
    classes: Annotated[
        list[str], typer.Argument(metavar="CLASS...", help="Indices, synsets or labels.")
    ],
    shape: Annotated[
        list[Tool] | None, typer.Option(help="A drawing tool; may repeat.", show_default="mask")
    ] = None,
    regions: Regions = RegionsKind.object,
    model: Model = None,
    bank: Bank = None,
    url: Annotated[str | None, typer.Option(help="Take the concepts from this server.")] = None,
    home: Home = None,
) -> None:
    """Print a labeling config for these classes."""
    from xml.etree import ElementTree
    from xml.etree.ElementTree import Element, SubElement

    from tokencx.client import Client
    from tokencx.client.labels import concept_labels, concepts_on_server
    from tokencx_api.formats.label_studio import CHOICES, IMAGE, TAGS
    from tokencx_core.classes import imagenet_classes
    from tokencx_core.regions import class_label

    chosen = list(dict.fromkeys(imagenet_classes().resolve(name) for name in classes))
    labels = names = [class_label(info) for info in chosen]
    if regions is RegionsKind.concepts and url:
        with Client(url) as client:
            labels = [*concept_labels(chosen, concepts_on_server(client, model, bank)).values()]
    elif regions is RegionsKind.concepts:
        labels = [*concept_labels(chosen, _concepts_here(home, model, bank)).values()]

    view = Element("View")
    pinned = {f"tokencx_{k}": v for k, v in {"model": model, "bank": bank}.items() if v}
    SubElement(view, "Image", {"name": IMAGE, "value": f"${IMAGE}", "zoom": "true", **pinned})
    tools = dict.fromkeys(shape or [Tool.mask])
    for tool in tools:
        if len(tools) > 1:  # their rows of labels look alike
            SubElement(view, "Header", value=TAGS[tool])
        control = SubElement(view, f"{TAGS[tool]}Labels", name=tool.value, toName=IMAGE)
        for index, label in enumerate(dict.fromkeys(labels)):
            SubElement(control, "Label", value=label, background=_COLOURS[index % len(_COLOURS)])
    choices = SubElement(view, "Choices", name=CHOICES, toName=IMAGE, showInline="true")
    for name in names:
        SubElement(choices, "Choice", value=name)
    ElementTree.indent(view)
    print(ElementTree.tostring(view, "us-ascii").decode())


def _concepts_here(home: "Path | None", model: str | None, name: str | None) -> "ConceptsOf":
    from tokencx_bank_store import BankStore, ConceptNames
    from tokencx_core.catalog import find_model
    from tokencx_core.settings import FALLBACK_MODEL, load_settings

    settings = load_settings(home=home)
    store = BankStore(settings.home)
    spec = find_model(
        settings.home, model or next(filter(store.active, settings.models), FALLBACK_MODEL)
    )
    bank = store.open(spec, name)

    def concepts_of(class_id: int) -> dict[int, str | None]:
        names = ConceptNames(settings.home).of(spec.name, bank, class_id)
        return {k: names.get(k) for k in range(bank.rank) if class_id in bank.class_ids}

    return concepts_of
