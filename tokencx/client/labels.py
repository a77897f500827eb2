"""The labels that a tool must know before it can take tokencx's regions."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from tokencx.client.clients import Client
from tokencx_core.catalog import Activation
from tokencx_core.classes import EVERY_CLASS, ClassInfo, ClassList, imagenet_classes, named_classes
from tokencx_core.errors import InvalidOption
from tokencx_core.regions import numbered_label
from tokencx_core.schemas.options import ModelOptions
from tokencx_core.selection import has_bank, model_for_run
from tokencx_core.tasks import ModelStatus

ConceptsOf = Callable[[int], Mapping[int, str | None]]  # a class -> each concept's name


@dataclass(frozen=True)
class Vocabulary:
    """What a model and its bank can speak of."""

    classes: ClassList
    is_for_all: bool  # the bank serves all photos alike
    concepts_of: ConceptsOf
    saved_names: Callable[[], list[str]]
    activation: Activation | None = None
    multi_label: bool = False

    def choose(self, names: Sequence[str]) -> list[ClassInfo]:
        """The named classes, or the one entry of a bank for all photos."""
        if self.is_for_all and names:
            raise InvalidOption(
                "The bank is for all photos, and explains no class; name no classes, or choose "
                "another bank."
            )
        if self.is_for_all:
            return [EVERY_CLASS]
        return list(dict.fromkeys(map(self.classes.resolve, names)))

    def saved(self, names: Sequence[str]) -> list[str]:
        """The names in the option `concepts`, as answers spell them."""
        known = {name.casefold(): name for name in self.saved_names()} if names else {}
        for name in names:
            if name.casefold() not in known:
                there = ", ".join(map(repr, known.values())) or "none"
                raise InvalidOption(f"The model has no saved concept {name!r}; it has {there}.")
        return [known[name.casefold()] for name in names]


def vocabulary_on_server(client: Client, model: str | None, bank: str | None) -> Vocabulary:
    served = client.model(model or default_model(client, bank))
    used = served.name, bank or served.active_bank
    return Vocabulary(
        imagenet_classes() if served.labels is None else named_classes(tuple(served.labels)),
        any(info.for_all for info in client.banks() if (info.model, info.name) == used),
        concepts_on_server(client, served.name, bank),
        lambda: [info.name for info in client.saved_concepts(served.name)],
        served.activation,
        bool(served.multi_label),
    )


def concept_labels(
    classes: Iterable[ClassInfo], concepts_of: ConceptsOf, among: ClassList | None = None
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
            labels[info.class_id, k] = name or numbered_label(info, k, among)
    return labels


def concepts_on_server(client: Client, model: str | None, bank: str | None) -> ConceptsOf:
    name = model or default_model(client, bank)
    return lambda class_id: {
        concept.id: concept.name for concept in client.class_detail(name, class_id, bank).concepts
    }


def default_model(client: Client, bank: str | None = None) -> str:
    """The server's preferred model, or the first with this bank, so that one answers a run."""
    statuses = [ModelStatus(m.name, m.state, m.device, m.reason) for m in client.models()]
    banks = client.banks() if bank else []
    return model_for_run(statuses, ModelOptions(bank=bank), has_bank(banks))
