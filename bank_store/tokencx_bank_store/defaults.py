"""Which model and bank answer in a home where no setting and no request says.

Version 0.1.0 preferred other ones, and a home in which it activated a bank or named a concept
keeps those. Later versions leave the same traces, so a home's defaults are written down before its
first start or activation, and are not worked out again.
"""

from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from tokencx_core.errors import InvalidBank
from tokencx_core.settings import DEFAULT_MODELS
from tokencx_core.text import read_own_text
from tokencx_core.writes import write_atomically

ACTIVE = "_active.json"  # in a model's folder; no bank's name starts with an underscore
_FILE = "_defaults.json"
# 0.1.0 answered with the first of these models that it could fetch, and else with this bank.
_EARLIER_MODELS = ("vit_b16", "deit_b16_distilled")
EARLIER_BANK = "vit_b16_orig", "starter-2"
LATER_BANK = "imagenet"  # bundled with the same model


class Defaults(BaseModel):
    format_version: Literal[1] = 1
    first_models: list[str] = []  # they come before the usual ones
    banks: dict[str, str] = {}  # by model: active in place of the bundled choice

    @property
    def models(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys([*self.first_models, *DEFAULT_MODELS]))


def read_defaults(banks: Path) -> Defaults:
    """banks: the home's folder of banks."""
    if stored := _stored(banks):
        return stored
    traced = _from_traces(banks)
    return _stored(banks) or traced  # another process may have left those traces just now


def settle_defaults(banks: Path, activating: str | None = None) -> None:
    """Write them down, unless that was done. A home that cannot be written gains no traces.

    A published model whose bank is activated before the first start comes first, as in 0.1.0.
    """
    defaults = read_defaults(banks)
    if activating in _EARLIER_MODELS and not defaults.first_models:
        defaults.first_models = [activating]
    with suppress(OSError):
        if not (banks / _FILE).exists():
            banks.mkdir(parents=True, exist_ok=True)
            write_atomically(banks / _FILE, defaults.model_dump_json().encode())


def _stored(banks: Path) -> Defaults | None:
    try:
        return Defaults.model_validate_json(read_own_text(banks / _FILE))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError):
        raise InvalidBank(
            f"banks/{_FILE} in TOKENCX_HOME is unreadable or needs a newer tokencx; "
            "mend it, or write {} into it for the usual defaults."
        ) from None


def _from_traces(banks: Path) -> Defaults:
    model, bank = EARLIER_BANK
    used = {pointer.parent.name for pointer in banks.glob(f"*/{ACTIVE}")}
    for folder in banks.glob("*/_names/*"):
        if not folder.name.startswith(f"{LATER_BANK}.") and any(folder.glob("*.json")):
            used.add(folder.parents[1].name)
    # A user's own bank of the new name would hide the bundled one, and so answer unasked.
    if not used and not (banks / model / LATER_BANK).is_dir():
        return Defaults()
    first = [name for name in _EARLIER_MODELS if name in used]
    return Defaults(first_models=first, banks={model: bank})
