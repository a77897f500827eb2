"""The three extractors. Each maps embeddings [images, channels, rows, columns] to logits.

The small ones first read each token alone and keep the strongest of every 2 x 2. A 3 x 3 kernel
there would hand a token's gradient to its neighbours.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn

_SMALL = 64  # channels


@dataclass(frozen=True)
class Shape:
    channels: int
    grid: tuple[int, int]
    concepts: int


def convolutional(shape: Shape, published: bool) -> nn.Module:
    if not published:
        return _small(shape, _convolution(_SMALL, _SMALL, 3))
    layers: list[nn.Module] = []
    for before in (shape.channels, 512):
        layers += [_convolution(512 if at else before, 512, 3) for at in range(4)]
        layers.append(nn.MaxPool2d(2, ceil_mode=True))
    head = _dense([512 * 4 * 4, 4096, 4096], shape.concepts, 0.5)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(4), head)


def residual(shape: Shape, published: bool) -> nn.Module:
    if not published:
        return _small(shape, _Excited(_SMALL, 1), _Excited(_SMALL, 1))
    blocks = [_Excited(512, 1 if at else 2) for _ in range(2) for at in range(3)]
    head = _dense([512, 2048], shape.concepts, 0.4)
    first = _convolution(shape.channels, 512, 3)
    return nn.Sequential(first, *blocks, nn.AdaptiveAvgPool2d(1), head)


def transformer(shape: Shape, published: bool) -> nn.Module:
    if published:
        return _Summarising(shape, 512, _attending(512, depth=12, heads=8, dropout=0.2))
    rows, columns = (math.ceil(side / 2) for side in shape.grid)
    return _small(shape, _Mixing(rows * columns, _attending(_SMALL, depth=2, heads=4, dropout=0)))


EXTRACTORS: dict[str, Callable[[Shape, bool], nn.Module]] = {
    "convolutional": convolutional,
    "residual": residual,
    "transformer": transformer,
}


def _convolution(before: int, after: int, kernel: int, stride: int = 1) -> nn.Module:
    layer = nn.Conv2d(before, after, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(after), nn.ReLU())


def _attending(width: int, depth: int, heads: int, dropout: float) -> nn.Module:
    layer = partial(nn.TransformerEncoderLayer, batch_first=True, norm_first=True)
    return nn.Sequential(*(layer(width, heads, 4 * width, dropout, "gelu") for _ in range(depth)))


def _small(shape: Shape, *middle: nn.Module) -> nn.Module:
    alone = _convolution(shape.channels, _SMALL, 1), _convolution(_SMALL, _SMALL, 1)
    head = nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(_SMALL, shape.concepts)
    return nn.Sequential(*alone, nn.MaxPool2d(2, ceil_mode=True), *middle, *head)


def _dense(widths: list[int], concepts: int, dropout: float) -> nn.Module:
    layers: list[nn.Module] = []
    for before, after in pairwise(widths):
        layers += [nn.Linear(before, after), nn.BatchNorm1d(after), nn.ReLU()]
    layers.insert(3, nn.Dropout(dropout))
    return nn.Sequential(nn.Flatten(), *layers, nn.Linear(widths[-1], concepts))


class _Excited(nn.Module):
    """A residual block with squeeze and excitation (Hu and others, arXiv 1709.01507)."""

    def __init__(self, width: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            _convolution(width, width, 3, stride),
            nn.Conv2d(width, width, 3, padding=1, bias=False),
            nn.BatchNorm2d(width),
        )
        self.gate = nn.Sequential(
            nn.AdaptiveAvgPool2d(1),
            nn.Conv2d(width, width // 16, 1),
            nn.ReLU(),
            nn.Conv2d(width // 16, width, 1),
            nn.Sigmoid(),
        )
        # Pooled, since a strided 1 x 1 convolution would give three in four positions no gradient.
        self.skip = nn.MaxPool2d(stride, ceil_mode=True)

    def forward(self, maps: Tensor) -> Tensor:
        branch = self.branch(maps)
        return torch.relu(self.skip(maps) + branch * self.gate(branch))


class _Mixing(nn.Module):
    """Attention among the cells of a map, which keeps its shape."""

    def __init__(self, positions: int, layers: nn.Module) -> None:
        super().__init__()
        self.places = nn.Parameter(0.02 * torch.randn(positions, _SMALL))
        self.layers = layers

    def forward(self, maps: Tensor) -> Tensor:
        tokens: Tensor = self.layers(maps.flatten(2).mT + self.places)
        return tokens.mT.reshape(maps.shape)


class _Summarising(nn.Module):
    """A transformer that answers from a class token."""

    def __init__(self, shape: Shape, width: int, layers: nn.Module) -> None:
        super().__init__()
        self.project = nn.Linear(shape.channels, width)
        self.summary = nn.Parameter(0.02 * torch.randn(1, 1, width))
        self.places = nn.Parameter(0.02 * torch.randn(math.prod(shape.grid), width))
        self.layers = layers
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, shape.concepts))

    def forward(self, embeddings: Tensor) -> Tensor:
        tokens = self.project(embeddings.flatten(2).mT) + self.places
        tokens = torch.cat([self.summary.expand(len(tokens), -1, -1), tokens], dim=1)
        logits: Tensor = self.head(self.layers(tokens)[:, 0])
        return logits
