"""Pins the models, bank and saved concepts of a run, so that a later change is noticed."""

from collections.abc import Sequence

from tokencx_bank_store.saved import SavedConcepts
from tokencx_bank_store.store import BankStore
from tokencx_core.catalog import ModelSpec, find_model
from tokencx_core.jobs.kinds import KINDS
from tokencx_core.jobs.store import JobRecord
from tokencx_core.methods import TOKEN_CX
from tokencx_core.preparing import named_by_option
from tokencx_core.schemas.options import ModelOptions
from tokencx_core.selection import Pinned, named_checksums


def checksums(
    store: BankStore, specs: Sequence[ModelSpec], bank: str | None, concepts: Sequence[str] = ()
) -> dict[str, str]:
    """Read the checksums of a run's inputs from the home.

    The bank and the saved concepts are those of the first model. This raises if one of them cannot
    be read.
    """
    first, saved = specs[0], SavedConcepts(store.home)
    return named_checksums(
        {spec.name: spec.digest for spec in specs},
        {bank: store.open(first, bank).sha256} if bank else {},
        {name: saved.get(first.name, name).info.sha256 for name in concepts},
    )


def pin(store: BankStore, spec: ModelSpec, options: ModelOptions) -> Pinned:
    """Settle the model and the bank that explain all photos of a run."""
    bank = options.bank or store.active(spec.name)
    with named_by_option():
        found = checksums(store, [spec], bank, options.concepts)
    return Pinned(options.model_copy(update={"model": spec.name, "bank": bank}), found)


def job_checksums(
    store: BankStore, record: JobRecord, loaded: ModelSpec | None = None
) -> dict[str, str]:
    """Return the checksums of a job's inputs as they are now. `loaded` replaces its model's."""
    if record.kind == "explain":
        spec = loaded or find_model(store.home, record.model)
        bank = record.bank if record.options["method"] == TOKEN_CX else None
        return checksums(store, [spec], bank, record.options.get("concepts", ()))
    options = record.task_options()
    specs = [find_model(store.home, n) for n in KINDS[record.kind].models(record.model, options)]
    return checksums(store, specs, dict(options).get("bank"))


def first_replaced(
    store: BankStore, record: JobRecord, loaded: ModelSpec | None = None
) -> str | None:
    """Name an input that has changed since the job was accepted, such as "bank 'mine'"."""
    now = job_checksums(store, record, loaded)
    return next((name for name, was in record.checksums.items() if now.get(name) != was), None)
