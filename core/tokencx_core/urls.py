"""The server's own URLs, as the caller of the current request must write them."""

from contextvars import ContextVar

# The ASGI `root_path`: a proxy's prefix. It is empty outside a request, so stored results, which
# may be read through several proxies, never hold one.
root_path: ContextVar[str] = ContextVar("root_path", default="")


def own_url(path: str) -> str:
    """Return the URL, from the host's root, of a route's `path`, which starts with a slash."""
    return root_path.get() + path
