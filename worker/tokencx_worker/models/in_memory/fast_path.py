"""The fast path for a plain ViT in memory, where it provably computes what the module does.

That takes three things. Every layer is of a class that its library ships, no layer has a hook or a
replaced `forward`, and a pass through the *twin* gives the module's own output. The twin is a timm
ViT that shares the module's weights.
"""

import copy
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from timm.models.deit import VisionTransformerDistilled
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from tokencx_core.errors import TokencxError, UnsupportedModel
from tokencx_worker.engine.networks import network_from_weights, vit_checks
from tokencx_worker.engine.networks.hooks import local_hook
from tokencx_worker.engine.networks.matmul import Multiply, OneDnnProducts, Products, has_onednn
from tokencx_worker.engine.networks.outputs import NoLogits
from tokencx_worker.engine.networks.user_module import CallPlan, ModuleFailed, UserModule
from tokencx_worker.engine.networks.vit import SplitViT
from tokencx_worker.models.checkpoint import Choices
from tokencx_worker.models.importers import read_layout
from tokencx_worker.models.importers.state_dict import fill
from tokencx_worker.models.in_memory.state import ModuleCache, has_global_hooks
from tokencx_worker.models.modules import ZERO_SHOT, attention_heads, checkpoint_of
from tokencx_worker.models.zero_shot import without_text

_LIBRARIES = "torch.nn.modules.", "timm.", "transformers.", "torchvision."
_VIT_TYPES = "vit", "deit", "dinov2", "dinov2_with_registers", "ijepa", "clip", "siglip"
_CHECKED_TOKENS = 12  # blocks treat any number of tokens alike, so the check takes only these
_TOLERANCE = 1e-4  # of the largest output


class LiveProducts(OneDnnProducts):
    """oneDNN's products with no packed copy of the weights, which training would outdate."""

    @classmethod
    def best_for(cls, weight: Tensor) -> Products:
        return cls() if has_onednn(weight) else Products()

    def backward_product(self, layer: nn.Linear) -> Multiply:
        return lambda rows: rows @ layer.weight


def holds_plain_vit(module: nn.Module) -> bool:
    """Whether the module is, or contains, a plain ViT of timm, torchvision or transformers."""
    return any(map(_is_plain_vit, module.modules()))


def fast_twin(module: nn.Module, images: Tensor, choices: Choices, cache: ModuleCache) -> Any:
    """Return the module's twin for inputs like `images`, or None if the module itself must run."""
    if type(module).__name__ in ZERO_SHOT:  # their forward takes texts too, so only a twin can run
        if not _is_unmodified(module):
            raise UnsupportedModel(
                f"This {type(module).__name__} has hooks or adapters, or is not in float32. "
                "Wrap it in a module whose forward takes images alone and returns the logits."
            )
        return _converted(module, images, choices, cache)
    if not (_is_plain_vit(module) and _is_unmodified(module)):
        return None
    with suppress(TokencxError, RuntimeError, ModuleFailed, NoLogits, LookupError):
        if type(module) in (VisionTransformer, VisionTransformerDistilled):
            twin = _shared(vit_checks.simplified(_frozen_view(module)), module, cache)
        else:
            twin = _converted(module, images, choices, cache)
        if vit_checks.can_split(twin) and _agrees(twin, module, images):
            return twin
    return None


def _is_plain_vit(module: nn.Module) -> bool:
    kind = getattr(getattr(module, "config", None), "model_type", "")
    return (
        isinstance(module, VisionTransformer)
        or type(module).__module__ == "torchvision.models.vision_transformer"
        or (
            hasattr(module, "base_model_prefix")
            and kind.removesuffix("_vision_model") in _VIT_TYPES
        )
    )


def _is_unmodified(module: nn.Module) -> bool:
    def is_stock(part: nn.Module) -> bool:
        hooks = part._forward_hooks, part._forward_pre_hooks
        return (
            type(part).__module__.startswith(_LIBRARIES)
            and not any((*hooks, part._backward_hooks, part._backward_pre_hooks))
            and not any(callable(getattr(type(part), name, None)) for name in vars(part))
        )

    device = next(module.parameters()).device
    return (
        not has_global_hooks()
        and all(map(is_stock, module.modules()))
        and all(
            (type(each), each.dtype, each.device) == (nn.Parameter, torch.float32, device)
            for each in module.parameters()
        )
    )


def _frozen_view(module: nn.Module) -> nn.Module:
    """Return a copy of the layers, in evaluation mode, on the same weights."""
    view = copy.copy(module)
    vars(view).update(
        {n: copy.copy(own) for n, own in vars(module).items() if isinstance(own, dict)}
    )
    view._modules = {n: None if m is None else _frozen_view(m) for n, m in module._modules.items()}
    for name, own in module.named_parameters(recurse=False):
        view._parameters[name] = nn.Parameter(own.detach(), requires_grad=False)
    view.training = False
    return view


def _converted(module: nn.Module, images: Tensor, choices: Choices, cache: ModuleCache) -> Any:
    checkpoint = checkpoint_of(module, with_files=type(module).__name__ in ZERO_SHOT)
    checkpoint, choices, text_head = without_text(checkpoint, choices)
    heads = None if checkpoint.config else attention_heads(module)
    layout = read_layout(checkpoint, replace(choices, heads=heads))
    layout.resize((images.shape[2], images.shape[3]))
    weights = fill(layout, checkpoint.config, choices)
    weights |= text_head.placed(layout) if text_head else {}
    twin = network_from_weights(layout.architecture, weights, **layout.arguments)
    return _shared(vit_checks.simplified(twin.to(images.device)), module, cache)


def _shared(twin: Any, module: nn.Module, cache: ModuleCache) -> Any:
    """Have the cache watch those weights of the module that the twin does not share."""
    shared = {each.data_ptr() for each in twin.parameters()}
    cache.watch([each.detach() for each in module.parameters() if each.data_ptr() not in shared])
    twin.has_sinks = UserModule(module, CallPlan()).has_sinks
    return twin


@torch.no_grad()
def _agrees(twin: Any, module: nn.Module, images: Tensor) -> bool:
    vit = SplitViT(twin, (0, 0, 0), (1, 1, 1), Products())
    if vit.size != images.shape[2:] or vit.depth < 2:
        return False
    lists = (each for each in module.modules() if isinstance(each, nn.Sequential | nn.ModuleList))
    first = next((each[0] for each in lists if len(each) == vit.depth), module)
    entering = []

    def shorten(block: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        entering.append(inputs[0])
        return inputs[0][:, :_CHECKED_TOKENS], *inputs[1:]

    with first.register_forward_pre_hook(local_hook(shorten)):
        expected = UserModule(module, CallPlan(classes=twin.num_classes))(images)
    tokens = vit.embed(images)
    pairs = (tokens, entering[0]), (vit.tail(tokens[:, :_CHECKED_TOKENS], 0)[0], expected)
    # CUDA's convolutions round to three digits by default, and the twin's embedding does not.
    tolerance = _TOLERANCE * (30 if images.is_cuda else 1)
    return all(
        ours.shape == own.shape and bool((ours - own).abs().max() <= tolerance * own.abs().max())
        for ours, own in pairs
    )
