"""timm networks from weights or from a seed, and the fingerprint that ties a bank to weights."""

import hashlib
import re
from collections.abc import Callable, Collection, Mapping
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import timm
import torch
from timm.layers.mlp import SwiGLUPacked
from timm.layers.norm import LayerNorm
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tokencx_worker.engine.networks.variants import VARIANTS, head_of

TOKEN_AND_MEAN = "token+avg"  # a `global_pool`: the head reads both, as transformers' DINOv2 does

# transformers' names, as its files and as its modules have them, and timm's.
TRANSFORMERS_VIT = {
    r"^(vit|deit|dinov2|dinov2_with_registers|ijepa)\.": "",
    r"^embeddings\.cls_token": "cls_token",
    r"^embeddings\.distillation_token": "dist_token",
    r"^embeddings\.register_tokens": "reg_token",
    r"^embeddings\.position_embeddings": "pos_embed",
    r"^embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"^(encoder\.)?layers?\.": "blocks.",
    r"^layernorm": "norm",
    r"^(cls_)?classifier": "head",
    r"^distillation_classifier": "head_dist",
    r"layernorm_before": "norm1",
    r"attention\.(attention\.)?([qkv])(uery|ey|alue|_proj)": r"attn.\2",
    r"attention\.(output\.dense|o_proj)": "attn.proj",
    r"layernorm_after": "norm2",
    r"intermediate\.dense|mlp\.weights_in": "mlp.fc1",
    r"output\.dense|mlp\.(weights_out|down_proj)": "mlp.fc2",
    r"layer_scale([12])\.lambda1": r"ls\1.gamma",
}
_JOINED = {
    "attn.qkv": ("attn.q.", "attn.k.", "attn.v."),
    "mlp.fc1": ("mlp.gate_proj.", "mlp.up_proj."),
}
_UNUSED = re.compile(r"(^|\.)(pooler|decoder|mask_token)(\.|$)")


def from_transformers_layout(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Rename a transformers ViT's weights as timm does, joining query, key and value."""
    used = {name: tensor for name, tensor in weights.items() if not _UNUSED.search(name)}
    return joined({renamed(name, TRANSFORMERS_VIT): tensor for name, tensor in used.items()})


def renamed(name: str, rules: Mapping[str, str]) -> str:
    for old, new in rules.items():
        name = re.sub(old, new, name)
    return name


def joined(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """With one tensor where transformers keeps several and timm one, in place."""
    for whole, parts in _JOINED.items():
        for name in [name for name in weights if parts[0] in name]:
            pieces = [weights.pop(name.replace(parts[0], part)) for part in parts]
            weights[name.replace(parts[0], f"{whole}.")] = torch.cat(pieces)
    return weights


class _TokenAndMean(nn.Module):
    def __init__(self, prefix: int) -> None:
        super().__init__()
        self.prefix = prefix

    def forward(self, tokens: Tensor) -> Tensor:
        return torch.cat([tokens[:, 0], tokens[:, self.prefix :].mean(dim=1)], dim=1)


def create_network(architecture: str, **arguments: Any) -> Any:
    """`timm.create_model`, with JSON values for what timm takes as classes or lacks.

    For a ViT, they are `norm_eps`, `mlp_layer="swiglu"` and `global_pool=TOKEN_AND_MEAN`. For any
    network, `variant` names one of `VARIANTS`, `epsilons` gives the norms whose names match a
    pattern another epsilon, and `head_layers` replaces the classifier: see `head_of`.
    `has_sinks` changes no output, only the evidence: see `sinks`.
    """
    epsilons, layers = arguments.pop("epsilons", {}), arguments.pop("head_layers", None)
    create = VARIANTS[arguments.pop("variant")] if "variant" in arguments else _create
    has_sinks = arguments.pop("has_sinks", False)
    network = create(architecture, **arguments)
    network.has_sinks = has_sinks
    for pattern, epsilon in epsilons.items():
        for name, module in network.named_modules():
            if hasattr(module, "eps") and fnmatchcase(name, pattern):
                module.eps = epsilon
    if layers:
        (name,) = classifier_names(network)
        network.set_submodule(name, head_of(layers))
    return network


def is_timms_own(arguments: Mapping[str, Any]) -> bool:
    """Whether `timm.create_model` takes these arguments of `create_network`, bar `norm_eps`."""
    return not (
        arguments.keys() & {"epsilons", "head_layers", "variant"}
        or arguments.get("mlp_layer") == "swiglu"
        or arguments.get("global_pool") == TOKEN_AND_MEAN
    )


def classifier_names(network: Any) -> list[str]:
    """Of a timm network's last layer. A distilled network has two."""
    found = network.get_classifier()
    heads = found if isinstance(found, tuple) else [found]
    return [name for name, module in network.named_modules() if any(module is h for h in heads)]


def _create(architecture: str, **arguments: Any) -> Any:
    if "norm_eps" in arguments and architecture.startswith(("vit_", "deit_")):
        arguments["norm_layer"] = partial(LayerNorm, eps=arguments.pop("norm_eps"))
    if arguments.get("mlp_layer") == "swiglu":
        arguments |= {"mlp_layer": SwiGLUPacked, "act_layer": nn.SiLU}
    if arguments.get("global_pool") != TOKEN_AND_MEAN:
        return timm.create_model(architecture, **arguments)
    arguments["global_pool"] = "token"
    network: Any = timm.create_model(architecture, **arguments)
    network.attn_pool, network.pool_include_prefix = _TokenAndMean(network.num_prefix_tokens), True
    if network.num_classes:
        network.head = nn.Linear(2 * network.embed_dim, network.num_classes)
    return network


def empty_network(architecture: str, device: str = "meta", **arguments: Any) -> Any:
    """Return `create_network`'s network with uninitialized parameters, to load weights into.

    On the "meta" device it holds only shapes. On the CPU it also has its computed buffers.
    """
    with torch.device(device), _SkipInitialization():
        return create_network(architecture, **arguments)


class _SkipInitialization(TorchFunctionMode):
    """Random initialization takes longer than a forward pass, even on the "meta" device."""

    _STEPS = frozenset(
        ("uniform_", "normal_", "kaiming_uniform_", "erfinv_", "mul_", "add_", "clamp_")
    )

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        tensor = args[0] if args else kwargs.get("tensor")
        if isinstance(tensor, nn.Parameter) and getattr(func, "__name__", "") in self._STEPS:
            return tensor
        return func(*args, **kwargs)


def network_from_weights(
    architecture: str, weights: Mapping[str, Tensor], **arguments: Any
) -> nn.Module:
    """A frozen network that takes over `weights` without a second copy of them."""
    network: nn.Module = empty_network(architecture, **arguments)
    network.load_state_dict({name: value.float() for name, value in weights.items()}, assign=True)
    return network.eval().requires_grad_(False)


def seeded_network(architecture: str, seed: int = 0, **arguments: Any) -> nn.Module:
    """A frozen network with random weights, for checks where no trained ones can be had.

    timm starts biases at 0, norms at 1 and attention nearly uniform, which would hide mistakes in
    all three, so every parameter is drawn anew at the scale of a trained network.
    """
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        network: nn.Module = create_network(architecture, **arguments).eval().requires_grad_(False)
        for name, parameter in network.named_parameters():
            if name.endswith("weight") and parameter.ndim > 1:
                parameter.normal_(std=parameter[0].numel() ** -0.5)
            else:
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return network


def fingerprint(network: nn.Module, without: Collection[str] = ()) -> str:
    """SHA-256 of the names, shapes and float32 values of the weights, whatever file held them."""
    digest = hashlib.sha256()
    weights = {name: own for name, own in network.state_dict().items() if name not in without}
    for name, tensor in sorted(weights.items()):
        digest.update(f"{name}{tuple(tensor.shape)}".encode())
        digest.update(tensor.detach().float().cpu().contiguous().numpy().data)
    return digest.hexdigest()
