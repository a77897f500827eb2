"""The device that `TOKENCX_DEVICE` names."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

import torch

from tokencx_core.errors import InvalidSetting
from tokencx_core.settings import Settings
from tokencx_worker.engine.cuda import NoCard, UnusableCard, check_card, set_up_cuda

log = logging.getLogger(__name__)

_is_guest = ContextVar("is_guest", default=False)


@contextmanager
def as_guest() -> Iterator[None]:
    """In a user's own process, `choose_device` must leave torch's global switches as they are."""
    token = _is_guest.set(True)
    try:
        yield
    finally:
        _is_guest.reset(token)


def choose_device(settings: Settings) -> torch.device:
    """Return the device. This also applies `TOKENCX_THREADS`, and sets torch up for a GPU."""
    if settings.threads is not None and not _is_guest.get():
        torch.set_num_threads(settings.threads)
    name = settings.device.strip().lower()
    if name == "cpu":
        return torch.device("cpu")
    match = re.fullmatch(r"auto|cuda(?::([0-9]+))?", name)
    if match is None:
        raise InvalidSetting(f"TOKENCX_DEVICE is {name!r}; use auto, cpu, cuda or cuda:N.")
    index = int(match[1] or 0)
    try:
        check_card(index)
    except (NoCard, UnusableCard) as error:
        if name != "auto":
            raise InvalidSetting(
                f"TOKENCX_DEVICE is {name!r}, but {error}. Or use auto or cpu."
            ) from error
        if isinstance(error, UnusableCard):
            _warn_once(f"Running on the CPU, since {error}.")
        return torch.device("cpu")
    if not _is_guest.get():
        set_up_cuda(tf32=settings.precision == "fast")
    return torch.device("cuda", index)


@cache
def _warn_once(line: str) -> None:
    log.warning("%s", line)
