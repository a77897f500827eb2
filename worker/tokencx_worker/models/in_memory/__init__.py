"""Loads a user's module, as it is in memory, as a `LoadedModel` that shares its weights."""

import re
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pydantic import PrivateAttr
from torch import Tensor, nn

from tokencx_core.catalog import Activation, ModelSpec, Stage, View
from tokencx_core.errors import InvalidOption, UnsupportedModel, option
from tokencx_core.models import with_activation
from tokencx_worker.engine.memory import pass_size
from tokencx_worker.engine.methods.backbone import Backbone
from tokencx_worker.engine.networks import vit_checks
from tokencx_worker.engine.networks.cuts import Anatomy, CannotCut, find_cuts
from tokencx_worker.engine.networks.hooks import exclusive_pass
from tokencx_worker.engine.networks.stages import SplitModule
from tokencx_worker.engine.networks.user_module import CallPlan, UserModule
from tokencx_worker.engine.networks.vit import SplitViT
from tokencx_worker.models.activations import choose_activation
from tokencx_worker.models.checkpoint import Choices
from tokencx_worker.models.converting import vit_block
from tokencx_worker.models.feature_maps import stage_block
from tokencx_worker.models.in_memory.fast_path import LiveProducts, fast_twin, holds_plain_vit
from tokencx_worker.models.in_memory.state import ModuleCache, cache_of
from tokencx_worker.models.labels import choose_labels
from tokencx_worker.models.loaded import LoadedModel
from tokencx_worker.models.modules import config_of
from tokencx_worker.models.preprocessing import Preprocessing

Function = Callable[[Any], Tensor]


class PlacedSpec(ModelSpec):
    """A description whose view of a photo comes from a function, as with a user's transform."""

    _place: Callable[[int, int], View] = PrivateAttr()

    @classmethod
    def of(cls, spec: ModelSpec, place: Callable[[int, int], View]) -> "PlacedSpec":
        placed = cls.model_construct(**vars(spec))
        placed._place = place
        return placed

    def view(self, width: int, height: int) -> View:
        return self._place(width, height)


@dataclass(frozen=True)
class ModuleOptions:
    """What the user says about a module. See `tokencx.Explainer` for the fields."""

    labels: tuple[str, ...] | None = None
    activation: Activation | None = None
    block: int | None = None
    output: Function | None = None
    target: Function | None = None


@dataclass(frozen=True)
class _Findings:
    """What one pass showed of a module. It holds no reference to the module."""

    spec: ModelSpec
    notes: tuple[str, ...]
    plan: CallPlan
    anatomy: Anatomy | None = None
    twin: nn.Module | None = None


def load_module(
    module: nn.Module,
    example: Tensor,
    preprocessing: Preprocessing,
    options: ModuleOptions,
    *,
    fast_path: bool = True,
) -> tuple[LoadedModel, Sequence[str]]:
    """Return the module as a model, and notes on what was assumed. Its fingerprint is empty.

    The first call for an input size runs the module once. Later calls reuse what that pass showed,
    until a layer, a hook or a setting of the module changes.

    Args:
        module: The user's module. It is not copied or changed.
        example: One input as the module takes it, [channels, height, width].
        preprocessing: How photos become inputs. Its size is not read.
        options: The labels, the activation and so on.
        fast_path: Whether a plain ViT may run on tokencx's own forward pass.
    """
    with exclusive_pass():
        cache = cache_of(module)
        key = tuple(example.shape), fast_path, *map(_weakly, vars(options).values())
        if is_new := (found := cache.findings.get(key)) is None:
            found = _examine(module, example, options, cache if fast_path else None)
            cache.keep(key, found)
    own = preprocessing
    fields = {"mean": own.mean, "std": own.std, "crop": own.crop, "resample": own.resample}
    spec = found.spec.model_copy(update=fields)
    backbone = _backbone(module, found, spec, options)
    if options.target:  # it may get the output of a whole batch, which must then be one image
        backbone.batch = 1
    batch = 1 if options.target else pass_size(backbone.device)
    return LoadedModel(spec, "", backbone, batch), found.notes if is_new else ()


def _weakly(value: object) -> object:
    """A function may refer to the module, which a cache must not keep alive."""
    try:
        return weakref.ref(value) if callable(value) else value
    except TypeError:
        return object()


def _backbone(
    module: nn.Module, found: _Findings, spec: ModelSpec, options: ModuleOptions
) -> Backbone:
    network = found.twin or UserModule(module, found.plan, options.output, options.target)
    described = spec.mean, spec.std, found.anatomy, len(spec.classes), spec.block
    stages = SplitModule(network, *described) if found.anatomy else None
    is_vit, activation = found.twin is not None, spec.activation
    backbone = Backbone(
        network, spec.mean, spec.std, plain_vit=is_vit, activation=activation, stages=stages
    )
    if is_vit:
        products = LiveProducts.best_for(next(network.parameters()))
        backbone.vit = backbone.split = SplitViT(network, spec.mean, spec.std, products)
    return backbone


def _examine(
    module: nn.Module, example: Tensor, options: ModuleOptions, cache: ModuleCache | None
) -> _Findings:
    channels, height, width = example.shape
    size, config = (height, width), config_of(module)
    images = example[None].expand(-1, 3, -1, -1).to(next(module.parameters()).device)
    if cache and channels == 3 and not (options.output or options.target):
        choices = Choices(labels=options.labels, activation=options.activation)
        if twin := fast_twin(module, images, choices, cache):
            spec, notes = _spec(module, size, twin.num_classes, options, config)
            fields = {
                "family": "vit",
                "fast_path": vit_checks.is_plain(twin),
                "patch_size": twin.patch_embed.patch_size[0],
                "channels": twin.embed_dim,
                "block": vit_block(len(twin.blocks), options.block),
            }
            if not spec.sides:
                return _Findings(spec.model_copy(update=fields), notes, CallPlan(), twin=twin)
    plan, anatomy, outputs = _run_once(module, images, channels, options)
    shown = plan.ending and plan.ending.kind and plan.ending.kind.removeprefix("log_")
    if options.target:
        name = getattr(options.target, "__name__", type(options.target).__name__)
        options = replace(options, labels=(name.strip("<>"),), activation="regression")
    elif shown and not plan.raw:
        if options.activation not in (None, shown):
            raise InvalidOption(
                f"{name_of(module)} ends with a {shown}; leave out {option('activation')}."
            )
        options = replace(options, activation="sigmoid" if shown == "sigmoid" else "softmax")
    spec, notes = _spec(module, size, outputs, options, config)
    if anatomy:
        block = stage_block(anatomy, options.block)
        cut = anatomy.cuts[block - 1]
        fields = {
            "block": block,
            "stage": Stage(layer=cut.layer, grid=cut.layout.grid),
            "channels": cut.layout.channels,
            "patch_size": max(round(height / cut.layout.grid[0]), 1),
        }
        spec = spec.model_copy(update=fields)
    return _Findings(spec, notes, replace(plan, sides=spec.sides), anatomy)


def _run_once(
    module: nn.Module, images: Tensor, channels: int, options: ModuleOptions
) -> tuple[CallPlan, Anatomy | None, int]:
    """Return how to call the module, its cuts if it has any, and the number of its outputs."""
    classes = None if options.labels is None else len(options.labels)
    if classes is None and _is_backbone(module) and not options.output:
        classes = 0
    raw = bool(options.target) or options.activation == "regression" or classes == 0
    logits: list[Tensor] = []
    for through_detach in (False, True):
        plan = CallPlan(channels, classes, raw, through_detach)
        network = UserModule(module, plan, options.output, options.target)
        network.register_forward_hook(lambda _, __, output: logits.append(output))
        try:
            size = images.shape[2], images.shape[3]
            anatomy = find_cuts(network, size, images, as_vit=holds_plain_vit(module))
        except CannotCut:
            anatomy = None
        if logits[-1].requires_grad:
            if anatomy and anatomy.cuts[-1].layout.channels <= 3 and not options.target:
                anatomy = None  # it is only the module's own preprocessing
            return (
                network.plan,
                anatomy,
                0 if classes == 0 and not options.target else len(logits[-1][0]),
            )
    what = "the target function's value" if options.target else "its output"
    raise UnsupportedModel(
        f"No gradient flows through {name_of(module)} from {what} to the image. Pass the network "
        "without the steps that stop it, such as argmax, numpy, quantization or inference_mode."
    )


def _is_backbone(module: nn.Module) -> bool:
    """Whether it is a network of timm or transformers that has no head."""
    if hasattr(module, "base_model_prefix"):
        return getattr(module, "base_model", None) is module
    return hasattr(module, "pretrained_cfg") and getattr(module, "num_classes", None) == 0


def _spec(
    module: nn.Module,
    size: tuple[int, int],
    outputs: int,
    options: ModuleOptions,
    config: dict[str, Any],
) -> tuple[ModelSpec, tuple[str, ...]]:
    """Return the description of a network with no feature map, and notes on what was assumed."""
    labels, notes = choose_labels(outputs, options.labels, config)
    spec = ModelSpec(
        name=name_of(module),
        architecture=name_of(module),
        architecture_args={"num_classes": outputs},
        family="module",
        labels=labels,
        input_size=size[0],
        input_width=None if size[0] == size[1] else size[1],
        patch_size=max(min(size) // 14, 1),
        channels=0,
        block=0,
    )
    if spec.has_head or options.activation:
        activation, assumed = choose_activation(spec.outputs, options.activation, config)
        spec = with_activation(spec, activation)
        notes += assumed if labels is not None else []  # ImageNet's classes exclude each other
    return spec, tuple(notes)


def name_of(module: nn.Module) -> str:
    """Return the module's class name, in the characters that a model's name may have."""
    return re.sub("[^A-Za-z0-9]", "", type(module).__name__)[:64] or "model"
