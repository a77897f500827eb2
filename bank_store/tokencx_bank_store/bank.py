"""A finished bank: validated when it is opened, and never changed."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from tokencx_bank_store.bases import BASES, check_basis, map_bases
from tokencx_bank_store.checksums import CHECKSUMS, read_checksums, sha256_of
from tokencx_bank_store.config import CONFIG, BankConfig, is_native, json_safe, read_config
from tokencx_bank_store.identity import check_fingerprint, check_model
from tokencx_bank_store.tables import DIAGNOSTICS, EXEMPLARS, ClassTable, Exemplar, exemplar_from
from tokencx_core.catalog import ModelSpec
from tokencx_core.classes import EVERY_CLASS
from tokencx_core.errors import InvalidBank
from tokencx_core.tasks import Floats

FILES = (BASES, EXEMPLARS, DIAGNOSTICS, CONFIG)


def bank_parts(folder: Path) -> list[Path]:
    """The folders that hold bases: the bank's own, or one for each class."""
    if (folder / BASES).exists():
        return [folder]
    return sorted(path.parent for path in folder.glob(f"class_*/{BASES}"))


@contextmanager
def refusing(name: str, model: str) -> Iterator[None]:
    """Turn the reason that a check raises as `ValueError` into `InvalidBank`."""
    try:
        yield
    except (ValueError, TypeError, OSError) as error:
        reason = " ".join(str(error).split())[:300]
        if isinstance(error, ValidationError):
            first = error.errors()[0]
            field = next(iter(first["loc"]), "a field")
            reason = f"{field} in {CONFIG} is not valid ({first['msg']})"
        elif isinstance(error, OSError) and error.filename:
            reason = f"{Path(error.filename).name} cannot be read ({error.strerror})"
        raise InvalidBank(f"The bank {name!r} cannot be used with {model}: {reason}.") from error


def check_class(spec: ModelSpec, config: BankConfig, class_id: int) -> None:
    is_for_all = config.kind == "place" and class_id == EVERY_CLASS.class_id
    if not (is_for_all or 0 <= class_id < len(spec.classes)):
        raise ValueError(f"class {class_id} is not one of the model's")


class Bank:
    """One basis for each class, or one for all photos, with the photos that define its concepts."""

    def __init__(
        self,
        spec: ModelSpec,
        name: str,
        folder: Path,
        *,
        known_config: dict[str, Any] | None = None,
    ) -> None:
        """With `known_config`, the caller vouches that the folder holds this model's bank."""
        self._known_config = known_config
        self.name = name
        self.model = spec.name
        self.folder = folder
        self._spec = spec
        self._bases: dict[int, Floats] = {}
        self._part_of: dict[int, Path] = {}
        self._tables: dict[str, tuple[Path, ClassTable]] = {}
        with refusing(name, spec.name):
            parts = bank_parts(folder)
            if not parts:
                raise ValueError(f"it has no {BASES}")
            digests = [sha256_of(part / BASES) for part in parts]
            configs = [
                self._read_part(part, digest) for part, digest in zip(parts, digests, strict=True)
            ]
            if len({(config.kind, config.rank, config.block) for config in configs}) > 1:
                raise ValueError("its class folders differ in rank or block, or in kind")
            self.for_all = EVERY_CLASS.class_id in self._bases
            if self.for_all and len(self._bases) > 1:
                raise ValueError("it has bases for single classes beside the one for all photos")
        joined = hashlib.sha256("".join(digests).encode()).hexdigest()
        self.sha256 = digests[0] if len(parts) == 1 else joined
        self.config = configs[0]
        self.kind = self.config.kind
        self.rank = self.config.rank
        self.block = self.config.block
        self.recipe = self.config.recipe
        self.fingerprint = self.config.fingerprint
        self.class_ids = tuple(sorted(self._bases))

    def basis(self, class_id: int) -> Floats | None:
        """Read-only and as stored: see `BankConfig.basis_shape`. None for a class that it lacks."""
        return self._bases.get(class_id)

    def exemplars(
        self, class_id: int, concept: int | None = None, limit: int | None = None
    ) -> list[Exemplar]:
        """Ordered by concept, then strongest first. `limit` counts for each concept."""
        with refusing(self.name, self.model):
            found = [exemplar_from(row) for row in self._rows(EXEMPLARS, class_id)]
            rows, columns = self._spec.grid
            if not all(
                0 <= e.concept < self.rank and 0 <= e.patch_id < rows * columns for e in found
            ):
                raise ValueError(f"{EXEMPLARS} names a concept or a patch that does not exist")
        by_concept: dict[int, list[Exemplar]] = {}
        for exemplar in sorted(found, key=lambda e: (e.concept, e.rank)):
            if concept in (None, exemplar.concept):
                by_concept.setdefault(exemplar.concept, []).append(exemplar)
        return [exemplar for group in by_concept.values() for exemplar in group[:limit]]

    def diagnostics(self, class_id: int) -> dict[str, Any]:
        """How well the basis fitted its training photos; empty where the bank does not say."""
        with refusing(self.name, self.model):
            row = next(iter(self._rows(DIAGNOSTICS, class_id)), {})
        return {key: json_safe(row[key]) for key in row if key not in ("model_id", "class_idx")}

    def importance(self, class_id: int) -> list[float] | None:
        """Each concept's total Sobol index, which a PLACE bank has if its model had a head."""
        values = self.diagnostics(class_id).get("importance") if self.kind == "place" else None
        if values is None:
            return None
        with refusing(self.name, self.model):
            if len(values) != self.rank or min(values) < 0:
                raise ValueError(f"{DIAGNOSTICS} has no valid importance for each concept")
            return [float(value) for value in values]

    def check_weights(self, fingerprint: str) -> None:
        with refusing(self.name, self.model):
            check_fingerprint(self._spec, self.fingerprint, fingerprint)

    def verify(self) -> None:
        """Check what opening leaves out: the tables' checksums, and every row of them."""
        with refusing(self.name, self.model):
            for part in set(self._part_of.values()):
                for file, digest in _checksums(part).items():
                    if file in FILES:
                        _check_digest(file, sha256_of(part / file), digest)
        for class_id in self.class_ids:
            self.exemplars(class_id)
            self.diagnostics(class_id)
            self.importance(class_id)
        self._tables.clear()

    def _read_part(self, part: Path, digest: str) -> BankConfig:
        spec = self._spec
        # First, since a newer format may differ in everything else.
        fields = read_config(part) if self._known_config is None else self._known_config
        listed = _checksums(part)
        if is_native(fields) and not set(FILES) <= set(listed):
            raise ValueError(f"{CHECKSUMS} is missing or incomplete")
        _check_digest(BASES, digest, listed.get(BASES))
        if CONFIG in listed:
            _check_digest(CONFIG, sha256_of(part / CONFIG), listed[CONFIG])
        if not (part / EXEMPLARS).is_file():
            raise ValueError(f"it has no {EXEMPLARS}")
        if self._known_config is None:
            check_model(spec, part, fields)

        class_ids, bases = map_bases(part / BASES)
        _, channels, rank = bases.shape
        config = _config_from(fields, spec, rank)
        check_fingerprint(spec, config.fingerprint, spec.fingerprint)
        if channels != (wanted := config.basis_shape(spec.channels)[0]):
            raise ValueError(f"its bases have {channels} channels, the model {wanted}")
        if config.rank != rank:
            raise ValueError(f"{CONFIG} states rank {config.rank}, but the bases have rank {rank}")
        if part != self.folder:  # a map for each class would use up the process's open files
            bases = bases.copy()
            bases.flags.writeable = False
        for class_id, basis in zip(class_ids, bases, strict=True):
            if class_id in self._bases:
                raise ValueError(f"class {class_id} is listed twice")
            check_class(spec, config, class_id)
            check_basis(class_id, basis)
            self._bases[class_id], self._part_of[class_id] = basis, part
        return config

    def _rows(self, file: str, class_id: int) -> list[dict[str, Any]]:
        part = self._part_of.get(class_id)
        if part is None:
            return []
        loaded = self._tables.get(file)
        if loaded is None or loaded[0] != part:
            digest = _checksums(part).get(file)
            if file == DIAGNOSTICS and not digest and not (part / file).exists():
                return []
            _check_digest(file, sha256_of(part / file), digest)
            is_alone = part != self.folder or len(self._bases) == 1
            loaded = part, ClassTable(part / file, class_id if is_alone else None)
            self._tables[file] = loaded
        return loaded[1].rows(class_id)


def _checksums(part: Path) -> dict[str, str]:
    return read_checksums(part / CHECKSUMS) if (part / CHECKSUMS).exists() else {}


def _check_digest(file: str, actual: str, listed: str | None) -> None:
    if listed and actual != listed:
        raise ValueError(f"{file} does not match its checksum; delete the bank and get it again")


def _config_from(fields: dict[str, Any], spec: ModelSpec, rank: int) -> BankConfig:
    if is_native(fields):
        return BankConfig.model_validate(fields)
    return BankConfig(
        model=spec.name,
        rank=rank,  # the published descriptions disagree about it; the tensor cannot
        block=fields.get("block_number", spec.block),
        provenance={"published_config": fields} if fields else {},
    )
