"""The model behind an `Explainer`: a user's module as it is now, or one that was stored."""

import copy
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from traceback import walk_stack
from typing import Any

import torch
from torch import Tensor, nn

from tokencx.notebook.keywords import ModelKeywords
from tokencx.notebook.preprocessing import Prepared, Preprocessor
from tokencx_core.catalog import BUILT_IN, ModelSpec, find_model
from tokencx_core.errors import InvalidOption, TokencxError, UnsupportedModel, option, spell
from tokencx_core.settings import load_settings
from tokencx_worker.engine.networks.hooks import exclusive_pass
from tokencx_worker.engine.networks.outputs import BadTarget, NoLogits
from tokencx_worker.engine.networks.user_module import ModuleFailed, copy_of, unwrapped
from tokencx_worker.models.device import as_guest
from tokencx_worker.models.in_memory import Function, ModuleOptions, load_module, name_of
from tokencx_worker.models.in_memory.own_preprocessing import (
    OwnPreprocessing,
    input_channels,
    own_preprocessing,
)
from tokencx_worker.models.in_memory.saving import converted_like
from tokencx_worker.models.in_memory.state import fingerprint_of
from tokencx_worker.models.loaded import LoadedModel, load_model
from tokencx_worker.models.loading import read_weights
from tokencx_worker.models.preprocessing import Preprocessing

# The first value of the head's bias tells these weights from others, without hashing them all.
_BUILT_IN_MARKS = {"vit_b16_orig": -0.0067698159255087376}


class LiveModule:
    """A user's module. Each call of `load` gives it as it is at that moment."""

    def __init__(self, module: nn.Module, keywords: ModelKeywords, device: str | None) -> None:
        self.module, self._keywords, self._device = unwrapped(module), keywords, device
        self.name = name_of(self.module)
        if all(each.is_meta for each in module.parameters()):
            raise UnsupportedModel(f"{self.name} has no weights; load them first.")

    def preprocessor(self) -> Preprocessor:
        own = OwnPreprocessing() if self._keywords.transform else own_preprocessing(self.module)
        return Preprocessor(own, self._keywords, input_channels(self.module))

    def load(
        self,
        example: Prepared,
        preprocessor: Preprocessor,
        target: Function | None = None,
        *,
        fast_path: bool = True,
    ) -> LoadedModel:
        """Return the model for inputs of the example's size. `identified` adds its fingerprint."""
        own, (mean, std) = self._keywords, example.levels
        options = ModuleOptions(own.labels, own.activation, own.block, own.output, target)
        settings = replace(preprocessor.settings or Preprocessing((0, 0)), mean=mean, std=std)
        model, notes = load_module(
            self._on_device(), example.tensor, settings, options, fast_path=fast_path
        )
        if notes:
            warn(" ".join(notes))
        spec = model.spec.model_copy(update={"bit_depth": own.bit_depth})
        if (built_in := self._built_in(model)) is not None:  # it gets that model's banks
            spec = spec.model_copy(update={"name": built_in.name})
            return replace(model, spec=spec, fingerprint=built_in.fingerprint or "")
        return replace(model, spec=spec)

    def identified(self, model: LoadedModel) -> LoadedModel:
        """Return the model with the fingerprint that banks and saved concepts are tied to."""
        return replace(model, fingerprint=model.fingerprint or fingerprint_of(self.module))

    def to_store(
        self, name: str, model: LoadedModel, settings: Preprocessing
    ) -> tuple[ModelSpec, dict[str, Tensor]]:
        """Return a description and weights that give the model's outputs without the module."""
        if self._keywords.output:
            raise InvalidOption(
                f"A model with {option('output')} cannot be saved; wrap it in a module whose "
                "forward returns the logits."
            )
        return converted_like(name, self.module, model, settings)

    def training_photos(self) -> None:
        """Nothing records which photos a module was trained on."""

    @contextmanager
    def private_copy(self, model: LoadedModel) -> Iterator[tuple[LoadedModel, nn.Module]]:
        """Yield the model on a frozen copy of the module that may be tuned, and that copy."""
        network = copy.deepcopy(model.backbone.network)
        module = network.get_submodule("module")
        yield replace(model, backbone=model.backbone.on(network)), module
        for own, original in zip(module.parameters(), self.module.parameters(), strict=True):
            own.requires_grad_(original.requires_grad)

    def _on_device(self) -> nn.Module:
        own = next(self.module.parameters()).device
        try:
            wanted = torch.empty(0, device=self._device or (own if own.type == "cuda" else "cpu"))
        except (RuntimeError, AssertionError) as error:
            cause = str(error).splitlines()[0]
            raise InvalidOption(
                f"{option('device', self._device)} cannot be used: {cause}"
            ) from None
        # Weights that were loaded under `inference_mode` can take no part in a gradient.
        if wanted.device == own and not next(self.module.parameters()).is_inference():
            return self.module
        if wanted.device != own and not self._device:
            warn(f"tokencx does not run on {own.type}, so a copy of {self.name} runs on the CPU.")
        return copy_of(self.module).to(wanted.device)

    def _built_in(self, model: LoadedModel) -> ModelSpec | None:
        if (vit := model.backbone.vit) is None or model.spec.labels is not None:
            return None
        for name, mark in _BUILT_IN_MARKS.items():
            spec, bias = BUILT_IN[name], getattr(vit.network.head, "bias", None)
            is_marked = bias is not None and float(bias[0]) == mark and vit.size == spec.size
            if is_marked and fingerprint_of(self.module, vit.network) == spec.fingerprint:
                return spec
        return None


class StoredModel:
    """A built-in model, or one that `models add` or `Explainer.save` stored."""

    def __init__(self, name: str, home: Any, keywords: ModelKeywords, device: str | None) -> None:
        if extra := keywords.model_fields_set - {"preprocessed"}:
            raise InvalidOption(
                f"A stored model has its own settings; leave out {option(min(extra))}."
            )
        self.name, self.settings = name, load_settings(home=home, device=device)
        self.spec = find_model(self.settings.home, name)
        self._keywords = keywords.model_copy(update={"bit_depth": self.spec.bit_depth})
        self.model = load_model(self.settings, self.spec, may_be_fast=True)

    @property
    def home(self) -> Path:
        return self.settings.home

    def preprocessor(self) -> Preprocessor:
        spec = self.spec
        own = Preprocessing(spec.size, spec.mean, spec.std, spec.crop, spec.resample)
        return Preprocessor(OwnPreprocessing(own), self._keywords, 3)

    def load(
        self,
        example: Prepared,
        preprocessor: Preprocessor,
        target: Function | None = None,
        *,
        fast_path: bool = True,
    ) -> LoadedModel:
        if target:
            raise InvalidOption(f"A function as {option('target')} needs the module itself.")
        if (size := tuple(example.tensor.shape[1:])) != self.spec.size:
            raise InvalidOption(
                f"The tensor has the size {size}, and {self.name} takes {self.spec.size}; "
                "pass the photo itself."
            )
        return self.model

    def identified(self, model: LoadedModel) -> LoadedModel:
        return model

    def training_photos(self) -> frozenset[str] | None:
        from tokencx_worker.models.probing import training_photos

        return training_photos(self.home, self.spec)

    @contextmanager
    def private_copy(self, model: LoadedModel) -> Iterator[tuple[LoadedModel, nn.Module]]:
        own = load_model(self.settings, self.spec)
        yield replace(own, spec=model.spec, reader=model.reader), own.backbone.network

    def to_store(
        self, name: str, model: LoadedModel, settings: Preprocessing
    ) -> tuple[ModelSpec, dict[str, Tensor]]:
        own: dict[str, Any] = dict.fromkeys(
            ("repository", "revision", "published_id", "bare_fingerprint")
        )
        own |= {"name": name, "layout": "timm", "fingerprint": model.fingerprint}
        return self.spec.model_copy(update=own), read_weights(self.home, self.spec)


def warn(text: str) -> None:
    """Show a note as a warning at the user's own line, where Python shows it once."""
    frames = (frame.f_globals.get("__package__") for frame, _ in walk_stack(sys._getframe()))
    own = sum(1 for _ in takewhile(lambda name: name == __package__, frames))
    warnings.warn(spell(text, "python"), stacklevel=own + 1)


@contextmanager
def working(name: str) -> Iterator[None]:
    """Shield the work from torch's settings, and torch's settings from the work.

    The caller's `inference_mode`, `autocast`, default type and default device do not reach in, and
    its random state does not move. No switch of precision is read or set.
    """
    with ExitStack() as stack:
        with exclusive_pass():
            if (dtype := torch.get_default_dtype()) != torch.float32:  # one for all threads
                stack.enter_context(exclusive_pass())
                stack.callback(torch.set_default_dtype, dtype)
                torch.set_default_dtype(torch.float32)
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        stack.enter_context(as_guest())
        stack.enter_context(torch.inference_mode(False))
        cards = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
        stack.enter_context(torch.random.fork_rng(devices=cards))
        for device in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, enabled=False))
        try:
            yield
        except ModuleFailed as error:
            raise UnsupportedModel(
                f"{name} {error}. Check the input's size and channels, or pass the part of the "
                "model that takes images alone."
            ) from error.__cause__
        except NoLogits as error:
            raise UnsupportedModel(
                f"{name} {error}. Give {option('output')} a function that picks the logits, or "
                f"{option('target')} one that gives the value to explain."
            ) from None
        except BadTarget as error:
            raise InvalidOption(f"The target function {error}.") from error.__cause__
        except RuntimeError as error:
            if "use_reentrant" in str(error):
                raise UnsupportedModel(
                    f"{name} checkpoints its gradients with use_reentrant=True; set that to False."
                ) from error
            if "fork-based multiprocessing" not in str(error):
                raise
            raise TokencxError(
                "torch computes no gradient in a fork of a process that has computed one. Start "
                "the workers with 'spawn', or explain nothing before the fork."
            ) from error
