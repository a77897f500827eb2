"""The layout of a module that no family fits: a record of its own forward pass."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tokencx_core.catalog import IMAGENET, Activation
from tokencx_core.errors import InvalidOption, UnsupportedModel
from tokencx_worker.engine.networks.recorded import RecordedNetwork
from tokencx_worker.engine.tuned.checked import seeded_pixels
from tokencx_worker.models import preprocessing
from tokencx_worker.models.agreement import TOLERANCE
from tokencx_worker.models.checkpoint import Checkpoint, Choices
from tokencx_worker.models.graphs import CannotRecord, recording_of
from tokencx_worker.models.importers.layout import Layout
from tokencx_worker.models.importers.parts import Parts, Tensors
from tokencx_worker.models.importers.state_dict import LUMA, NORMALISING, see_in_grey
from tokencx_worker.models.preprocessing import Preprocessing, Size, pair, triple

_USUAL_SIDES = 224, 28, 32, 64, 96, 128, 150, 256, 299, 384
# What a forward pass may end with, and the activation that this shows.
_ENDS: dict[nn.Module, Activation | None] = {
    nn.Identity(): None,
    nn.Sigmoid(): "sigmoid",
    nn.Softmax(dim=1): "softmax",
    nn.LogSoftmax(dim=1): "softmax",
}


class Outputs(nn.Module):
    """Any classifier, from RGB images to one tensor."""

    def __init__(self, module: nn.Module, *, takes_bgr: bool = False) -> None:
        super().__init__()
        self.module, self.takes_bgr = module, takes_bgr
        first = next((each for each in module.modules() if isinstance(each, nn.Conv2d)), None)
        self.takes_grey = first is not None and first.weight.shape[1] * first.groups == 1

    def forward(self, images: Tensor) -> Tensor:
        if self.takes_grey:
            images = (images * torch.tensor(LUMA).view(3, 1, 1)).sum(dim=1, keepdim=True)
        found = self.module(images.flip(1) if self.takes_bgr else images)
        if isinstance(found, Mapping):
            found = found["logits"] if "logits" in found else next(iter(found.values()))
        outputs: Tensor = found[0] if isinstance(found, tuple | list) else found
        return outputs[:, None] if outputs.ndim == 1 else outputs

    @torch.no_grad()
    def of(self, images: Tensor) -> Tensor:
        try:
            outputs: Tensor = self(images.clone())
        except Exception as error:  # it is the user's own code
            raise UnsupportedModel(
                f"{type(self.module).__name__} gives no logits for images of the shape "
                f"{tuple(images.shape)} ({_in_short(error)}); give the input size of its "
                "training, or pass the part of it that takes images alone."
            ) from error
        return outputs


def ends_that_fit(outputs: Tensor, logits: Tensor) -> list[Activation | None]:
    """Each activation that makes the logits into these outputs. None: they are the logits."""
    made = ((end(logits), activation) for end, activation in _ENDS.items())
    return [
        activation
        for ours, activation in made
        if ours.shape == outputs.shape
        and (outputs - ours).abs().max() <= TOLERANCE * ours.abs().max()
    ]


def of_module(module: nn.Module, checkpoint: Checkpoint, choices: Choices) -> Layout:
    config, processor, notes = checkpoint.config, checkpoint.preprocessor, list[str]()
    kind, published = config.get("model_type"), config.get("pretrained_cfg")
    takes_bgr = bool(processor.get("do_flip_channel_order", str(kind).startswith("mobilevit")))
    runs = Outputs(module, takes_bgr=takes_bgr)
    native = published["input_size"][-2:] if published else config.get("image_size")
    size = pair(native) if native else choices.input_size or _first_size(runs)
    if published:
        own, notes = preprocessing.from_timm(published, size)
    elif kind:
        flipped = {"do_flip_channel_order": False, "do_flip_channels": False}
        fields = (processor or {"size": size, "crop_size": size}) | flipped
        own, notes = preprocessing.from_transformers(fields, size, kind)
    else:
        own = Preprocessing(size, resample="bilinear", **IMAGENET)
    name, parts = type(module).__name__, Parts("", Tensors(), {}, [])
    if _normalises(module):
        own = replace(own, mean=triple(0), std=triple(1))
        notes.append(
            f"{name} holds a mean and a std, so it is assumed to normalise pixels from 0 to 1 "
            "itself: see --mean and --std."
        )
    elif (published or kind) and not {"pretrained_cfg", "config"} & vars(module).keys():
        notes.append(
            f"The preprocessing is that of the network inside {name}. If {name} normalises its "
            "input itself, see --mean and --std."
        )
    return Layout(name, {}, parts, own, bool(published or processor), notes=notes, module=runs)


def _normalises(module: nn.Module) -> bool:
    """Whether any part keeps both, as torchvision's `Normalize` does."""
    names = ([*vars(part), *dict(part.named_buffers(recurse=False))] for part in module.modules())
    return any(sum(map(bool, map(NORMALISING.search, own))) == 2 for own in names)


def _first_size(runs: Outputs) -> Size:
    """A dense layer on a flattened map takes one size, and most other networks take any."""
    for side in _USUAL_SIDES:
        with suppress(UnsupportedModel):
            if len(runs.of(torch.zeros(1, 3, side, side))) == 1:
                return side, side
    return pair(_USUAL_SIDES[0])


def record(layout: Layout, choices: Choices) -> Activation | None:
    """Completes the layout, and may change its module. Gives the activation that this ends with."""
    runs: Any = layout.module
    name, size = layout.architecture, layout.preprocessing.size
    if choices.pooling:
        raise InvalidOption(f"{name} pools as its own code does; leave out --pooling.")
    if runs.takes_grey:
        see_in_grey(layout, choices)
    images = seeded_pixels(2, size).permute(0, 3, 1, 2) / 127.5 - 1
    if (outputs := runs.of(images.contiguous())).ndim != 2 or len(outputs) != len(images):
        raise UnsupportedModel(
            f"{name} gives {len(images)} images an output of the shape {tuple(outputs.shape)}; "
            "use a model with one row of logits for each image, at the input size of its training."
        )
    try:
        found = recording_of(_exportable(runs), size)
    except Exception as error:  # torch.export passes on whatever the user's code raises
        cause = error if isinstance(error, CannotRecord) else f"fails in it ({_in_short(error)})"
        raise UnsupportedModel(
            f"{name} is of no family that tokencx knows, so it is recorded with torch.export, but "
            f"it {cause}. Pass the network without that part of its forward()."
        ) from error
    classes, features = found.head["weight"].shape
    head = {f"head.{kind}": tensor for kind, tensor in found.head.items()}
    with torch.device("meta"):
        network = RecordedNetwork(name, found.blocks, features, classes)
    network.load_state_dict(found.weights | head, assign=True)
    if not (ends := ends_that_fit(outputs, network.requires_grad_(False)(images))):
        raise UnsupportedModel(
            f"{name} gives other outputs than its record, so its forward() is random or depends on "
            "the size of the batch; make it do the same for each image, as with "
            "dropout(training=self.training)."
        )
    layout.arguments |= {"variant": "recorded", "blocks": found.blocks, "features": features}
    layout.parts.inside |= found.weights | ({} if layout.lacks_head else head)
    layout.notes.append(f"{name} is stored as a record of its forward pass at this input size.")
    return ends[0]


def _exportable(module: nn.Module) -> nn.Module:
    """torchvision's `Normalize` branches on its std, which export cannot follow."""
    for part in module.modules():
        if type(part).__name__ == "Normalize" and type(part).__module__.startswith("torchvision."):
            part.forward = partial(_normalise, *map(torch.as_tensor, (part.mean, part.std)))
    return module


def _normalise(mean: Tensor, std: Tensor, images: Tensor) -> Tensor:
    return (images - mean.view(-1, 1, 1)) / std.view(-1, 1, 1)


def _in_short(error: Exception) -> str:
    return " ".join(str(error).split())[:200]
