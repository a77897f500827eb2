"""What a command says where `packaging/slim` is installed, and lacks what the command imports."""

from collections.abc import Sequence
from importlib.util import find_spec

from tokencx_core.errors import TokencxError

# The commands that load no model. Any other is taken to need torch.
_WITHOUT_TORCH = (
    ["api"],
    ["label-studio"],
    *(["banks", word] for word in ("list", "pull", "verify", "activate")),
    *([group, word] for group in ("banks", "models") for word in ("export", "import")),
    *([group, word] for group in ("concepts", "models") for word in ("list", "remove")),
)
_NEEDS_TORCH = (
    "This command needs torch, which tokencx-slim lacks; replace that with the whole tokencx "
    "(`pip uninstall tokencx-slim`, then `pip install .` in the source)"
)


def is_slim() -> bool:
    return find_spec("torch") is None


def require_torch() -> None:
    """For a command that would start, and only miss torch later or in a child process."""
    if is_slim():
        raise TokencxError(f"{_NEEDS_TORCH}.")


def what_is_missing(arguments: Sequence[str], module: str | None) -> str:
    if any(list(arguments[: len(words)]) == words for words in _WITHOUT_TORCH):
        return (
            f"This command needs {module}, which comes with the extra [api]; run "
            "`pip install './packaging/slim[api]'` in the source."
        )
    return _NEEDS_TORCH + (", or ask a server with --url." if arguments[0] == "explain" else ".")
