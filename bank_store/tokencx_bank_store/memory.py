"""A bank that is kept in memory, for a model that has no home."""

import hashlib
import io
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from tokencx_bank_store.bank import Bank, refusing
from tokencx_bank_store.bases import encode_bases
from tokencx_bank_store.config import BankConfig, json_safe
from tokencx_bank_store.crops import Crops
from tokencx_bank_store.identity import check_fingerprint
from tokencx_bank_store.store import BankStore
from tokencx_bank_store.tables import Exemplar
from tokencx_core.catalog import ModelSpec
from tokencx_core.classes import EVERY_CLASS
from tokencx_core.tasks import Floats


class MemoryCrops(Crops):
    """The pictures of a bank's exemplars, with each class's ZIP file held as bytes."""

    def __init__(self) -> None:
        self.archives: dict[int, bytes] = {}

    def write_archive(self, class_id: int, data: bytes) -> None:
        self.archives[class_id] = data

    def _archive(self, class_id: int) -> io.BytesIO:
        if class_id not in self.archives:
            raise FileNotFoundError(class_id)
        return io.BytesIO(self.archives[class_id])


class MemoryBank:
    """It is filled like a `Draft`, with `add_class` and `finish`, and then read like a `Bank`.

    Its `sha256` is the one that it has once it is saved, so its concepts' names carry over.
    """

    def __init__(self, spec: ModelSpec, name: str, config: BankConfig) -> None:
        self.name, self.model, self.config, self._spec = name, spec.name, config, spec
        self.kind, self.rank, self.block = config.kind, config.rank, config.block
        self.recipe, self.fingerprint = config.recipe, config.fingerprint
        self.crops = MemoryCrops()
        self.done: set[int] = set()
        self._bases: dict[int, Floats] = {}
        self._exemplars: dict[int, list[Exemplar]] = {}
        self._diagnostics: dict[int, dict[str, Any]] = {}

    def add_class(
        self,
        class_id: int,
        basis: ArrayLike,
        exemplars: Sequence[Exemplar],
        diagnostics: Mapping[str, Any],
    ) -> None:
        """Add one class. For the shape of `basis`, see `BankConfig.basis_shape`."""
        self._bases[class_id] = np.array(basis, np.float32, order="C")
        self._exemplars[class_id] = sorted(exemplars, key=lambda each: (each.concept, each.rank))
        self._diagnostics[class_id] = json_safe(diagnostics)
        self.done.add(class_id)

    def finish(self, provenance: Mapping[str, Any] | None = None) -> Self:
        """Record how the bank was built, and return it."""
        self.config = self.config.with_provenance(provenance or {})
        return self

    @property
    def class_ids(self) -> tuple[int, ...]:
        return tuple(sorted(self._bases))

    @property
    def for_all(self) -> bool:
        return EVERY_CLASS.class_id in self._bases

    @cached_property
    def sha256(self) -> str:
        digest, ids = hashlib.sha256(), self.class_ids
        for part in encode_bases(ids, self._bases[ids[0]].shape, map(self._bases.__getitem__, ids)):
            digest.update(part)
        return digest.hexdigest()

    def basis(self, class_id: int) -> Floats | None:
        return self._bases.get(class_id)

    def exemplars(
        self, class_id: int, concept: int | None = None, limit: int | None = None
    ) -> list[Exemplar]:
        return [
            exemplar
            for exemplar in self._exemplars.get(class_id, ())
            if concept in (None, exemplar.concept) and (limit is None or exemplar.rank <= limit)
        ]

    def diagnostics(self, class_id: int) -> dict[str, Any]:
        return self._diagnostics.get(class_id, {})

    def importance(self, class_id: int) -> list[float] | None:
        return self.diagnostics(class_id).get("importance")

    def check_weights(self, fingerprint: str) -> None:
        with refusing(self.name, self.model):
            check_fingerprint(self._spec, self.fingerprint, fingerprint)

    def save(self, store: BankStore, spec: ModelSpec, name: str | None = None) -> Bank:
        """Store the bank and its pictures as a bank of `spec`, which has the same weights."""
        config = self.config.model_copy(update={"model": spec.name})
        with store.draft(spec, name or self.name, config) as draft:
            for class_id, basis in self._bases.items():
                if class_id in self.crops.archives:
                    draft.crops.write_archive(class_id, self.crops.archives[class_id])
                draft.add_class(
                    class_id, basis, self.exemplars(class_id), self.diagnostics(class_id)
                )
            return draft.finish()


ConceptBank = Bank | MemoryBank
