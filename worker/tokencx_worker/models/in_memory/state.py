"""Tells whether a user's module has changed, so that what was found out about it can be reused."""

import hashlib
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import is_not
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from tokencx_worker.engine.networks import fingerprint

_MOST_FINDINGS = 16  # of one module; each input size has its own
_SAMPLED = 64  # values of each tensor
_SETTINGS = {bool, int, float, str}
_is_present: Any = partial(is_not, None)


@dataclass
class ModuleCache:
    """What is known of a module for as long as its structure stays the same.

    Attributes:
        copied: The module's tensors that a fast twin holds copies of, and their sums then.
        fingerprints: By network, the state of the weights and their fingerprint in that state.
    """

    structure: object
    findings: dict[Hashable, Any] = field(default_factory=dict)
    copied: tuple[Sequence[Tensor], bytes] = ((), b"")
    fingerprints: dict[str, tuple[object, str]] = field(default_factory=dict)

    def keep(self, key: Hashable, findings: object) -> None:
        self.findings[key] = findings
        if len(self.findings) > _MOST_FINDINGS:
            del self.findings[next(iter(self.findings))]

    def watch(self, tensors: Sequence[Tensor]) -> None:
        """End this cache when one of these tensors changes."""
        self.copied = tensors, _sums(tensors)


_caches: WeakKeyDictionary[nn.Module, ModuleCache] = WeakKeyDictionary()


def cache_of(module: nn.Module) -> ModuleCache:
    """Return the module's cache, which is new if the module has changed. Hold `exclusive_pass`."""
    structure, cache = _structure(module), _caches.get(module)
    if cache is None or cache.structure != structure or cache.copied[1] != _sums(cache.copied[0]):
        cache = _caches[module] = ModuleCache(structure)
    return cache


def fingerprint_of(module: nn.Module, twin: nn.Module | None = None) -> str:
    """Return the fingerprint of the module's weights and active adapters, or of its twin's.

    Hashing takes about as long as a pass, so it is repeated only after the weights have changed.
    """
    cache, which = _caches.get(module) or cache_of(module), "twin" if twin else "module"
    adapters = [
        repr(
            [
                vars(part)[name]
                for name in ("_active_adapter", "_disable_adapters")
                if name in vars(part)
            ]
        )
        for part in module.modules()
        if "_active_adapter" in vars(part)
    ]
    state = weights_state(module), adapters
    if cache.fingerprints.get(which, (None,))[0] != state:
        digest = fingerprint(twin or module)
        if adapters:
            digest = hashlib.sha256("".join([digest, *adapters]).encode()).hexdigest()
        cache.fingerprints[which] = state, digest
    return cache.fingerprints[which][1]


def weights_state(module: nn.Module) -> object:
    """A write through `.data` leaves a tensor's version as it was, so values are sampled too."""
    tensors = [each for each in _tensors(module) if each.numel()]
    versions = [(each.data_ptr(), each.is_inference() or each._version) for each in tensors]
    rows = (each.detach().reshape(-1) for each in tensors)
    return versions, _sums([row[:: len(row) // _SAMPLED + 1] for row in rows])


def _structure(module: nn.Module) -> object:
    """Every call pays for this, so it reads the modules' dictionaries in one walk."""
    found: list[object] = []
    for part in module.modules():
        own = vars(part)
        found += id(part), id(own.get("forward")), *part._forward_hooks, *part._forward_pre_hooks
        found += *part._backward_hooks, *part._backward_pre_hooks
        found += [v for name, v in own.items() if type(v) in _SETTINGS and name != "training"]
        for each in filter(_is_present, (*part._parameters.values(), *part._buffers.values())):
            found += each.data_ptr(), each.dtype, each.shape
    labels = getattr(getattr(module, "config", None), "id2label", None)
    return found, repr((labels, getattr(module, "pretrained_cfg", None))), has_global_hooks()


def has_global_hooks() -> bool:
    """Whether any hook is registered for all modules."""
    return bool(nn.modules.module._has_any_global_hook())


def _tensors(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]


def _sums(tensors: Sequence[Tensor]) -> bytes:
    sums = [each.sum().float().to(tensors[0].device) for each in tensors]
    return torch.stack(sums).cpu().numpy().tobytes() if sums else b""
