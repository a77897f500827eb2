"""What an `Explainer` knows of concepts: its bank, their names, and the concepts it has tested."""

import copy
import warnings
from contextlib import suppress
from dataclasses import dataclass, field

from tokencx_bank_store import Bank, BankStore, ConceptNames
from tokencx_bank_store.crops import Crops
from tokencx_bank_store.importing import copy_with_companions
from tokencx_bank_store.memory import ConceptBank, MemoryBank
from tokencx_bank_store.saved import SavedConcept, SavedConcepts
from tokencx_bank_store.suggestions import MemorySuggestions, Suggestions
from tokencx_core.catalog import ModelSpec
from tokencx_core.classes import EVERY_CLASS
from tokencx_core.errors import InvalidBank, InvalidOption, option
from tokencx_core.schemas.answer import Naming
from tokencx_core.tasks import BankRef
from tokencx_worker.engine.tuned.checked import seeded_pixels
from tokencx_worker.explainer.layers import Layers
from tokencx_worker.models.in_memory.saving import is_close
from tokencx_worker.models.loaded import LoadedModel


@dataclass
class NamedBank:
    """A bank, and the names that it was given from Python. They stay in memory until `save`.

    Attributes:
        store: Holds the bank and its earlier names, unless it is a `MemoryBank`.
        names: By class and concept. None takes a stored name away.
    """

    bank: ConceptBank
    store: BankStore | None = None
    names: dict[tuple[int, int], str | None] = field(default_factory=dict)
    suggestions: MemorySuggestions | None = None

    @property
    def crops(self) -> Crops:
        if isinstance(self.bank, MemoryBank):
            return self.bank.crops
        assert self.store
        return self.store.crops(self.bank, "bank")

    def naming(self, model: str, bank: BankRef, class_id: int) -> dict[int, Naming]:
        """Return what each concept of a class is called. This is a `NamesOf`."""
        found: dict[int, Naming] = {}
        if self.store:
            found = ConceptNames(self.store.home).with_suggestions(self.bank.model, bank, class_id)
        guesses = self.suggestions.names().get(class_id, {}) if self.suggestions else {}
        for concept, guess in guesses.items():
            found[concept] = Naming(found.get(concept, Naming()).name, guess.name, guess.confidence)
        for (own_class, concept), name in self.names.items():
            if own_class == class_id:
                found[concept] = found.get(concept, Naming())._replace(name=name)
        return found

    def names_of(self, class_id: int) -> dict[int, str]:
        """Return the names that the user has given to a class's concepts."""
        bank, own = self.bank, EVERY_CLASS.class_id if self.bank.for_all else class_id
        found = self.naming(bank.model, BankRef(bank.name, bank.sha256, bank.rank, bank.block), own)
        return {concept: naming.name for concept, naming in found.items() if naming.name}

    def save(self, store: BankStore, spec: ModelSpec, fingerprint: str, block: int) -> Bank:
        """Store the bank as the active one of a model that has the same activations at `block`."""
        bank, is_there = self.bank, self.store and self.store.home == store.home
        if isinstance(bank, MemoryBank):
            moved = copy.copy(bank)
            moved.config = bank.config.model_copy(
                update={"fingerprint": fingerprint, "block": block}
            )
            stored = _same_bank(store, spec, bank) or moved.save(
                store, spec, _unused(store, spec, bank.name)
            )
        elif is_there and bank.model == spec.name:
            stored = bank
        else:
            assert self.store
            stored = copy_with_companions(store, spec, bank, self.store)
        for (class_id, concept), name in self.names.items():
            ConceptNames(store.home).give(spec.name, stored, class_id, concept, name)
        if self.suggestions:
            self.suggestions.copy_to(Suggestions(store.home, spec.name, stored))
        store.activate(spec, stored.name)
        return stored


def _same_bank(store: BankStore, spec: ModelSpec, bank: MemoryBank) -> Bank | None:
    """Return what an earlier `save` of this bank stored."""
    own = (store.open(spec, n) for n in store.names(spec.name) if n.startswith(bank.name))
    with suppress(InvalidBank):
        return next((each for each in own if each.sha256 == bank.sha256), None)
    return None


def _unused(store: BankStore, spec: ModelSpec, name: str) -> str:
    taken = store.names(spec.name)
    return next(
        n for n in (name, *(f"{name}-{at + 2}" for at in range(len(taken)))) if n not in taken
    )


@dataclass
class TestedConcepts:
    """The concepts that tests kept, in memory and then in the home. A `SavedConceptSource`."""

    stored: SavedConcepts | None = None
    kept: dict[str, SavedConcept] = field(default_factory=dict)

    def get(self, model: str, name: str) -> SavedConcept:
        if found := self.kept.get(name.casefold()):
            return found
        if self.stored:
            return self.stored.get(model, name)
        raise InvalidOption(
            f"There is no concept {name[:80]!r}; keep one with `test_concept` and "
            f"{option('save', True)}."
        )

    def keep(self, concept: SavedConcept) -> None:
        self.kept[concept.info.name.casefold()] = concept

    def save(self, model: LoadedModel, stored: LoadedModel, concepts: SavedConcepts) -> None:
        """Store the kept concepts for the stored form of `model`, whose layers have other names."""
        for concept in self.kept.values():
            info = concept.info
            layers = (
                _same_layers(model, stored, info.layers)
                if info.fingerprint == model.fingerprint
                else None
            )
            if layers is None:
                warnings.warn(
                    f"The concept {info.name!r} was tested on other weights or layers than the "
                    f"stored model has; test it again on tokencx.Explainer({stored.spec.name!r}).",
                    stacklevel=2,
                )
                continue
            moved = info.model_copy(update={"layers": layers, "fingerprint": stored.fingerprint})
            weights = dict(zip(layers, map(concept.weights.__getitem__, info.layers), strict=True))
            concepts.save(stored.spec.name, SavedConcept(moved, weights))


def _same_layers(model: LoadedModel, stored: LoadedModel, names: list[str]) -> list[str] | None:
    """Return the layers of `stored` that give the same maps as these layers of `model`."""
    pixels, theirs = seeded_pixels(1, model.spec.size), Layers(stored.backbone, stored.spec)
    cuts = stored.backbone.stages.anatomy.cuts if stored.backbone.stages else ()
    offered = theirs.maps(pixels, [*theirs.choose(), *(cut.layer for cut in cuts)])
    own = Layers(model.backbone, model.spec).maps(pixels, names)
    found = [
        next((name for name, maps in offered.items() if is_close(maps, own[each], 1e-2)), "")
        for each in names
    ]
    return found if all(found) else None
