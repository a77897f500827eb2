"""Any timm architecture: one that is named, or one whose tensors have the checkpoint's shapes."""

import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import timm
import torch
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor

from tokencx_core.errors import UnsupportedModel, option
from tokencx_worker.engine.networks import classifier_names, empty_network
from tokencx_worker.models import preprocessing
from tokencx_worker.models.checkpoint import Choices
from tokencx_worker.models.importers import vits
from tokencx_worker.models.importers.layout import Layout
from tokencx_worker.models.importers.parts import Parts, Tensors, listed, prefixes_of, split
from tokencx_worker.models.loading import as_timm_reads
from tokencx_worker.models.preprocessing import pair

_USUAL_WRAPPERS = re.compile(r"((state_dict|model|timm_model|backbone|net)\.)*")

# torchvision's other networks, and the timm networks that have the same tensors in the same order.
_TF = {"pad_type": ""}
TORCHVISION: dict[str, tuple[str, dict[str, Any]]] = {
    "mobilenet_v2": ("mobilenetv2_100", {}),
    "mobilenet_v3_small": ("mobilenetv3_small_100", {"bn_eps": 1e-3}),
    "mobilenet_v3_large": ("mobilenetv3_large_100", {"bn_eps": 1e-3}),
    **{f"efficientnet_v2_{size}": (f"tf_efficientnetv2_{size}", _TF) for size in "sml"},
    **{f"densenet{depth}": (f"densenet{depth}", {}) for depth in (121, 161, 169, 201)},
    **{f"vgg{n}{bn}": (f"vgg{n}{bn}", {}) for n in (11, 13, 16, 19) for bn in ("", "_bn")},
}


def is_timm_name(name: object) -> bool:
    return isinstance(name, str) and bool(re.fullmatch(r"\w[\w.-]*", name)) and timm.is_model(name)


def from_name(
    name: str, weights: Mapping[str, Tensor], config: Mapping[str, Any], choices: Choices
) -> Layout:
    if not is_timm_name(name):
        raise UnsupportedModel(
            f"timm {timm.__version__} has no {name!r}; give its timm name with "
            f"{option('architecture')}."
        )
    arguments = dict(config.get("model_args") or {})
    if forbidden := [key for key in arguments if key.startswith(("pretrained", "checkpoint"))]:
        raise UnsupportedModel(f"model_args may not load other weights; delete {forbidden[0]}.")
    if pooling := config.get("global_pool"):
        arguments.setdefault("global_pool", pooling)
    arguments.pop("in_chans", None)  # the weights show it
    try:
        network = _empty(name, arguments)
    except (TypeError, ValueError, LookupError, RuntimeError, AssertionError) as error:
        raise UnsupportedModel(
            f"timm cannot build {name} ({' '.join(str(error).split())[:200]}); "
            "correct the name, or the config's model_args and global_pool."
        ) from error
    parts = _parts_for(network, weights)
    given = config.get("pretrained_cfg") or (config if "input_size" in config else {})
    own = {**network.pretrained_cfg, **given}
    size = pair(arguments.get("img_size") or own["input_size"][-2:])
    usual, notes = preprocessing.from_timm(own, size)
    layout = Layout(name.partition(".")[0], arguments, parts, usual, "mean" in given, notes=notes)
    if isinstance(network, VisionTransformer) and vits.PATCHES in parts.inside:
        _describe_vit(layout, network, choices)
    elif own.get("fixed_input_size") and (choices.input_size or size) != size:
        layout.patch = 1
    if not (pooling or choices.pooling or "architecture" in config):
        layout.notes.append(
            f"No file gives the pooling, so {name}'s own is assumed: see {option('pooling')}."
        )
    return layout


def _describe_vit(layout: Layout, network: Any, choices: Choices) -> None:
    arguments, weights = layout.arguments, layout.parts.inside
    if "fc_norm.weight" in weights and network.global_pool == "token":
        arguments.setdefault("global_pool", "avg")
    arguments |= {"fc_norm": "fc_norm.weight" in weights, "dynamic_img_size": False}
    if "siglip" in layout.architecture:
        arguments["has_sinks"] = True
    if choices.heads:
        arguments["num_heads"] = vits.checked_heads(choices.heads, network.embed_dim)
    patch, size = vits.patch_of(weights), layout.preprocessing.size
    layout.patch, layout.grid = patch, (size[0] // patch, size[1] // patch)
    if "pos_embed" in weights:
        count = weights["pos_embed"].shape[1]
        count -= 0 if network.no_embed_class else network.num_prefix_tokens
        grid, notes = vits.grid_of([count], patch, size, choices.input_size)
        if grid != layout.grid:  # fine-tuned at another size
            layout.preprocessing = layout.preprocessing.at((grid[0] * patch, grid[1] * patch))
        layout.grid, layout.notes = grid, layout.notes + notes


def as_configured(layout: Layout, config: Mapping[str, Any]) -> Layout:
    """A layout that the shapes gave, with what a config of timm says beside the architecture."""
    if pooling := config.get("global_pool"):
        layout.arguments["global_pool"] = pooling
    if given := config.get("pretrained_cfg"):
        size = pair(given.get("input_size", layout.preprocessing.size)[-2:])
        layout.preprocessing, notes = preprocessing.from_timm(given, size)
        layout.knows_preprocessing, layout.notes = "mean" in given, layout.notes + notes
    return layout


def has_its_shapes(layout: Layout) -> bool:
    wanted = _backbone(_empty(layout.architecture, layout.arguments))
    wanted.pop("pos_embed", None)  # which follows the input size
    # A deeper network has all of a shallower one's tensors.
    numbered = {re.sub(r"\d+", "#", name) for name in wanted}
    others = (name for name in layout.parts.inside if name not in wanted)
    is_deeper = any(re.sub(r"\d+", "#", name) in numbered for name in others)
    return not is_deeper and has_all(layout.parts.inside, "", wanted)


def from_torchvision(weights: Mapping[str, Tensor]) -> Layout | None:
    """None unless the tensors are those of a network in `TORCHVISION`."""
    from torchvision.models import get_model

    prefixes = prefixes_of(weights, r"features\.(0\.0|0|conv0)\.weight")
    for name, (architecture, arguments) in TORCHVISION.items() if prefixes else ():
        with torch.device("meta"):
            theirs = dict(list(get_model(name).state_dict().items())[:-2])  # without the classifier
        if fitting := [prefix for prefix in prefixes if has_all(weights, prefix, theirs)]:
            parts, ours = split(weights, fitting), _backbone(_empty(architecture, arguments))
            pairs = dict(zip(theirs, ours, strict=True))
            parts.rename({f"^{re.escape(old)}$": f"/{new}" for old, new in pairs.items()})
            parts.rename({"^/": ""})
            if name.startswith("vgg"):  # timm's first dense layer is a convolution
                dense = "pre_logits.fc1.weight"
                parts.inside[dense] = parts.inside[dense].view(ours[dense].shape)
            notes = [f"The tensors are those of torchvision's {name}, which is assumed."]
            own = as_torchvision_crops(name)
            return Layout(architecture, dict(arguments), parts, own, notes=notes)
    return None


def as_torchvision_crops(name: str) -> preprocessing.Preprocessing:
    """The preprocessing of the weights that torchvision publishes for this model."""
    from torchvision.models import get_model_weights

    usual = get_model_weights(name).DEFAULT.transforms()
    size, fraction = pair(usual.crop_size[0]), usual.crop_size[0] / usual.resize_size[0]
    return preprocessing.imagenet(size, usual.interpolation.value, fraction)


def from_shapes(weights: Mapping[str, Tensor], choices: Choices) -> Layout | None:
    """The plainest timm architecture with such tensors, if there is one."""
    if not (names := sorted(_fitting_names(weights), key=lambda name: (len(name), name))):
        return None
    layout = from_name(names[0], weights, {}, choices)
    others = f" So do those of {listed(names[1:], most=8)}." if names[1:] else ""
    layout.notes.append(
        f"No file names the architecture. The tensors of timm's {names[0]} fit, so it is "
        f"assumed.{others} See {option('architecture')}."
    )
    return layout


def _fitting_names(weights: Mapping[str, Tensor]) -> Iterator[str]:
    stems = [name for name, t in weights.items() if t.ndim == 4 and t.shape[1] == 3]
    stems = stems or [name for name, t in weights.items() if t.ndim == 4 and t.shape[1] == 1]
    found: dict[str, int] = {}
    for name in timm.list_models() if stems else ():
        first = getattr(timm.get_pretrained_cfg(name), "first_conv", None)
        first = first if isinstance(first, str | None) else next(iter(first), None)
        if first and (prefixes := prefixes_of(stems, re.escape(f"{first}.weight"))):
            with suppress(Exception), warnings.catch_warnings(action="ignore"):  # not on "meta"
                tensors = _backbone(_empty(name, {}))
                if any(has_all(weights, prefix, tensors) for prefix in prefixes):
                    found[name] = len(tensors)
    return (name for name, count in found.items() if count == max(found.values()))


def _empty(name: str, arguments: Mapping[str, Any]) -> Any:
    return empty_network(name, **{**arguments, "num_classes": 1})


def _backbone(network: Any) -> dict[str, Tensor]:
    heads = tuple(f"{name}." for name in classifier_names(network))
    return {name: t for name, t in network.state_dict().items() if not name.startswith(heads)}


def has_all(weights: Mapping[str, Tensor], prefix: str, wanted: Mapping[str, Tensor]) -> bool:
    """The colours that a first convolution takes may differ."""

    def fits(found: Tensor | None, shape: torch.Size) -> bool:
        if found is not None and len(shape) == found.ndim == 4 and shape[1] == 3:
            return (len(found), found.shape[2:]) == (shape[0], shape[2:])
        return found is not None and found.shape == shape

    counted = (name for name in wanted if not name.endswith("num_batches_tracked"))
    return all(fits(weights.get(prefix + name), wanted[name].shape) for name in counted)


def _parts_for(network: Any, weights: Mapping[str, Tensor]) -> Parts:
    wanted = [name for name in _backbone(network) if not name.endswith("num_batches_tracked")]
    prefixes = [
        prefix
        for prefix in prefixes_of(weights, re.escape(wanted[0]))
        if 2 * sum(prefix + name in weights for name in wanted) > len(wanted)
    ]
    usual = (found[0] for name in weights if (found := _USUAL_WRAPPERS.match(name)))
    parts = split(weights, prefixes or [max(usual, key=len, default="")])
    if any(name not in parts.inside for name in wanted):  # timm's own older names, perhaps
        with suppress(LookupError, AttributeError, RuntimeError):
            parts.inside = Tensors(as_timm_reads(parts.inside, network))
    if 2 * sum(name in parts.inside for name in wanted) <= len(wanted):
        raise UnsupportedModel(
            f"The tensors are not those of timm's {network.pretrained_cfg['architecture']}, which "
            f"start with {wanted[0]}; name the right model with {option('architecture')}, or name "
            "none."
        )
    return parts
