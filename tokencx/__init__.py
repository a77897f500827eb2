"""Shows why a vision model gave an image its class."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tokencx_core.errors import TokencxError

if TYPE_CHECKING:
    from tokencx.client import Answer, AsyncClient, Client
    from tokencx.notebook import Explainer, explain

__all__ = ["Answer", "AsyncClient", "Client", "Explainer", "TokencxError", "explain"]


def __getattr__(name: str) -> Any:
    """Each name is imported on first use, so that the command line starts quickly."""
    if name not in __all__:
        raise AttributeError(f"module 'tokencx' has no attribute {name!r}")
    part = "notebook" if name in ("Explainer", "explain") else "client"
    return getattr(import_module(f"tokencx.{part}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
