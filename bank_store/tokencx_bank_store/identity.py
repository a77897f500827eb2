"""Which weights a bank was built on. On any others it gives plausible nonsense."""

from pathlib import Path
from typing import Any

from tokencx_bank_store.config import is_native
from tokencx_bank_store.tables import DIAGNOSTICS, EXEMPLARS, ClassTable
from tokencx_core.catalog import BUILT_IN, ModelSpec

_PUBLISHED = {spec.published_id: spec.name for spec in BUILT_IN.values() if spec.published_id}


def model_called(name: str) -> str:
    """A model's name, given that or its `model_id` in the published banks."""
    return _PUBLISHED.get(name, name)


def claimed_models(folder: Path, fields: dict[str, Any]) -> set[str]:
    """The models that the config and the tables name, or else the one that the path names."""
    if is_native(fields):
        return {str(fields.get("model"))}
    names = {str(fields["model_id"])} if fields.get("model_id") else set()
    for table in (EXEMPLARS, DIAGNOSTICS):
        if (folder / table).exists():
            names |= ClassTable(folder / table, only_class=0).model_ids()
    if not names:
        named = folder.parent if folder.name.startswith("class_") else folder
        if model_called(named.name) in BUILT_IN:
            names = {named.name}
    return names


def check_model(spec: ModelSpec, folder: Path, fields: dict[str, Any]) -> None:
    if others := claimed_models(folder, fields) - {spec.name, spec.published_id}:
        raise ValueError(f"it was built on the weights of {model_called(min(others))}")
    identity = fields.get("identity")
    tag = identity.get("pretrained_tag") if isinstance(identity, dict) else None
    if tag and spec.repository and str(tag).rpartition(".")[2] not in spec.repository:
        raise ValueError(f"it was built on the weights {tag!r}, not on {spec.repository}")


def check_fingerprint(spec: ModelSpec, recorded: str | None, actual: str | None) -> None:
    """A bank that was built on a bare backbone stays valid once the backbone has a head."""
    was_bare = (recorded, actual) == (spec.bare_fingerprint, spec.fingerprint)
    if recorded and actual and recorded != actual and not was_bare:
        raise ValueError(
            f"it was built on other weights (fingerprint {recorded[:20]}, not {actual[:20]})"
        )
