"""Gives every tensor of a checkpoint its place in the network, or says why it has none."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tokencx_core.errors import InvalidOption, UnsupportedModel, option
from tokencx_worker.engine.networks import TOKEN_AND_MEAN, classifier_names, empty_network
from tokencx_worker.engine.networks.user_module import LUMA
from tokencx_worker.models.checkpoint import Choices
from tokencx_worker.models.importers import own_heads
from tokencx_worker.models.importers.layout import Layout, activation_of
from tokencx_worker.models.importers.own_heads import HeadLayer
from tokencx_worker.models.importers.parts import lacking, listed, shared_modules
from tokencx_worker.models.importers.vits import is_classifier
from tokencx_worker.models.preprocessing import triple

_COUNTERS = "num_batches_tracked"
_COMPUTED = re.compile(
    rf"(^|\.)({_COUNTERS}|position_ids|relative_position_index|attn_mask|mask_token|n_averaged)$"
)
_TRAINING = re.compile(
    r"(^|[._])(criterion|loss(es)?|metrics?|acc(uracy)?|f1|auroc|(class|pos)_weights?|decoder"
    r"|aux|auxlogits|queue|epoch|step|initted)\d*([._]|$)",
    re.IGNORECASE,
)
NORMALISING = re.compile(r"(^|[._])(?<!running_)(mean|std)$")


def fill(layout: Layout, config: Mapping[str, Any], choices: Choices) -> dict[str, Tensor]:
    """The network's whole state dict, in float32. It completes the layout with the head."""
    network, parts = _empty(layout, num_classes=1), layout.parts
    heads = classifier_names(network)
    wanted = network.state_dict()
    own = [name for name in wanted if not name.startswith(tuple(f"{head}." for head in heads))]
    if missing := [n for n in own if n not in parts.inside and not n.endswith(_COUNTERS)]:
        raise lacking(missing)
    weights = {name: parts.inside.pop(name) for name in own if name in parts.inside}
    features = wanted[f"{heads[0]}.weight"].shape[1]
    if len(heads) > 1 and all(f"{head}.weight" in parts.inside for head in heads):
        names = [f"{head}.{kind}" for head in heads for kind in ("weight", "bias")]
        weights |= {name: parts.inside.pop(name) for name in names if name in parts.inside}
        layout.arguments["num_classes"] = len(weights[names[0]])
        _refuse_unknown([*_left_over(layout, own, choices)[0]])
    else:
        layers = _head(layout, features, *_left_over(layout, own, choices), config, choices)
        weights |= _placed(layout, layers, heads, config, choices)
    return _shaped(weights, _empty(layout).state_dict(), layout, choices)


def _empty(layout: Layout, **changes: Any) -> Any:
    return empty_network(layout.architecture, **layout.arguments | changes)


def _left_over(
    layout: Layout, backbone: list[str], choices: Choices
) -> tuple[dict[str, Tensor], set[str]]:
    """What may be a head, under its saved names, and those of the names that were inside."""
    parts = layout.parts
    inside = {parts.saved_name(name): name for name in parts.inside if not _COMPUTED.search(name)}
    rest = {saved: parts.inside[name] for saved, name in inside.items()}
    rest |= {name: tensor for name, tensor in parts.outside.items() if not _COMPUTED.search(name)}
    # Only the part that is not the backbone's own prefix says what a tensor is for.
    own = {name: name.split(".", shared_modules([name, parts.prefix]))[-1] for name in rest}
    if training := [name for name in rest if _TRAINING.search(own[name])]:
        layout.notes.append(f"These serve only training, and are left out: {listed(training)}.")
    rest = {name: tensor for name, tensor in rest.items() if name not in training}
    _take_normalisation(layout, rest, choices)
    modules = {".".join(name.split(".")[:2]) for name in backbone if name.count(".") > 1}
    within = (saved for saved in rest if ".".join(inside.get(saved, "").split(".")[:2]) in modules)
    _refuse_unknown([name for name in within if not inside[name].startswith("head.")])
    return rest, set(inside)


def _take_normalisation(layout: Layout, rest: dict[str, Tensor], choices: Choices) -> None:
    """A wrapper that normalises its input keeps the mean and the std as buffers."""
    found = {m[2]: name for name in rest if (m := NORMALISING.search(name))}
    if len(found) == 2 and all(rest[name].numel() in (1, 3) for name in found.values()):
        values = {kind: rest.pop(name).flatten().tolist() for kind, name in found.items()}
        scale = 255 if max(values["std"]) > 1 else 1
        mean, std = (triple(values[kind], scale) for kind in ("mean", "std"))
        layout.preprocessing = replace(layout.preprocessing, mean=mean, std=std)
        layout.knows_levels = True
        if not (choices.mean and choices.std):
            layout.notes.append(
                f"{found['mean']} and {found['std']} are taken for the input's normalisation: see "
                f"{option('mean')} and {option('std')}."
            )


def _refuse_unknown(names: list[str]) -> None:
    if names:
        modules = list(dict.fromkeys(re.sub(r"\.(weight|bias)$", "", name) for name in names))
        raise UnsupportedModel(
            f"tokencx knows no place for {listed(names)}. If the model's output does not depend "
            f"on that, give {option('ignore', modules[0])}. If it does, name the timm model with "
            f"{option('architecture')}, or merge it into the other weights."
        )


def _head(
    layout: Layout,
    features: int,
    rest: dict[str, Tensor],
    inside: set[str],
    config: Mapping[str, Any],
    choices: Choices,
) -> list[HeadLayer]:
    layers, unknown = own_heads.layers_among(rest, inside)
    _refuse_unknown(unknown)
    idle = [
        each for each in layers if re.search(r"(^|\.)(pooler\.dense|visual_projection)$", each.name)
    ]
    if not (is_classifier(config) or len(idle) == len(layers)):
        idle = []  # in a model of the user's own, it may well run
    tries = [[each for each in layers if each.name not in {one.name for one in idle}]]
    if not all(each.is_inside for each in tries[0]):
        tries.append([each for each in tries[0] if not each.is_inside])
    by_token = layout.arguments.get("global_pool", "token") == "token"
    may_read_both = layout.grid and by_token and not choices.pooling
    for tried in tries:
        for width in (features, 2 * features) if may_read_both else (features,):
            if (found := own_heads.chain(tried, width) if tried else []) is not None:
                if width != features:
                    _read_both(layout, config)
                if unused := [e.name for e in layers if e.name not in {f.name for f in found}]:
                    layout.notes.append(f"No output is taken from {listed(unused)}: left out.")
                return found
    ends = [each for each in layers if each.sizes[0] == features]
    cure = (
        f"Keep one head, and leave out each other one, as with {option('ignore', ends[-1].name)}."
        if len(ends) > 1
        else "Leave out what does not run, or the whole head, as with "
        f"{option('ignore', layers[-1].name)}; `tokencx models probe` fits a new one."
    )
    if choices.pooling and own_heads.chain(layers, 2 * features):
        raise InvalidOption(f"The head reads two poolings at once; leave out {option('pooling')}.")
    raise UnsupportedModel(
        f"The backbone gives {features} features, and the layers {listed(map(str, layers), 8)} "
        f"make no single head for them. {cure}"
    )


def _read_both(layout: Layout, config: Mapping[str, Any]) -> None:
    layout.arguments["global_pool"] = TOKEN_AND_MEAN
    layout.notes = [note for note in layout.notes if option("pooling") not in note]
    if not is_classifier(config):
        layout.notes.append(
            "The head is twice as wide as a token, so it is assumed to read the class token and "
            "then the mean of the patches, as DINOv2's does."
        )


def _placed(
    layout: Layout,
    layers: list[HeadLayer],
    heads: list[str],
    config: Mapping[str, Any],
    choices: Choices,
) -> dict[str, Tensor]:
    layout.arguments["num_classes"] = layers[-1].sizes[1] if layers else 0
    if choices.head_activation and len(layers) < 2:
        raise InvalidOption(f"The head has no hidden layer; leave out {option('head_activation')}.")
    if len(layers) < 2:
        tensors = layers[0].tensors if layers else {}
    elif len(heads) > 1:
        raise UnsupportedModel(
            "A distilled network can have only a linear head; leave this one out with "
            f"{option('ignore')}, and fit one with `tokencx models probe`."
        )
    else:
        pooler = activation_of(config, "tanh", "pooler_act")
        steps, notes = own_heads.with_activations(layers, choices.head_activation, pooler)
        layout.arguments["head_layers"], tensors = own_heads.described(steps)
        layout.notes += notes
    return {f"{head}.{name}": each.clone() for head in heads for name, each in tensors.items()}


def _shaped(
    found: Mapping[str, Tensor], wanted: Mapping[str, Tensor], layout: Layout, choices: Choices
) -> dict[str, Tensor]:
    weights = {}
    for name, like in wanted.items():
        if name.endswith(_COUNTERS):
            weights[name] = found.get(name, torch.tensor(0))
            continue
        if name not in found:
            raise lacking([name])
        tensor, saved = found[name], layout.parts.saved_name(name)
        if like.is_floating_point():
            tensor = _in_float32(saved, tensor)
        if like.ndim == tensor.ndim == 4 and like.shape[1] == 3 != tensor.shape[1]:
            tensor = _for_rgb(tensor, layout, choices)
        if tensor.squeeze().shape != like.squeeze().shape:
            raise UnsupportedModel(
                f"{saved} has the shape {tuple(tensor.shape)}, where {layout.architecture} has "
                f"{tuple(like.shape)}; put the model's own config.json beside the weights, or "
                f"give the {option('architecture')} and the {option('input_size')} of training."
            )
        weights[name] = tensor.reshape(like.shape)
    return weights


def _in_float32(name: str, tensor: Tensor) -> Tensor:
    if not tensor.is_floating_point() or tensor.element_size() < 2:
        raise UnsupportedModel(f"{name} is quantised; use the floating-point weights.")
    if not (tensor := tensor.detach().float()).sum().isfinite():
        raise UnsupportedModel(f"{name} holds NaN or infinity; use an earlier checkpoint.")
    return tensor


def _for_rgb(kernel: Tensor, layout: Layout, choices: Choices) -> Tensor:
    """A first convolution that makes the photo grey as it goes, which is exact."""
    if kernel.shape[1] != 1:
        raise UnsupportedModel(
            f"The model takes {kernel.shape[1]} colour channels; use one for RGB or grey photos."
        )
    see_in_grey(layout, choices)
    return kernel * torch.tensor(LUMA).view(1, 3, 1, 1)


def see_in_grey(layout: Layout, choices: Choices) -> None:
    """Gives all three colours one mean and one std, so that they can be mixed afterwards."""
    own = layout.preprocessing
    if any(len(set(given)) > 1 for given in (choices.mean, choices.std) if given):
        raise InvalidOption(
            f"The model takes grey photos; give one number for {option('mean')} and "
            f"{option('std')}."
        )
    mean, std = (triple(sum(values) / 3) for values in (own.mean, own.std))
    layout.preprocessing, layout.is_grey = replace(own, mean=mean, std=std), True
    layout.knows_preprocessing &= len(set(own.mean)) == len(set(own.std)) == 1
    layout.notes.append("The model takes one channel, so it sees each photo in grey.")
