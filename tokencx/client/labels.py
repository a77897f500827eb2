"""The labels that a tool must know before it can take tokencx's regions."""

from collections.abc import Callable, Iterable, Mapping

from tokencx.client.clients import Client
from tokencx_core.classes import ClassInfo
from tokencx_core.errors import InvalidOption, NotReady
from tokencx_core.regions import class_label, concept_label

ConceptsOf = Callable[[int], Mapping[int, str | None]]  # a class -> each concept's name


def concept_labels(
    classes: Iterable[ClassInfo], concepts_of: ConceptsOf
) -> dict[tuple[int, int], str]:
    """By class and concept."""
    labels = {}
    for info in classes:
        if not (concepts := concepts_of(info.class_id)):
            raise InvalidOption(
                f"The bank has no concepts for {info.label!r}, and a photo's own concepts do not "
                "compare across photos; label the object, or build a bank with that class."
            )
        for k, name in concepts.items():
            labels[info.class_id, k] = name or concept_label(class_label(info), k)
    return labels


def concepts_on_server(client: Client, model: str | None, bank: str | None) -> ConceptsOf:
    name = model or default_model(client)
    return lambda class_id: {
        concept.id: concept.name for concept in client.class_detail(name, class_id, bank).concepts
    }


def default_model(client: Client) -> str:
    """The server's preferred model, so that one model answers a whole run."""
    models = client.models()
    for model in models:
        if model.state != "failed":
            return model.name
    raise NotReady(" ".join(model.reason or "" for model in models) or "No worker is running.")
