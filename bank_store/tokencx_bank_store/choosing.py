"""Which bank an audit uses. A server settles it at once, since building one takes an admin key."""

from tokencx_bank_store.bank import Bank
from tokencx_bank_store.store import BankStore
from tokencx_core.catalog import ModelSpec
from tokencx_core.errors import InvalidOption
from tokencx_core.methods import require_concepts
from tokencx_core.schemas.audit import AuditOptions


def bank_for_audit(store: BankStore, spec: ModelSpec, options: AuditOptions) -> Bank | None:
    """None where one has to be built. It raises for a model that cannot be audited."""
    require_concepts(spec)
    if not spec.has_head:
        raise InvalidOption(
            f"An audit needs predictions, and {spec.name} has no head; give it one with "
            "`tokencx models probe`."
        )
    if spec.activation == "regression" or len(spec.classes) < 2:
        raise InvalidOption(f"{spec.name} does not choose among classes, so it cannot be audited.")
    if options.new_bank and options.bank is not None:
        raise InvalidOption("Name a bank or ask for a new one, and not both.")
    if options.new_bank or (options.bank is None and store.active(spec.name) is None):
        return None
    bank = store.open(spec, options.bank)
    if bank.kind == "place" and options.bank is not None:
        raise InvalidOption(
            f"The bank {bank.name!r} is a PLACE bank, which explains no class; name another, or "
            "leave it out."
        )
    return None if bank.kind == "place" else bank
