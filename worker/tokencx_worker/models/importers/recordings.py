"""The layout of a module that no family fits: a record of its own forward pass."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tokencx_core.catalog import Activation
from tokencx_core.errors import InvalidOption, UnsupportedModel, option
from tokencx_worker.engine.networks.outputs import logits_in
from tokencx_worker.engine.networks.recorded import RecordedNetwork
from tokencx_worker.engine.networks.user_module import LUMA
from tokencx_worker.engine.tuned.checked import seeded_pixels
from tokencx_worker.models import preprocessing
from tokencx_worker.models.agreement import TOLERANCE
from tokencx_worker.models.checkpoint import Checkpoint, Choices
from tokencx_worker.models.graphs import CannotRecord, recording_of
from tokencx_worker.models.importers.layout import Layout
from tokencx_worker.models.importers.parts import Parts, Tensors
from tokencx_worker.models.importers.state_dict import see_in_grey
from tokencx_worker.models.preprocessing import Preprocessing, pair

# What a forward pass may end with, and the activation that this shows.
_ENDS: dict[nn.Module, Activation | None] = {
    nn.Identity(): None,
    nn.Sigmoid(): "sigmoid",
    nn.Softmax(dim=1): "softmax",
    nn.LogSoftmax(dim=1): "softmax",
}


class Outputs(nn.Module):
    """Any classifier, from RGB images to one tensor."""

    def __init__(
        self, module: nn.Module, classes: int | None = None, *, takes_bgr: bool = False
    ) -> None:
        super().__init__()
        self.module, self.classes, self.takes_bgr = module, classes, takes_bgr
        first = next((each for each in module.modules() if isinstance(each, nn.Conv2d)), None)
        self.takes_grey = first is not None and first.weight.shape[1] * first.groups == 1

    def forward(self, images: Tensor) -> Tensor:
        if self.takes_grey:
            images = (images * torch.tensor(LUMA).view(3, 1, 1)).sum(dim=1, keepdim=True)
        found = self.module(images.flip(1) if self.takes_bgr else images)
        if self.classes == 0:  # a backbone's tokens or feature map
            found = getattr(found, "last_hidden_state", found)
        if not isinstance(found, Tensor):
            found = logits_in(found, images.shape[0], self.classes)
        outputs: Tensor = found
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
    """Return the layout that `record` completes. A module in memory comes with its `choices`."""
    config, processor, notes = checkpoint.config, checkpoint.preprocessor, list[str]()
    kind, size = (
        config.get("model_type"),
        pair(config.get("image_size") or choices.input_size or 224),
    )
    own, takes_bgr = Preprocessing(size), False
    if kind and checkpoint.module is None:
        takes_bgr = bool(processor.get("do_flip_channel_order", kind.startswith("mobilevit")))
        flipped = {"do_flip_channel_order": False, "do_flip_channels": False}
        fields = (processor or {"size": size, "crop_size": size}) | flipped
        own, notes = preprocessing.from_transformers(fields, size, kind)
    name, parts = type(module).__name__, Parts("", Tensors(), {}, [])
    runs = Outputs(module, len(choices.labels) if choices.labels else None, takes_bgr=takes_bgr)
    return Layout(name, {}, parts, own, bool(processor), notes=notes, module=runs)


def record(layout: Layout, choices: Choices) -> Activation | None:
    """Completes the layout, and may change its module. Gives the activation that this ends with."""
    runs: Any = layout.module
    name, size = layout.architecture, layout.preprocessing.size
    if choices.pooling:
        raise InvalidOption(f"{name} pools as its own code does; leave out {option('pooling')}.")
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
