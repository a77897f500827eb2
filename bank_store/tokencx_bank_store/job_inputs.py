"""What a job's answers depend on, so that it notices a change while it runs."""

from tokencx_bank_store.saved import SavedConcepts
from tokencx_bank_store.store import BankStore
from tokencx_core.catalog import ModelSpec
from tokencx_core.methods import TOKEN_CX
from tokencx_core.schemas.options import ModelOptions


def checksums(store: BankStore, spec: ModelSpec, options: ModelOptions) -> dict[str, str]:
    """Each under the words that name it in a sentence. Raises if one of them cannot be read."""
    found, saved = {f"model {spec.name}": spec.digest}, SavedConcepts(store.home)
    if options.bank and options.method == TOKEN_CX:
        found[f"bank {options.bank!r}"] = store.open(spec, options.bank).sha256
    for name in options.concepts:
        found[f"saved concept {name!r}"] = saved.get(spec.name, name).info.sha256
    return found
