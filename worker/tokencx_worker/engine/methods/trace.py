"""A plain ViT's forward pass with every activation kept, and its backward pass written out.

Methods differ in the rules of the backward pass alone, so one forward pass serves them all, and
the network is never changed.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import gelu, pad

from tokencx_worker.engine.concepts.versus import Target, gradient_of
from tokencx_worker.engine.networks.rules import PLAIN, Rules
from tokencx_worker.engine.networks.vit import SplitViT


class Block(NamedTuple):
    """One block's activations, in order. All but `attention` are [images, tokens, width]."""

    layer: Any
    entering: Tensor
    normed: Tensor
    qkv: Tensor
    attention: Tensor  # [images, heads, tokens, tokens]
    mixed: Tensor
    projected: Tensor
    middle: Tensor
    renormed: Tensor
    hidden: Tensor
    activated: Tensor
    output: Tensor  # of the MLP


class Gradient:
    """A backward pass's steps. Each maps the gradient at a layer's output to that at its input.

    The steps of norms, activations and attention follow `rules`. A subclass changes the others.
    """

    def __init__(self, rules: Rules = PLAIN) -> None:
        self._rules = rules

    def linear(self, layer: Any, inputs: Tensor, outputs: Tensor, gradient: Tensor) -> Tensor:
        weight: Tensor = layer.weight.flatten(1)
        return gradient @ weight

    def layer_norm(self, layer: Any, inputs: Tensor, gradient: Tensor) -> Tensor:
        return _through(partial(self._rules.layer_norm, layer), inputs, gradient)

    def gelu(self, inputs: Tensor, gradient: Tensor) -> Tensor:
        return _through(self._rules.gelu, inputs, gradient)

    def attention(self, block: Block, gradient: Tensor) -> Tensor:
        """From the heads' joined output to the queries, keys and values."""
        heads, weights = block.attention.shape[1], block.attention
        queries, keys, values = (split_heads(part, heads) for part in block.qkv.chunk(3, dim=-1))
        gradient = split_heads(gradient, heads)
        by_value = join_heads(weights.mT @ gradient)
        if not self._rules.through_attention:
            return pad(by_value, (2 * by_value.shape[-1], 0))
        by_weight = gradient @ values.mT
        by_score = weights * (by_weight - (by_weight * weights).sum(dim=-1, keepdim=True))
        by_score *= block.layer.attn.scale
        by_query, by_key = join_heads(by_score @ keys), join_heads(by_score.mT @ queries)
        return torch.cat([by_query, by_key, by_value], dim=-1)

    @staticmethod
    def residual(stream: Tensor, branch: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """From the sum of the residual stream and a block's branch to each of the two."""
        return gradient, gradient


class Step(NamedTuple):
    """The gradients in one block."""

    block: Block
    by_entering: Tensor
    by_output: dict[Any, Tensor]  # at the output of each layer


class Trace:
    @torch.no_grad()
    def __init__(self, vit: SplitViT, images: Tensor) -> None:
        self.vit, self.images = vit, images
        self.blocks: list[Block] = []
        tokens = vit.embed(images)
        for layer in vit.network.blocks:
            self.blocks.append(block := self._block(layer, tokens))
            tokens = block.middle + block.output
        self.leaving = tokens
        self.logits: Tensor = vit.network.forward_head(vit.network.norm(tokens))

    def gradient(self, target: Target, rules: Gradient | None = None) -> Tensor:
        """[images, 3, height, width]."""
        rules, vit = rules or Gradient(), self.vit
        for step in self.backward(target, rules):
            by_token = step.by_entering
        layer, (rows, columns) = vit.network.patch_embed.proj, vit.grid
        cells = self.images.unflatten(3, (columns, -1)).unflatten(2, (rows, -1))
        cells = cells.permute(0, 2, 4, 1, 3, 5)
        inputs = cells.flatten(3).flatten(1, 2)
        outputs = inputs @ layer.weight.flatten(1).T + layer.bias
        by_cell = rules.linear(layer, inputs, outputs, by_token[:, vit.prefix :])
        return by_cell.view(cells.shape).permute(0, 3, 1, 4, 2, 5).reshape(self.images.shape)

    def features(self, target: Target) -> tuple[Tensor, Tensor]:
        """The last block's first LayerNorm and its gradient: two of [channels, rows, columns].

        The tokens that leave that block would not do: the head reads none of their patches.
        """
        last = next(self.backward(target, Gradient()))
        maps, gradient = last.block.normed, last.by_output[last.block.layer.norm1]
        return self.on_grid(maps[0].T), self.on_grid(gradient[0].T)

    def on_grid(self, values: Tensor) -> Tensor:
        """[..., tokens] -> [..., rows, columns], without the prefix tokens."""
        return values[..., self.vit.prefix :].reshape(*values.shape[:-1], *self.vit.grid)

    def backward(self, target: Target, rules: Gradient) -> Iterator[Step]:
        """From the last block to the first, as far as the caller reads."""
        gradient = self._by_leaving(target, rules)
        for block in reversed(self.blocks):
            layer, attn, mlp = block.layer, block.layer.attn, block.layer.mlp
            by_middle, by_output = rules.residual(block.middle, block.output, gradient)
            by = {mlp.fc2: by_output}
            by_activated = rules.linear(mlp.fc2, block.activated, block.output, by_output)
            by[mlp.fc1] = rules.gelu(block.hidden, by_activated)
            by[layer.norm2] = rules.linear(mlp.fc1, block.renormed, block.hidden, by[mlp.fc1])
            by_middle = by_middle + rules.layer_norm(layer.norm2, block.middle, by[layer.norm2])
            gradient, by[attn.proj] = rules.residual(block.entering, block.projected, by_middle)
            by_mixed = rules.linear(attn.proj, block.mixed, block.projected, by[attn.proj])
            by[attn.qkv] = rules.attention(block, by_mixed)
            by[layer.norm1] = rules.linear(attn.qkv, block.normed, block.qkv, by[attn.qkv])
            gradient = gradient + rules.layer_norm(layer.norm1, block.entering, by[layer.norm1])
            yield Step(block, gradient, by)

    def _by_leaving(self, target: Target, rules: Gradient) -> Tensor:
        """The logits are the mean of the heads, and head i reads token i."""
        network = self.vit.network
        heads = [getattr(network, name) for name in ("head", "head_dist") if hasattr(network, name)]
        chosen = gradient_of(self.logits, target) / len(heads)
        by_normed = torch.zeros_like(self.leaving)
        for token, head in enumerate(heads):
            row = network.norm(self.leaving[:, token])
            by_normed[:, token] = rules.linear(head, row, head(row), chosen)
        return rules.layer_norm(network.norm, self.leaving, by_normed)

    def _block(self, layer: Any, entering: Tensor) -> Block:
        def times(linear: Any, inputs: Tensor) -> Tensor:
            return self.vit.products(linear, inputs.flatten(0, 1)).view(*inputs.shape[:2], -1)

        attn, normed = layer.attn, layer.norm1(entering)
        qkv = times(attn.qkv, normed)
        queries, keys, values = (split_heads(part, attn.num_heads) for part in qkv.chunk(3, dim=-1))
        attention = (queries * attn.scale @ keys.mT).softmax(dim=-1)
        mixed = join_heads(attention @ values)
        projected = times(attn.proj, mixed)
        middle = entering + projected
        renormed = layer.norm2(middle)
        hidden = times(layer.mlp.fc1, renormed)
        activated = gelu(hidden)
        return Block(
            *(layer, entering, normed, qkv, attention, mixed, projected, middle),
            *(renormed, hidden, activated, times(layer.mlp.fc2, activated)),
        )


def _through(function: Callable[[Tensor], Tensor], inputs: Tensor, gradient: Tensor) -> Tensor:
    """The gradient at a cheap function's inputs, by running it again under autograd."""
    with torch.enable_grad():
        inputs = inputs.detach().requires_grad_()
        return torch.autograd.grad(function(inputs), inputs, gradient)[0]


def split_heads(rows: Tensor, heads: int) -> Tensor:
    """[images, tokens, channels] -> [images, heads, tokens, channels / heads]."""
    return rows.reshape(*rows.shape[:2], heads, -1).transpose(1, 2)


def join_heads(heads: Tensor) -> Tensor:
    return heads.transpose(1, 2).flatten(2)
