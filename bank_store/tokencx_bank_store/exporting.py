"""Moves a bank, or a model with its banks, from one home to another, with the concepts' names.

An export holds `model/`, `concepts/`, and for each bank `banks/NAME/bank/` with `_names/`,
`_suggestions/` and `_crops/` beside it.
"""

import shutil
from dataclasses import dataclass, field
from pathlib import Path

from tokencx_bank_store.bank import Bank
from tokencx_bank_store.export_folders import Manifest, fetched, write_export
from tokencx_bank_store.importing import copy_bank
from tokencx_bank_store.names import ConceptNames
from tokencx_bank_store.paths import companion_folder
from tokencx_bank_store.saved import SavedConcepts
from tokencx_bank_store.store import BankStore
from tokencx_core.catalog import BUILT_IN, ModelSpec, find_model, model_folder
from tokencx_core.errors import BankExists, InvalidOption, option
from tokencx_core.models import check_name, storing
from tokencx_core.writes import write_atomically, writing

NAMES, SUGGESTIONS, CROPS = "_names", "_suggestions", "_crops"


@dataclass
class Imported:
    spec: ModelSpec
    banks: list[Bank] = field(default_factory=list)
    kept_names: int = 0  # concepts that have another name here, which they keep


def export_bank(store: BankStore, spec: ModelSpec, name: str, folder: Path, *, crops: bool) -> int:
    """Export one bank, and return how many files that takes."""
    bank = store.verify(spec, name)
    manifest = Manifest(kind="bank", model=spec.name, identity=bank.sha256, banks=[name])
    write_export(folder, manifest, files := _bank_files(store, bank, crops))
    return len(files)


def export_model(store: BankStore, spec: ModelSpec, folder: Path, *, crops: bool) -> int:
    """Export a model with its banks and saved concepts, and return how many files that takes."""
    if spec.name in BUILT_IN:
        raise InvalidOption(
            f"{spec.name} is built in, so every home has it; export its banks with "
            "`tokencx banks export`."
        )
    banks = [store.verify(spec, name) for name in store.names(spec.name)]
    files = _files_in(model_folder(store.home, spec.name), "model")
    saved = SavedConcepts(store.home).folder(spec.name).glob("*.safetensors")
    files |= {f"concepts/{file.name}": file for file in saved}
    for bank in banks:
        files |= _bank_files(store, bank, crops)
    manifest = Manifest(
        kind="model",
        model=spec.name,
        identity=spec.digest,
        banks=[bank.name for bank in banks],
        active=store.active(spec.name),
    )
    write_export(folder, manifest, files)
    return len(files)


def import_exported_bank(
    store: BankStore, spec: ModelSpec, folder: Path, manifest: Manifest, name: str | None
) -> Imported:
    """Import the bank of an export. If the same bank is here already, it gains the new names."""
    if len(manifest.banks) != 1:
        raise InvalidOption(f"The manifest in {folder} must name one bank; repeat the export.")
    done, exported = Imported(spec), manifest.banks[0]
    store.target(spec, name or exported)  # which checks the name
    with fetched(folder, manifest.files, store.home) as copy:
        bank = Bank(spec, name or exported, copy / "banks" / exported / "bank")
        _require_same_or_new(store, spec, bank)
        _add_bank(store, bank, done)
    return done


def import_model(store: BankStore, folder: Path, manifest: Manifest, name: str | None) -> Imported:
    """Import the model of an export. If the same model is here already, it gains what it lacks."""
    if manifest.kind != "model":
        raise InvalidOption(f"{folder} holds a bank; use `tokencx banks import`.")
    home, name = store.home, name or manifest.model
    if not (is_here := (model_folder(home, name) / "model.json").exists()):
        check_name(home, name)
    with fetched(folder, manifest.files, home) as copy:
        try:
            spec = ModelSpec.model_validate_json((copy / "model" / "model.json").read_bytes())
        except (OSError, ValueError):
            raise InvalidOption(f"The model in {folder} needs a newer tokencx.") from None
        # A bank says which model it is for, so it is opened under the model's exported name.
        banks = [Bank(spec, own, copy / "banks" / own / "bank") for own in manifest.banks]
        done = Imported(spec := spec.model_copy(update={"name": name}))
        if is_here and find_model(home, name).digest != spec.digest:
            raise InvalidOption(f"There is another model {name}; choose a new {option('name')}.")
        for bank in banks:
            _require_same_or_new(store, spec, bank)
        if not is_here:
            with storing(home, spec) as staging:
                for file in (copy / "model").iterdir():
                    shutil.move(file, staging)
        for bank in banks:
            _add_bank(store, bank, done)
        _add_missing(copy / "concepts", SavedConcepts(home).folder(name))
    if manifest.active in manifest.banks and store.active(name) is None:
        store.activate(spec, str(manifest.active))
    return done


def _bank_files(store: BankStore, bank: Bank, crops: bool) -> dict[str, Path]:
    files = _files_in(bank.folder, f"banks/{bank.name}/bank")
    for kind in (NAMES, SUGGESTIONS, *[CROPS] * crops):
        folder = companion_folder(store.home / "banks" / bank.model, kind, bank)
        files |= _files_in(folder, f"banks/{bank.name}/{kind}")
    return files


def _files_in(folder: Path, start: str) -> dict[str, Path]:
    """Return the files by their paths in the export, without locks and unfinished writes."""
    named = {f"{start}/{file.relative_to(folder).as_posix()}": file for file in folder.rglob("*")}
    return {name: file for name, file in named.items() if "/." not in name and file.is_file()}


def _require_same_or_new(store: BankStore, spec: ModelSpec, bank: Bank) -> None:
    if store.is_taken(spec.name, bank.name) and not _is_here(store, spec, bank):
        raise BankExists(
            f"{spec.name} already has another bank {bank.name!r}; choose a new {option('name')}."
        )


def _is_here(store: BankStore, spec: ModelSpec, bank: Bank) -> bool:
    return store.has(spec.name, bank.name) and store.open(spec, bank.name).sha256 == bank.sha256


def _add_bank(store: BankStore, bank: Bank, done: Imported) -> None:
    spec, beside = done.spec, bank.folder.parent
    is_here = _is_here(store, spec, bank)
    own = store.open(spec, bank.name) if is_here else copy_bank(store, spec, bank, {})
    for kind in (SUGGESTIONS, CROPS):
        _add_missing(beside / kind, companion_folder(store.home / "banks" / spec.name, kind, own))
    # The names are read as those of a home that holds nothing else.
    _add_missing(beside / NAMES, companion_folder(beside / "banks" / spec.name, NAMES, own))
    names = ConceptNames(store.home)
    for class_id, given in ConceptNames(beside).of_bank(spec.name, own).items():
        here = names.of(spec.name, own, class_id)
        names.update(spec.name, own, class_id, {k: v for k, v in given.items() if k not in here})
        done.kept_names += sum(here.get(concept, name) != name for concept, name in given.items())
    done.banks.append(own)


def _add_missing(source: Path, target: Path) -> None:
    """Copy the files that the target lacks."""
    with writing(target):
        for name, file in _files_in(source, "").items():
            if not (copy := target / name[1:]).exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(copy, file.read_bytes())
