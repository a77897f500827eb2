"""Checks a long task against the home, and stores it as a job for the build worker."""

import time
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from tokencx_api.jobs.intake import admitting, staging
from tokencx_api.service import Service
from tokencx_bank_store import BankStore
from tokencx_bank_store.concept_refs import picked_in
from tokencx_bank_store.job_inputs import checksums
from tokencx_bank_store.repair_inputs import repair_inputs
from tokencx_bank_store.saved import concept_names
from tokencx_bank_store.words import added_words
from tokencx_core.catalog import ModelSpec, find_model
from tokencx_core.errors import BankExists, InvalidOption, UnknownModel, option
from tokencx_core.jobs.kinds import KINDS, TaskKind
from tokencx_core.jobs.photos import has_entries
from tokencx_core.jobs.store import Job, JobRecord, Jobs
from tokencx_core.methods import TOKEN_CX, require_concepts
from tokencx_core.models import check_name
from tokencx_core.preparing import named_by_option
from tokencx_core.recipes import check_kind
from tokencx_core.roots import folder_under
from tokencx_core.schemas.audit import AuditOptions, check_bank_kind
from tokencx_core.schemas.build import ExemplarsOptions, StoredBuildOptions
from tokencx_core.schemas.compare import CompareOptions
from tokencx_core.schemas.concept_test import ConceptTestOptions
from tokencx_core.schemas.naming import NamingOptions
from tokencx_core.schemas.repair import RepairOptions
from tokencx_core.schemas.task import TaskOptions

_MOST_SEARCHED = 200  # earlier jobs of a kind and a model, for one that the request resumes


def accept_task(
    kind: TaskKind,
    model: str,
    folder: str | None,
    options: TaskOptions,
    service: Service,
    jobs: Jobs,
    *,
    by_admin: bool = True,
) -> Job:
    """Store a job. Its models and its bank are pinned now, and its paths are resolved."""
    settings, store = service.settings, service.store

    def located(given: Path | str) -> Path:
        path = folder_under(settings.image_roots, str(given))
        if path.is_dir() and not has_entries(path):  # the job would take it for a lost mount
            raise InvalidOption(f"{str(given)[:200]!r} holds no photos; it is empty or unreadable.")
        if not path.is_dir() and not path.is_file():
            raise InvalidOption(f"{str(given)[:200]!r} is neither a folder nor a regular file.")
        return path

    spec = find_model(settings.home, model)
    options = options.with_paths(located)
    with named_by_option():
        others = [find_model(settings.home, name) for name in kind.models(spec.name, options)[1:]]
        if check := _CHECKS.get(kind.name):
            options = options.model_copy(update=check(store, spec, options))
        pinned = checksums(store, [spec, *others], dict(options).get("bank"))
    left_out = {kind.bank_field, *kind.options.local_fields()}
    record = JobRecord(
        kind=kind.name,
        model=spec.name,
        bank=dict(options).get(kind.bank_field),
        options=options.model_dump(mode="json", exclude=left_out),
        folder=folder and str(located(folder)),
        created_at=time.time(),
        checksums=pinned,
        by_admin=by_admin,
    )
    with staging(jobs) as job, admitting(jobs, settings):
        stopped = _stopped_earlier(record, jobs)
        if stopped:
            record.resumes = stopped.read().resumes or stopped.id
        if kind.creates:
            _check_new_name(kind, record, store, jobs)
        if stopped:
            with suppress(OSError):
                stopped.cache.rename(job.cache)
        job.submit(record)
    return job


def accept_exemplars(source: Job, service: Service, jobs: Jobs) -> Job:
    done = source.read()
    if done.kind != "explain" or done.bank is None or done.options["method"] != TOKEN_CX:
        raise InvalidOption(
            f"This job has no concepts from a bank; explain the photos with {TOKEN_CX} and a bank."
        )
    if done.options.get("versus") is not None:
        raise InvalidOption(
            "This job explains a difference of two classes; run it again without "
            f"{option('versus')}."
        )
    if done.ended_at is None:
        raise InvalidOption("This job has not ended; wait for it, or cancel it.")
    options = ExemplarsOptions(job=source.id, bank=done.bank)
    return accept_task(KINDS["exemplars"], done.model, done.folder, options, service, jobs)


def _stopped_earlier(record: JobRecord, jobs: Jobs) -> Job | None:
    """Return the latest job of the same request, if it was cancelled or has failed."""
    asked = {"bank", "options", "folder", "checksums"}
    wanted = record.model_dump(include=asked)
    earlier = jobs.newest_first(kinds=[record.kind], model=record.model)
    for job, other in islice(earlier, _MOST_SEARCHED):
        if other.model_dump(include=asked) == wanted:
            return job if other.state in ("cancelled", "failed") else None
    return None


def _check_new_name(kind: TaskKind, record: JobRecord, store: BankStore, jobs: Jobs) -> None:
    """Raise if the name is taken, unless a stopped run of this request took it."""

    def new_name(each: JobRecord) -> tuple[str | None, ...]:
        return (each.model, each.bank) if kind.creates == "bank" else (each.options["name"],)

    name = str(new_name(record)[-1])
    for job, other in jobs.unfinished():
        if other.kind == record.kind and new_name(other) == new_name(record):
            if kind.creates == "bank":
                raise BankExists(f"/jobs/{job.id} is building {name!r}; wait for it, or cancel it.")
            raise InvalidOption(
                f"/jobs/{job.id} is making the model {name}; wait for it, or cancel it."
            )
    # The disk is asked second, since such a job may end in between.
    if kind.creates == "model":
        if not _is_unfinished_model(store, name, record):
            check_name(store.home, name)
    elif store.is_taken(record.model, name) and not _is_own_bank(store, name, record):
        raise BankExists(f"{record.model} already has a bank {name!r}; choose another name.")


def _is_own_bank(store: BankStore, name: str, record: JobRecord) -> bool:
    if record.resumes is None or not store.has(record.model, name):
        return False
    bank = store.open(find_model(store.home, record.model), name)
    return bank.config.provenance.get("job") == record.resumes


def _is_unfinished_model(store: BankStore, name: str, record: JobRecord) -> bool:
    """The job itself refuses the model if it turns out to come from other photos or options."""
    with suppress(UnknownModel):
        source = find_model(store.home, name).source or ""
        is_stopped = record.resumes is not None or store.active(name) is None
        return is_stopped and source.startswith(f"{record.kind} of {record.model} ")
    return False


# A check refuses at once what the job would refuse later. It returns the options that it settles.


def _audit(store: BankStore, spec: ModelSpec, options: AuditOptions) -> dict[str, Any]:
    options.check_model(spec)
    options.check_gates(has_against=options.against is not None)
    if options.bank is not None:
        check_bank_kind(options.bank, store.open(spec, options.bank).kind)
    return {}


def _compare(store: BankStore, spec: ModelSpec, options: CompareOptions) -> dict[str, Any]:
    options.check_models(spec, find_model(store.home, options.candidate))
    return {}


def _repair(store: BankStore, spec: ModelSpec, options: RepairOptions) -> dict[str, Any]:
    # The audit's folder is known to lie under a root, and its file may not link out of it.
    roots = (options.from_audit,) if options.from_audit else None
    bank = repair_inputs(store, spec, options, roots).bank
    return {"bank": bank.name if bank and options.concepts else None}


def _build(store: BankStore, spec: ModelSpec, options: StoredBuildOptions) -> dict[str, Any]:
    check_kind(spec, dict(options))
    require_concepts(spec)
    return {}


def _naming(store: BankStore, spec: ModelSpec, options: NamingOptions) -> dict[str, Any]:
    added_words(options.words or ())
    return {"bank": store.open(spec, options.bank).name}


def _concept_test(store: BankStore, spec: ModelSpec, options: ConceptTestOptions) -> dict[str, Any]:
    target, concepts = spec.classes.resolve(options.target).class_id, options.concepts
    bank = store.open(spec, options.bank) if options.bank_concepts else None
    picked = picked_in(bank, spec, target, options.bank_concepts, concepts)
    names = concept_names(concepts) if concepts or not picked else []
    return {
        "target": target,
        "concepts": dict(zip(names, concepts.values(), strict=True)),
        "bank": picked.bank.name if picked else None,
    }


_CHECKS: dict[str, Callable[[BankStore, ModelSpec, Any], dict[str, Any]]] = {
    "audit": _audit,
    "compare": _compare,
    "repair": _repair,
    "build": _build,
    "naming": _naming,
    "concept_test": _concept_test,
}
