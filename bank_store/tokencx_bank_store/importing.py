"""Take a bank from a folder on disk or in a bucket."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tokencx_bank_store.bank import FILES, Bank, bank_parts, refusing
from tokencx_bank_store.bases import BASES
from tokencx_bank_store.checksums import CHECKSUMS, read_checksums, sha256_of
from tokencx_bank_store.config import read_config
from tokencx_bank_store.export_folders import fetched
from tokencx_bank_store.identity import claimed_models, model_called
from tokencx_bank_store.paths import BUNDLED, companion_folder
from tokencx_bank_store.store import BankStore
from tokencx_bank_store.tables import DIAGNOSTICS, EXEMPLARS, write_diagnostics
from tokencx_core.catalog import ModelSpec
from tokencx_core.errors import InvalidBank, NotFound
from tokencx_core.images.files import walk
from tokencx_core.roots import inside
from tokencx_core.storage.buckets import BucketPath
from tokencx_core.writes import writing

DATASET_CHECKSUMS = f"checksums/{CHECKSUMS}"


def import_bank(store: BankStore, spec: ModelSpec, folder: Path, name: str) -> Bank:
    """Copy a bank folder, or the model's bank out of a copy of the published dataset."""
    sources = _bank_folders(folder)
    if len(sources) > 1:
        sources = [path for path in sources if model_called(path.name) == spec.name]
    if not sources:
        raise InvalidBank(
            f"{folder} holds banks for {', '.join(models_in(folder)) or 'other models'}, and none "
            f"in a folder named {spec.name}; give one bank's own folder, or another model."
        )
    with refusing(name, spec.name):
        _check_against_dataset(sources[0])
    return copy_bank(store, spec, Bank(spec, name, sources[0]), {})


@contextmanager
def on_disk(folder: Path, home: Path) -> Iterator[Path]:
    """Yield the folder, or for one in a bucket a temporary copy of the banks in it."""
    if not isinstance(folder, BucketPath):
        yield folder
        return
    files = [file for file in walk(folder, lambda *_: None) if file.name in (*FILES, CHECKSUMS)]
    if not files:
        raise InvalidBank(f"{folder} holds no {BASES}; give the folder of a bank or an export.")
    names = (file.relative_to(folder.resolve()).as_posix() for file in files if inside(file, None))
    with fetched(folder, dict.fromkeys(names), home) as copy:
        yield copy


def models_in(folder: Path) -> list[str]:
    """The models that the banks in a folder say they were built on."""
    parts = [bank_parts(source)[0] for source in _bank_folders(folder)]
    with refusing(folder.name, "any model"):
        claims = [claimed_models(part, read_config(part)) for part in parts]
    return sorted({model_called(name) for names in claims for name in names})


def copy_bank(store: BankStore, spec: ModelSpec, bank: Bank, provenance: Mapping[str, Any]) -> Bank:
    """Store a bank under its name, with tokencx's config and checksums."""

    def copy_files(staging: Path) -> None:
        for file in (BASES, EXEMPLARS, DIAGNOSTICS):
            if (bank.folder / file).exists():
                shutil.copyfile(bank.folder / file, staging / file)
        if not (staging / DIAGNOSTICS).exists():
            write_diagnostics(staging / DIAGNOSTICS, spec, [(i, {}) for i in bank.class_ids])

    bank.verify()
    # A bank that names no weights is tied to today's, so that it refuses a replaced model later.
    fingerprint = bank.fingerprint or spec.fingerprint
    config = bank.config.model_copy(update={"model": spec.name, "fingerprint": fingerprint})
    with store.draft(spec, bank.name, config) as draft:
        if bank_parts(bank.folder) == [bank.folder]:
            return draft.finish_with(copy_files, provenance)
        draft.done.clear()  # an earlier, killed import may have come from another folder
        for class_id in bank.class_ids:
            if (basis := bank.basis(class_id)) is not None:
                exemplars, diagnostics = bank.exemplars(class_id), bank.diagnostics(class_id)
                draft.add_class(class_id, basis, exemplars, diagnostics)
        return draft.finish(provenance)


def copy_with_companions(store: BankStore, spec: ModelSpec, bank: Bank, source: BankStore) -> Bank:
    """Copy a bank of `source` to a model with the same weights, with its crops and names."""
    copy = copy_bank(store, spec, bank, {})
    target = store.home / "banks" / spec.name
    with writing(target):
        for root in (BUNDLED, source.home / "banks"):
            for kind in (root / bank.model).glob("_*"):
                if (folder := companion_folder(kind.parent, kind.name, bank)).is_dir():
                    place = companion_folder(target, kind.name, copy)
                    shutil.copytree(folder, place, dirs_exist_ok=True)
    return copy


def _bank_folders(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise NotFound(f"There is no folder {str(folder)!r}.")
    folder = folder.resolve()
    if bank_parts(folder):
        return [folder]
    inner = sorted([*folder.glob("banks/*"), *folder.glob("*")])
    if found := [path for path in inner if path.is_dir() and bank_parts(path)]:
        return found
    raise InvalidBank(f"{folder} holds no {BASES}; give a bank's folder or a copy of the dataset.")


def _check_against_dataset(source: Path) -> None:
    """Hold a bank that lies in a copy of the dataset to that copy's checksums."""
    listing = source.parent.parent / DATASET_CHECKSUMS
    digests = read_checksums(listing) if listing.is_file() else {}
    for file in FILES:
        digest = digests.get(f"banks/{source.name}/{file}")
        if digest and sha256_of(source / file) != digest:
            raise ValueError(f"{file} does not match {DATASET_CHECKSUMS}; copy it again")
