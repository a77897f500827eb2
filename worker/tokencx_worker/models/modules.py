"""Converts a torch module in memory to a stored model that gives the same outputs.

A module shows what a file cannot, since it can be run: whatever had to be assumed of its weights
is held against its own forward pass. Where no family agrees with that pass, the pass is recorded.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tokencx_core.errors import TokencxError, option, spell
from tokencx_core.models import with_activation
from tokencx_worker.engine.networks.user_module import copy_of, unwrapped
from tokencx_worker.engine.tuned.checked import seeded_pixels
from tokencx_worker.models.checkpoint import Checkpoint, Choices, NoSuchBlock
from tokencx_worker.models.converting import ConvertedModel, convert
from tokencx_worker.models.importers.recordings import Outputs, ends_that_fit
from tokencx_worker.models.loading import assemble
from tokencx_worker.models.sources import find_configs

ZERO_SHOT = "CLIPModel", "SiglipModel"  # their forward takes texts too
_ACTIVATIONS = {
    nn.ReLU: "relu",
    nn.GELU: "gelu",
    nn.Tanh: "tanh",
    nn.SiLU: "silu",
    nn.LeakyReLU: "leaky_relu",
    nn.ELU: "elu",
    nn.Mish: "mish",
    nn.Hardswish: "hard_swish",
    nn.Sigmoid: "sigmoid",
}


def convert_module(name: str, module: nn.Module, choices: Choices | None = None) -> ConvertedModel:
    """Convert a module for storing. It is left as it is, and shares no memory with the result."""
    own, choices = _copy_of(module), choices or Choices()
    checkpoint = checkpoint_of(own, with_files=type(own).__name__ in ZERO_SHOT)
    if type(own).__name__ in ZERO_SHOT:
        return convert(name, checkpoint, choices)
    try:
        if found := _of_a_family(name, checkpoint, choices, own):
            return found
    except NoSuchBlock:  # a record would number its blocks otherwise
        raise
    except TokencxError:
        pass
    return convert(name, checkpoint, choices, recording=own)


def _of_a_family(
    name: str, checkpoint: Checkpoint, choices: Choices, module: nn.Module
) -> ConvertedModel | None:
    """A family is preferred to a record, since it needs no export, and ViTs have a fast path."""
    choices = replace(choices, heads=choices.heads or attention_heads(module))
    if found := _agreeing(first := convert(name, checkpoint, choices), module):
        return found
    for other in _other_choices(first, module, choices):
        with suppress(TokencxError):
            if found := _agreeing(convert(name, checkpoint, other), module):
                return found
    return None


def checkpoint_of(module: nn.Module, *, with_files: bool = False) -> Checkpoint:
    """Return the module's weights and config. `with_files` also finds its tokenizer's folder."""
    folder = source_folder(module, with_tokenizer=True) if with_files else None
    origin = type(module).__name__
    return Checkpoint(origin, module.state_dict(), config_of(module), {}, (), folder, module)


def source_folder(module: nn.Module, *, with_tokenizer: bool = False) -> Path | None:
    """Return the folder with the configs that a model of transformers was loaded from."""
    if (part := part_with(module, "base_model_prefix")) is None or not part.name_or_path:
        return None
    revision = getattr(part.config, "_commit_hash", None)
    return find_configs(part.name_or_path, revision, with_tokenizer=with_tokenizer)


def _copy_of(module: nn.Module) -> nn.Module:
    """Return a frozen float32 copy on the host, with any adapter of peft merged."""
    own: Any = copy_of(unwrapped(module)).cpu().float()
    frozen: nn.Module = own.merge_and_unload() if hasattr(own, "merge_and_unload") else own
    return frozen.eval().requires_grad_(False)


def part_with(module: nn.Module, attribute: str) -> Any:
    """Return the outermost part with such an attribute, if there is one."""
    return next((part for part in module.modules() if hasattr(part, attribute)), None)


def config_of(module: nn.Module) -> dict[str, Any]:
    """Return the config.json that transformers or timm would save."""
    if (part := part_with(module, "base_model_prefix")) is not None:
        config: dict[str, Any] = part.config.to_dict() | {"architectures": [type(part).__name__]}
        return {name: value for name, value in config.items() if value is not None}
    if (part := part_with(module, "pretrained_cfg")) is None:
        return {}
    published, embedding = part.pretrained_cfg, getattr(part, "patch_embed", None)
    if size := getattr(embedding, "img_size", None):
        published = published | {"input_size": [3, *size]}
    pooling = getattr(getattr(part, "head", None), "global_pool", None)
    pooling = getattr(part, "global_pool", pooling)
    pooling = getattr(pooling, "pool_type", pooling)
    return {
        "trained_as": published.get("architecture"),  # its arguments may have changed the shapes
        "pretrained_cfg": published,
        "global_pool": pooling if isinstance(pooling, str) else None,
        "label_names": published.get("label_names"),
    }


def attention_heads(module: nn.Module) -> int | None:
    found = (getattr(part, "num_heads", None) for part in module.modules())
    return next((heads for heads in found if isinstance(heads, int)), None)


def _other_choices(model: ConvertedModel, module: nn.Module, choices: Choices) -> Iterator[Choices]:
    """Each other way to settle what the notes say was assumed."""
    said = " ".join(model.notes)
    poolings: list[Any] = [choices.pooling]
    poolings += (
        ["mean", "token", "max"] if option("pooling") in said and not choices.pooling else []
    )
    between = [choices.head_activation]
    if option("head_activation") in said:
        used = (_ACTIVATIONS.get(type(part)) for part in reversed([*module.modules()]))
        between += dict.fromkeys([*filter(None, used), "gelu", "tanh", "none"])
    idle = re.findall(r"give --ignore ([\w.]*\w)", spell(said, "cli"))
    ignored = [choices.ignore, *([*choices.ignore, name] for name in idle)]
    for activation, pooling, ignore in product(between, poolings, ignored):
        other = replace(choices, head_activation=activation, pooling=pooling, ignore=ignore)
        if other != choices:
            yield other


@torch.no_grad()
def _agreeing(model: ConvertedModel, module: nn.Module) -> ConvertedModel | None:
    """The model, if the module gives its logits or their probabilities."""
    spec = model.spec
    mean, std = torch.tensor([spec.mean, spec.std]).view(2, 3, 1, 1)
    images = (seeded_pixels(2, spec.size).permute(0, 3, 1, 2) / 255 - mean) / std
    network: Any = assemble(spec, model.weights)
    logits = network(images)
    outputs = Outputs(module, spec.outputs).of(images)
    if not spec.has_head and outputs.ndim == 3:  # all tokens, of which we give the pooled
        logits = network.forward_features(images)
    for activation in ends_that_fit(outputs, logits):
        if activation is None:
            return model
        if spec.has_head:
            return replace(model, spec=with_activation(spec, activation))
    return None
