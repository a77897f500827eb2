"""Opens what a repair's options name in the home, before any model is loaded."""

from dataclasses import dataclass
from pathlib import Path

from tokencx_bank_store.bank import Bank
from tokencx_bank_store.concept_refs import concepts_by_class
from tokencx_bank_store.saved import SavedConcept, SavedConcepts
from tokencx_bank_store.store import BankStore
from tokencx_core.catalog import ModelSpec
from tokencx_core.errors import InvalidOption, option
from tokencx_core.jobs.store import Jobs
from tokencx_core.roots import Roots, inside
from tokencx_core.schemas.audit import AUDIT_FILE, Audit
from tokencx_core.schemas.repair import RepairOptions


@dataclass(frozen=True)
class RepairInputs:
    audit: Audit | None
    bank: Bank | None  # of the options' concepts, or else the audit's if it is still there
    saved_concept: SavedConcept | None


def repair_inputs(
    store: BankStore, spec: ModelSpec, options: RepairOptions, roots: Roots = None
) -> RepairInputs:
    """Return a repair's audit, bank and saved concept, or raise if one of them cannot be used."""
    options.check(spec, has_audit=bool(options.from_audit or options.audit_job))
    audit, bank, concept = None, None, None
    if options.audit_job:
        audit = _audit_of_job(store.home, options.audit_job)
    elif options.from_audit:
        audit = read_audit(options.from_audit, roots)
    if audit:
        options.check_audit(audit, spec, spec.fingerprint)
    if options.concepts:
        bank = store.open(spec, options.bank or (audit and audit.bank) or None)
        concepts_by_class(bank, spec, options.concepts)
    elif audit and audit.bank and not options.names_shortcut and store.has(spec.name, audit.bank):
        bank = store.open(spec, audit.bank)
        bank = bank if bank.sha256 == audit.bank_sha256 else None
    if options.saved_concept:
        concept = SavedConcepts(store.home).get(spec.name, options.saved_concept)
    return RepairInputs(audit, bank, concept)


def read_audit(given: Path, roots: Roots = None) -> Audit:
    """Read an audit from its folder, or from its `audit.json`."""
    file = given / AUDIT_FILE if given.is_dir() else given
    if not (inside(file, roots) and file.is_file()):
        raise InvalidOption(
            f"{given} holds no {AUDIT_FILE}; give {option('from_audit')} the folder that an audit "
            "wrote."
        )
    try:
        return Audit.model_validate_json(file.read_bytes())
    except (OSError, ValueError):
        raise InvalidOption(
            f"{file} is damaged, or is no audit that this version reads; run the audit again."
        ) from None


def _audit_of_job(home: Path, id: str) -> Audit:
    job = Jobs(home).get(id)
    if (record := job.read()).kind != "audit" or record.state != "finished":
        raise InvalidOption(
            f"{option('audit_job')} must name a finished audit, and that is a {record.state} "
            f"{record.kind} job."
        )
    return read_audit(job.out)
