"""Where banks lie, and what lies beside them."""

from pathlib import Path
from typing import Protocol

BUNDLED = Path(__file__).parent / "bundled"


class BankIdentity(Protocol):
    """A bank, or an answer's reference to one."""

    @property
    def name(self) -> str: ...

    @property
    def sha256(self) -> str: ...


def companion_folder(model_folder: Path, kind: str, bank: BankIdentity) -> Path:
    """Where a bank's names, suggestions or crops lie, outside its own folder."""
    return model_folder / kind / f"{bank.name}.{bank.sha256[:16]}"
