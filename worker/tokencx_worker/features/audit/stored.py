"""Audits a model of the home: opens its inputs, and stores the report and the audit's bank."""

import os
import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, count
from pathlib import Path

from filelock import FileLock

from tokencx_bank_store import BankStore, ConceptNames
from tokencx_bank_store.memory import ConceptBank, MemoryBank
from tokencx_bank_store.suggestions import Suggestions
from tokencx_core.catalog import ModelSpec, find_model, model_names
from tokencx_core.datasets import Dataset, Entry, read_dataset
from tokencx_core.datasets.splits import split_of
from tokencx_core.errors import InvalidOption, option
from tokencx_core.jobs.kinds import KINDS
from tokencx_core.outputs import MANIFEST
from tokencx_core.roots import Roots
from tokencx_core.schemas.audit import AUDIT_FILE, Audit, AuditOptions
from tokencx_core.settings import Settings
from tokencx_core.writes import writing
from tokencx_worker.features.audit.gates import check_gates
from tokencx_worker.features.audit.naming import KnownNames
from tokencx_worker.features.audit.predictions import splits_of
from tokencx_worker.features.audit.report import AuditResult
from tokencx_worker.features.audit.run import Resources, run
from tokencx_worker.features.name.siglip import Siglip
from tokencx_worker.models.loaded import load_model
from tokencx_worker.models.pretrained import has_siglip
from tokencx_worker.models.probing import training_photos
from tokencx_worker.passes.cache import PassCache
from tokencx_worker.passes.progress import OnProgress, ignore
from tokencx_worker.passes.resuming import alone_in
from tokencx_worker.validation.folds import check_split_by

_HELD_OUT = "valid", "test"


@dataclass(frozen=True)
class AuditPlan:
    """One audit of a stored model.

    Attributes:
        photos: The folders or tables that make the audited set.
        out: The folder for the report.
        options: The options.
        roots: The folders that may be read. Only a server has them, and its reports offer no
            commands, since those would name the server's own files.
        cache: The default is the home's.
        on_listing: See `Resources`.
    """

    photos: Sequence[Path]
    out: Path
    options: AuditOptions = field(default_factory=AuditOptions)
    roots: Roots = None
    cache: PassCache | None = None
    on_listing: Callable[[Sequence[Entry]], None] = lambda entries: None


def run_audit(
    settings: Settings, model: str, plan: AuditPlan, progress: OnProgress = ignore
) -> Audit:
    """Write the audit's files to `plan.out`. Run again, it repeats no pass through the model."""
    spec, options, home = find_model(settings.home, model), plan.options, settings.home
    options.check_model(spec)
    bank = None if options.bank is None else BankStore(home).open(spec, options.bank)
    read = partial(read_dataset, classes=spec.classes, roots=plan.roots)
    photos = read(plan.photos, boxes=options.boxes, groups=options.groups)
    against = None if options.against is None else read(_photos_not_audit(options.against))
    check_split_by(photos, options.split_by)
    check_gates(options, photos, has_against=against is not None)

    resources = replace(
        home_resources(settings, spec, plan.cache or PassCache.in_home(settings), plan.roots),
        repair_command=_repair_command(home, spec, photos, plan),
        on_listing=plan.on_listing,
    )
    with alone_in(plan.out):
        loaded = load_model(settings, spec, may_be_fast=True)
        result = run(
            loaded, photos, options, progress, against=against, bank=bank, resources=resources
        )
        _store_bank(home, spec, result)
        result.write(plan.out)
    return result.audit


def home_resources(
    settings: Settings, spec: ModelSpec, cache: PassCache, roots: Roots
) -> Resources:
    """Return what the home adds to an audit of one of its models."""
    home = settings.home

    def names_of(own: ConceptBank) -> KnownNames:
        suggested = Suggestions(home, spec.name, own).names()
        return KnownNames(ConceptNames(home).of_bank(spec.name, own), suggested)

    return Resources(
        cache,
        training_photos(home, spec),
        names_of,
        partial(Siglip, settings) if has_siglip() else None,
        front_end="cli" if roots is None else "http",
    )


def _photos_not_audit(against: Path) -> Path:
    """Refuse a stored audit as the second set. A folder that also holds photos is not one."""
    folder = against if against.is_dir() else against.parent
    names = {path.name for path in (against.iterdir() if against.is_dir() else [against])}
    if (folder / AUDIT_FILE).is_file() and names <= {*KINDS["audit"].files, MANIFEST}:
        raise InvalidOption(
            f"{against} is a stored audit, which holds neither its photos nor their features; "
            f"give {option('against')} the photos themselves."
        )
    return against


def _store_bank(home: Path, spec: ModelSpec, result: AuditResult) -> None:
    """Keep the audit's own bank, so that its concepts can be named and repaired.

    Its name follows from its content, so an audit that finds it there has nothing to add.
    """
    if not isinstance(bank := result.bank, MemoryBank):
        return
    store = BankStore(home)
    with writing(home), FileLock(home / ".audit-banks.lock"):
        if not store.has(spec.name, bank.name):
            bank.save(store, spec)
        suggestions = Suggestions(home, spec.name, bank)
        if result.suggested.keys() - suggestions.names().keys():
            suggestions.write_names(result.suggested | suggestions.names(), suggestions.words())


def _repair_command(home: Path, spec: ModelSpec, photos: Dataset, plan: AuditPlan) -> str | None:
    """Return the command that repairs the leading finding, or None if it would train on tests.

    It is empty for a server's job, whose caller repairs over HTTP or on the page.
    """
    sources = [own for own in plan.photos if split_of(own.absolute().stem) not in _HELD_OUT]
    is_held_out = all(split in _HELD_OUT for _, split in splits_of(photos, photos.entries))
    if plan.options.training is False or is_held_out or not sources:
        return None
    if plan.roots is not None:
        return ""
    taken, endings = set(model_names(home)), chain([""], (f"-{number}" for number in count(2)))
    names = (f"{spec.name[:54]}-fixed{ending}" for ending in endings)
    words = ["tokencx", "repair", *(str(own.absolute()) for own in sources), "--model", spec.name]
    words += ["--name", next(name for name in names if name not in taken)]
    words += ["--from-audit", str(plan.out.absolute())]
    if home != Settings.model_fields["home"].default.expanduser() or "TOKENCX_HOME" in os.environ:
        words += ["--home", str(home.absolute())]
    return " ".join(map(_quoted, words))


def _quoted(word: str) -> str:
    """Quote a word for a shell, on one line. `$'...'` spells out what cannot be printed."""
    if word.isprintable():
        return shlex.quote(word)
    text = os.fsencode(word).decode("latin-1")
    return "$'" + re.sub(r"[^\w/. -]", lambda c: f"\\{ord(c[0]):03o}", text, flags=re.ASCII) + "'"
