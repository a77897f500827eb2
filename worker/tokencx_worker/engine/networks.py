"""timm networks from weights or from a seed, and the fingerprint that ties a bank to weights."""

import hashlib
from collections.abc import Mapping
from typing import Any

import timm
import torch
from torch import Tensor, nn

_OUTER_NAMES = {
    "vit.embeddings.cls_token": "cls_token",
    "vit.embeddings.position_embeddings": "pos_embed",
    "vit.embeddings.patch_embeddings.projection": "patch_embed.proj",
    "vit.encoder.layer": "blocks",
    "vit.layernorm": "norm",
    "classifier": "head",
}
_BLOCK_NAMES = {
    "layernorm_before": "norm1",
    "attention.output.dense": "attn.proj",
    "layernorm_after": "norm2",
    "intermediate.dense": "mlp.fc1",
    "output.dense": "mlp.fc2",
}


def from_transformers_layout(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Rename a `ViTForImageClassification`'s weights as timm does, joining query, key and value."""
    renamed = {}
    for name, tensor in weights.items():
        if ".attention.key." in name or ".attention.value." in name or ".pooler." in name:
            continue
        if ".attention.query." in name:
            parts = [name.replace("query", part) for part in ("query", "key", "value")]
            tensor = torch.cat([weights[part] for part in parts])
            name = name.replace("attention.attention.query", "attn.qkv")
        for old, new in (_OUTER_NAMES | _BLOCK_NAMES).items():
            name = name.replace(old, new)
        renamed[name] = tensor
    return renamed


def network_from_weights(
    architecture: str, weights: Mapping[str, Tensor], **arguments: Any
) -> nn.Module:
    """A frozen network that takes over `weights` without a second copy of them."""
    with torch.device("meta"):
        network = timm.create_model(architecture, **arguments)
    network.load_state_dict({name: value.float() for name, value in weights.items()}, assign=True)
    return network.eval().requires_grad_(False)


def seeded_network(architecture: str, seed: int = 0, **arguments: Any) -> nn.Module:
    """A frozen network with random weights, for checks where no trained ones can be had.

    timm starts biases at 0, norms at 1 and attention nearly uniform, which would hide mistakes in
    all three, so every parameter is drawn anew at the scale of a trained network.
    """
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        network = timm.create_model(architecture, **arguments).eval().requires_grad_(False)
        for name, parameter in network.named_parameters():
            if name.endswith("weight") and parameter.ndim > 1:
                parameter.normal_(std=parameter[0].numel() ** -0.5)
            else:
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return network


def fingerprint(network: nn.Module) -> str:
    """SHA-256 of the names, shapes and float32 values of the weights, whatever file held them."""
    digest = hashlib.sha256()
    for name, tensor in sorted(network.state_dict().items()):
        digest.update(f"{name}{tuple(tensor.shape)}".encode())
        digest.update(tensor.detach().float().cpu().contiguous().numpy().data)
    return digest.hexdigest()
