"""Shows why a vision model gave an image its class."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tokencx_core.errors import TokencxError

if TYPE_CHECKING:
    from tokencx.client import Answer, AsyncClient, Client

__all__ = ["Answer", "AsyncClient", "Client", "TokencxError"]


def __getattr__(name: str) -> Any:
    """The client is imported on first use, so that the command line starts quickly."""
    if name not in __all__:
        raise AttributeError(f"module 'tokencx' has no attribute {name!r}")
    return getattr(import_module("tokencx.client"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
