"""Banks on disk: read, validate, map, write, activate, pull. Never imports torch."""

from tokencx_bank_store.bank import Bank
from tokencx_bank_store.config import BankConfig
from tokencx_bank_store.draft import Draft
from tokencx_bank_store.hub import pull
from tokencx_bank_store.importing import import_bank, models_in
from tokencx_bank_store.names import ConceptNames
from tokencx_bank_store.store import BankStore
from tokencx_bank_store.tables import Exemplar

__all__ = [
    "Bank",
    "BankConfig",
    "BankStore",
    "ConceptNames",
    "Draft",
    "Exemplar",
    "import_bank",
    "models_in",
    "pull",
]
