"""A bank under construction: one file for each finished class, so that a build can resume."""

import json
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import numpy as np
from filelock import FileLock, Timeout
from numpy.typing import ArrayLike
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file, save

from tokencx_bank_store.bank import Bank, check_class, refusing
from tokencx_bank_store.bases import BASES, check_basis, write_bases
from tokencx_bank_store.checksums import write_checksums
from tokencx_bank_store.config import CONFIG, BankConfig, json_safe, read_config
from tokencx_bank_store.crops import Crops
from tokencx_bank_store.identity import check_fingerprint
from tokencx_bank_store.tables import (
    DIAGNOSTICS,
    EXEMPLARS,
    Exemplar,
    write_diagnostics,
    write_exemplars,
)
from tokencx_core.catalog import ModelSpec
from tokencx_core.errors import BankExists
from tokencx_core.writes import sync, write_atomically, writing


class Draft:
    """Use it in a `with` block, which holds the lock on the bank's name."""

    def __init__(self, spec: ModelSpec, target: Path, config: BankConfig) -> None:
        self.name = target.name
        self.config = config
        self._spec = spec
        self._target = target
        self._folder = target.parent / ".drafts" / target.name
        self.crops = Crops(self._folder / "crops")  # write a class's before `add_class`
        self.scratch = self._folder / "scratch"  # for the builder, until the bank is finished
        with refusing(self.name, spec.name):
            if config.model != spec.name:
                raise ValueError(f"its config names the model {config.model}")
            check_fingerprint(spec, config.fingerprint, spec.fingerprint)
        with writing(target.parent):
            self._lock = name_lock(target, "draft")
            try:
                self._lock.acquire(timeout=0)
            except Timeout:
                raise BankExists(
                    f"The bank {self.name!r} is being written now; wait, or choose another name."
                ) from None
            try:
                check_unused(target)
                self.done: set[int] = self._resume()
            except BaseException:
                self._lock.release()
                raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._lock.release()

    def add_class(
        self,
        class_id: int,
        basis: ArrayLike,
        exemplars: Sequence[Exemplar],
        diagnostics: Mapping[str, Any],
    ) -> None:
        """Store one class, whole or not at all. basis: see `BankConfig.basis_shape`."""
        values = np.ascontiguousarray(basis, dtype=np.float32)
        with refusing(self.name, self._spec.name):
            if values.shape != self._shape:
                raise ValueError(f"class {class_id} has shape {values.shape}, not {self._shape}")
            check_class(self._spec, self.config, class_id)
            check_basis(class_id, values)
        records = {
            "exemplars": json.dumps(json_safe([_storable(exemplar) for exemplar in exemplars])),
            "diagnostics": json.dumps(json_safe(diagnostics)),
        }
        with writing(self._target.parent):
            write_atomically(self._file(class_id), save({"basis": values}, records))
        self.done.add(int(class_id))

    def finish(self, provenance: Mapping[str, Any] | None = None) -> Bank:
        """Join the classes into a bank, verify it, and move it into place in one step."""
        with refusing(self.name, self._spec.name):
            if not self.done:
                raise ValueError("it has no classes")
        return self.finish_with(self._join_classes, provenance)

    def finish_with(
        self, write_files: Callable[[Path], None], provenance: Mapping[str, Any] | None = None
    ) -> Bank:
        """Like `finish`, with the bases and tables that `write_files` puts into a folder."""
        staging = self._folder / "bank"
        with writing(self._target.parent):
            shutil.rmtree(staging, ignore_errors=True)
            try:
                staging.mkdir()
                write_files(staging)
                config = self.config.with_provenance(provenance or {})
                (staging / CONFIG).write_bytes(config.to_bytes())
                write_checksums(staging)
                staged = Bank(self._spec, self.name, staging)
                staged.verify()
                self._move_crops(staged)  # first, so that no kill leaves the bank without them
                for path in (*staging.iterdir(), staging):
                    sync(path)
                staging.rename(self._target)
                sync(self._target.parent)
            finally:
                shutil.rmtree(staging, ignore_errors=True)
        shutil.rmtree(self._folder, ignore_errors=True)
        return Bank(self._spec, self.name, self._target)

    @property
    def _shape(self) -> tuple[int, int]:
        return self.config.basis_shape(self._spec.channels)

    def _move_crops(self, bank: Bank) -> None:
        if self.crops.folder.exists():
            target = Crops.of(self._target.parent, bank, "bank").folder
            shutil.rmtree(target, ignore_errors=True)
            target.parent.mkdir(parents=True, exist_ok=True)
            self.crops.folder.rename(target)

    def _file(self, class_id: int) -> Path:
        return self._folder / f"{class_id}.safetensors"

    def _record(self, class_id: int, name: str) -> Any:
        with safe_open(self._file(class_id), framework="numpy") as file:
            return json.loads(file.metadata()[name])

    def _resume(self) -> set[int]:
        try:
            is_same = read_config(self._folder) == self.config.model_dump()
        except ValueError:
            is_same = False
        if not is_same:
            # The config goes first, so that a kill here cannot leave a draft that looks whole.
            (self._folder / CONFIG).unlink(missing_ok=True)
            if self._folder.exists():
                shutil.rmtree(self._folder)
            self._folder.mkdir(parents=True)
            write_atomically(self._folder / CONFIG, self.config.to_bytes())
        done = set()
        for path in self._folder.glob("*.safetensors"):
            try:
                self._record(int(path.stem), "exemplars")
            except (SafetensorError, ValueError):
                continue  # damaged, so it is built again
            done.add(int(path.stem))
        return done

    def _join_classes(self, folder: Path) -> None:
        ids = sorted(self.done)
        bases = (load_file(self._file(i))["basis"] for i in ids)
        write_bases(folder / BASES, ids, self._shape, bases)
        exemplars = ((i, self._record(i, "exemplars")) for i in ids)
        write_exemplars(folder / EXEMPLARS, self._spec, exemplars)
        diagnostics = [(i, self._record(i, "diagnostics")) for i in ids]
        write_diagnostics(folder / DIAGNOSTICS, self._spec, diagnostics)


def _storable(exemplar: Exemplar) -> dict[str, Any]:
    """Parquet text is UTF-8, which a file's name need not be."""
    return {
        name: value.encode(errors="replace").decode() if isinstance(value, str) else value
        for name, value in asdict(exemplar).items()
    }


def name_lock(target: Path, purpose: str) -> FileLock:
    """A lock on a bank's name, which the system lets go when its process dies."""
    locks = target.parent / ".locks"
    locks.mkdir(parents=True, exist_ok=True)
    return FileLock(locks / f"{target.name}.{purpose}", thread_local=False)


def check_unused(folder: Path) -> None:
    if folder.exists():
        raise BankExists(
            f"{folder.parent.name} already has a bank {folder.name!r}, and a finished bank "
            "never changes; choose another name."
        )
