"""Hooks that act only in the thread that sets them, and only until their `with` block ends.

The network may be a user's own module, which other threads can call at the same time.
"""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Literal

from torch import nn

_lock = threading.RLock()


def _new_lock() -> None:
    global _lock  # the thread that held the old one does not exist in a forked process
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_new_lock)


def exclusive_pass() -> AbstractContextManager[object]:
    """Return the lock that a pass holds while it has changed a network. It is re-entrant."""
    return _lock


def local_hook(hook: Callable[..., Any]) -> Callable[..., Any]:
    """Return a hook for torch's `register_*_hook` that does nothing in other threads."""
    thread = threading.get_ident()
    return lambda *args: hook(*args) if threading.get_ident() == thread else None


@contextmanager
def intercepted(
    module: nn.Module, method: Literal["forward", "_call_impl"], replacement: Callable[..., Any]
) -> Iterator[None]:
    """Call `replacement(original, *args, **kwargs)` in place of one of the module's methods.

    Unlike a hook, this can skip the module's work. Replacing `_call_impl` also skips its hooks.
    """
    thread = threading.get_ident()
    with exclusive_pass():
        original, overridden = getattr(module, method), vars(module).get(method)

        def call(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() == thread:
                return replacement(original, *args, **kwargs)
            return original(*args, **kwargs)

        vars(module)[method] = call
        try:
            yield
        finally:
            if overridden is None:
                del vars(module)[method]
            else:
                vars(module)[method] = overridden
