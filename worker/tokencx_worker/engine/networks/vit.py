"""A timm ViT, split where Token-CX needs it.

Both halves compute what timm computes, from timm's own weights, with less work. A block or head
that is not plain (see `anatomy`) runs as timm wrote it: the general path.
"""

from functools import cache
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, scaled_dot_product_attention

from tokencx_worker.engine.maps import patch_weights
from tokencx_worker.engine.networks import vit_checks as anatomy
from tokencx_worker.engine.networks.matmul import Products, fastest_products
from tokencx_worker.engine.networks.rules import PLAIN, Rules
from tokencx_worker.engine.networks.split import SplitNetwork

_AFTER_BLOCKS = ("norm.", "attn_pool.", "fc_norm.", "head.", "head_dist.")


class SplitViT(SplitNetwork):
    def __init__(
        self,
        network: Any,  # a timm ViT, whose attributes `nn.Module` does not type
        mean: tuple[float, ...],
        std: tuple[float, ...],
        products: Products | None = None,
    ) -> None:
        super().__init__(network, mean, std)
        self.prefix: int = self.network.num_prefix_tokens
        self.grid: tuple[int, int] = tuple(self.network.patch_embed.grid_size)
        self.size: tuple[int, int] = tuple(self.network.patch_embed.img_size)
        self.channels: int = self.network.embed_dim
        self.classes: int = self.network.num_classes  # 0: no head
        self.depth = len(self.network.blocks)
        self.evidence_blocks = range(1, self.depth)
        self.products = products or fastest_products(network.patch_embed.proj.weight)
        self._plain = {layer for layer in network.blocks if anatomy.is_plain_block(layer)}
        self._prefix_alone = network.blocks[-1] in self._plain and anatomy.reads_prefix(network)
        self._apart = cache(_values_apart)
        # In half precision the last norm and the head stay float32: see `tuned.checked`.
        after_blocks = self.tail_parameters(self.depth).values()
        self._head_dtype = next((each.dtype for each in after_blocks), self.dtype)

    @torch.no_grad()
    def trunk(self, images: Tensor, block: int) -> Tensor:
        tokens = self.embed(images)
        for layer in self.network.blocks[:block]:
            tokens = self.block(layer, tokens)
        return tokens

    def embed(self, images: Tensor) -> Tensor:
        """Normalised images -> the tokens that enter block 1."""
        layer = self.network.patch_embed.proj
        cells = (
            images.to(self.dtype).unflatten(3, (self.grid[1], -1)).unflatten(2, (self.grid[0], -1))
        )
        # A product, since CUDA's convolutions round to TF32 by default.
        cells = cells.permute(0, 2, 4, 1, 3, 5).flatten(3).flatten(1, 2)
        patches = linear(cells, layer.weight.flatten(1), layer.bias)
        tokens: Tensor = self.network.norm_pre(self.network._pos_embed(patches))
        return tokens

    def tail(self, tokens: Tensor, block: int, rules: Rules = PLAIN) -> tuple[Tensor, Tensor]:
        """The late tokens are those that leave the last block's first LayerNorm."""
        *middle, last = self.network.blocks[block:]
        for layer in middle:
            tokens = self.block(layer, tokens, rules)
        normed = self._first_norm(last, tokens, rules)
        if not self._prefix_alone:
            leaving = self._after_norm(last, tokens, normed, rules).to(self._head_dtype)
            with rules.elsewhere():
                return self.network.forward_head(self.network.norm(leaving)).float(), normed
        rows = tokens[:, : self.prefix] + _prefix_attention(last.attn, normed, self.prefix, rules)
        rows = rows + last.mlp.fc2(rules.gelu(last.mlp.fc1(rules.layer_norm(last.norm2, rows))))
        rows = rules.layer_norm(self.network.norm, rows.to(self._head_dtype))
        return self.network.forward_head(rows).float(), normed

    @torch.no_grad()
    def logits(self, images: Tensor) -> Tensor:
        return self.tail(self.trunk(images, self.depth - 1), self.depth - 1)[0]

    def evidence_terms(
        self, by_token: Tensor, late: Tensor, by_late: Tensor
    ) -> tuple[Tensor, Tensor]:
        patches = slice(self.prefix, None)
        return by_token[:, patches], patch_weights(late[:, patches].float(), by_late[:, patches])

    def tail_parameters(self, block: int) -> dict[str, nn.Parameter]:
        later = tuple(f"blocks.{at}." for at in range(block, self.depth)) + _AFTER_BLOCKS
        return {n: own for n, own in self.network.named_parameters() if n.startswith(later)}

    def on(self, network: nn.Module) -> Self:
        # torch's own products, since the tuned ones hold their weights constant.
        return type(self)(network, self.mean, self.std, Products())

    def block(
        self, layer: Any, tokens: Tensor, rules: Rules = PLAIN, mask: Tensor | None = None
    ) -> Tensor:
        """One of the network's blocks. `mask` is added to attention's scores."""
        return self._after_norm(layer, tokens, self._first_norm(layer, tokens, rules), rules, mask)

    def _first_norm(self, layer: Any, tokens: Tensor, rules: Rules) -> Tensor:
        if layer in self._plain:
            return rules.layer_norm(layer.norm1, tokens)
        with rules.elsewhere():
            normed: Tensor = layer.norm1(tokens)
        return normed

    def _after_norm(
        self, layer: Any, tokens: Tensor, normed: Tensor, rules: Rules, mask: Tensor | None = None
    ) -> Tensor:
        if layer not in self._plain:
            with rules.elsewhere():
                tokens = tokens + layer.ls1(layer.attn(normed, attn_mask=mask))
                leaving: Tensor = tokens + layer.ls2(layer.mlp(layer.norm2(tokens)))
            return leaving
        times = self.products
        rows, normed = tokens.flatten(0, 1), normed.flatten(0, 1)
        if rules.through_attention:
            qkv = times(layer.attn.qkv, normed).chunk(3, dim=1)
        else:
            to_query_and_key, to_value = self._apart(layer.attn.qkv)
            qkv = (
                *times(to_query_and_key, normed.detach()).chunk(2, dim=1),
                times(to_value, normed),
            )
        by_head = *tokens.shape[:2], layer.attn.num_heads, -1
        queries, keys, values = (part.view(by_head).transpose(1, 2) for part in qkv)
        if mask is None:
            mixed = times.attend(queries, keys, values)
        else:
            mixed = scaled_dot_product_attention(queries, keys, values, mask)
        rows = rows + times(layer.attn.proj, mixed.transpose(1, 2).reshape(rows.shape))
        hidden = times(layer.mlp.fc1, rules.layer_norm(layer.norm2, rows))
        return (rows + times(layer.mlp.fc2, rules.gelu(hidden))).view_as(tokens)


def _values_apart(qkv: nn.Linear) -> list[nn.Linear]:
    """Two layers on `qkv`'s own weights, so that a gradient can pass the values alone."""
    sizes = [2 * qkv.in_features, qkv.in_features]
    layers = [nn.Linear(qkv.in_features, size, device="meta") for size in sizes]
    for layer, *parts in zip(layers, qkv.weight.split(sizes), qkv.bias.split(sizes), strict=True):
        layer.weight, layer.bias = (nn.Parameter(part, requires_grad=False) for part in parts)
    return layers


def _prefix_attention(attention: Any, normed: Tensor, prefix: int, rules: Rules) -> Tensor:
    """Attention's output for the prefix rows alone: [images, prefix, channels].

    No key or value is formed. q . (Wk s) = (Wk^T q) . s moves the key projection onto the few
    queries, and sum_j a_j (Wv s_j) = Wv sum_j a_j s_j moves the value projection after the sum.
    The key bias shifts all of a query's scores alike, so the softmax drops it.
    """
    images, _, channels = normed.shape
    heads = attention.num_heads
    to_query, to_key, to_value = attention.qkv.weight.chunk(3)
    query_bias, _, value_bias = attention.qkv.bias.chunk(3)
    queries = linear(normed[:, :prefix], to_query, query_bias) * attention.scale
    queries = queries.view(images * prefix, heads, -1).transpose(0, 1)
    folded = (queries @ to_key.view(heads, -1, channels)).transpose(0, 1)
    weights = (folded.reshape(images, prefix * heads, channels) @ normed.mT).softmax(dim=-1)
    if not rules.through_attention:
        weights = weights.detach()
    pooled = (weights @ normed).view(images * prefix, heads, channels).transpose(0, 1)
    values = (pooled @ to_value.view(heads, -1, channels).mT).transpose(0, 1)
    output: Tensor = attention.proj(values.reshape(images, prefix, channels) + value_bias)
    return output
