"""From a torch module in memory to a model of tokencx that gives the same outputs.

A module shows what a file cannot, since it can be run: whatever had to be assumed of its weights
is held against its own forward pass. Where no family agrees with that pass, the pass is recorded.
"""

import copy
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from tokencx_core.errors import TokencxError
from tokencx_core.models import with_activation
from tokencx_worker.engine.tuned.checked import seeded_pixels
from tokencx_worker.models.checkpoint import Checkpoint, Choices, NoSuchBlock
from tokencx_worker.models.converting import ConvertedModel, convert
from tokencx_worker.models.importers.recordings import Outputs, ends_that_fit
from tokencx_worker.models.loading import assemble
from tokencx_worker.models.sources import find_configs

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
_UNSEEN_BY_A_RUN = re.compile("--(mean|crop|input-size|labels|activation)|in grey")


def convert_module(
    name: str, module: nn.Module, choices: Choices | None = None, processor: Any = None
) -> ConvertedModel:
    """The module is left as it is, and shares no memory with the result.

    `processor` is one of transformers. Without it, the one beside the module's source is read.
    """
    own, choices = _copy_of(module), choices or Choices()
    folder, fields = find_configs(getattr(_having(own, "base_model_prefix"), "name_or_path", ""))
    if processor is not None:
        fields = getattr(processor, "image_processor", processor).to_dict()
    origin, config = type(module).__name__, _config(own)
    checkpoint = Checkpoint(origin, own.state_dict(), config, fields, (), folder, own)
    if origin in ("CLIPModel", "SiglipModel"):  # whose forward() takes texts too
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
    choices = replace(choices, heads=choices.heads or _heads(module))
    if found := _agreeing(first := convert(name, checkpoint, choices), module):
        return found
    for other in _other_choices(first, module, choices):
        with suppress(TokencxError):
            if found := _agreeing(convert(name, checkpoint, other), module):
                return found
    return None


def _copy_of(module: nn.Module) -> nn.Module:
    """Frozen, in float32, on the host, and with any adapter of peft merged."""
    module = getattr(module, "_orig_mod", module)
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        module = module.module
    kept = (value for part in module.modules() for value in vars(part).values())
    # deepcopy refuses a tensor that is part of a graph, as an activation that a layer kept.
    own: Any = copy.deepcopy(module, {id(t): t.detach() for t in kept if isinstance(t, Tensor)})
    own = own.cpu().float()
    frozen: nn.Module = own.merge_and_unload() if hasattr(own, "merge_and_unload") else own
    return frozen.eval().requires_grad_(False)


def _having(module: nn.Module, attribute: str) -> Any:
    """The outermost part with such an attribute, if there is one."""
    return next((part for part in module.modules() if hasattr(part, attribute)), None)


def _config(module: nn.Module) -> dict[str, Any]:
    """As the config.json that transformers or timm would save."""
    if (part := _having(module, "base_model_prefix")) is not None:
        config: dict[str, Any] = part.config.to_dict() | {"architectures": [type(part).__name__]}
        return {name: value for name, value in config.items() if value is not None}
    if (part := _having(module, "pretrained_cfg")) is None:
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


def _heads(module: nn.Module) -> int | None:
    found = (getattr(part, "num_heads", None) for part in module.modules())
    return next((heads for heads in found if isinstance(heads, int)), None)


def _other_choices(model: ConvertedModel, module: nn.Module, choices: Choices) -> Iterator[Choices]:
    """Each other way to settle what the notes say was assumed."""
    said = " ".join(model.notes)
    poolings: list[Any] = [choices.pooling]
    poolings += ["mean", "token", "max"] if "--pooling" in said and not choices.pooling else []
    between = [choices.head_activation]
    if "--head-activation" in said:
        used = (_ACTIVATIONS.get(type(part)) for part in reversed([*module.modules()]))
        between += dict.fromkeys([*filter(None, used), "gelu", "tanh", "none"])
    idle = re.findall(r"give --ignore ([\w.]*\w)", said)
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
    photos = seeded_pixels(2, spec.size).permute(0, 3, 1, 2) / 255
    images = (photos - mean) / std
    network: Any = assemble(spec, model.weights)
    logits = network(images)
    notes = [note for note in model.notes if _UNSEEN_BY_A_RUN.search(note)]
    normalises = any("input's normalisation" in note for note in notes)
    for inputs in (images, photos) if normalises else (images,):
        outputs = Outputs(module).of(inputs)
        if not spec.has_head and outputs.ndim == 3:  # all tokens, of which we give the pooled
            logits = network.forward_features(images)
        for activation in ends_that_fit(outputs, logits):
            if activation is None:
                return replace(model, notes=tuple(notes))
            if spec.has_head:
                rest = tuple(note for note in notes if "--activation" not in note)
                return replace(model, spec=with_activation(spec, activation), notes=rest)
    return None
