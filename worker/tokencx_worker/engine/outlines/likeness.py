"""Which parts of a photo are alike: patches by their tokens and colours, and pixels by theirs.

It works on a square copy of the model's view, whatever the model's own grid.
"""

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, layer_norm, normalize, pad

from tokencx_worker.engine.maps import resized

PATCHES, CELLS, SIDE = 14, 28, 112  # a side of the graph, of the colour counts and of the pixels
_COLOURS = 48
# To brightness and two hues. The hues count more, since a shadow changes only the first.
_TO_OPPONENTS = torch.tensor([[0.299, 0.587, 0.114], [-0.42, -0.83, 1.25], [1.25, -1.05, -0.2]])

# These were fitted together with the weights in `snapping`.
_BY_TOKEN, _BY_MEAN_COLOUR, _BY_COLOURS = 5.9, 22.0, 0.9
_COLOUR_FALL, _EDGE_FALL = 170.0, 16.0
_NEAR_CELLS = 3.0


def opponent_colours(photo: Tensor) -> Tensor:
    """uint8 [height, width, 3] -> [3, height, width]."""
    return (_TO_OPPONENTS / 255 @ photo.flatten(0, 1).float().T).view(3, *photo.shape[:2])


def gaussian(cells: int, deviation: float) -> Tensor:
    """The matrix that blurs one axis: [cells, cells]."""
    places = torch.arange(cells)
    return ((places[:, None] - places) / deviation).square().mul(-0.5).softmax(dim=1)


class Likeness:
    def __init__(self, colours: Tensor, tokens: Tensor | None) -> None:
        """colours: [3, height, width]; tokens: [channels, rows, columns], of an early block."""
        self.colours = resized(colours, (SIDE, SIDE))
        palette, self._colour = _palette(self.colours.flatten(1).T)
        cell = torch.arange(SIDE) * CELLS // SIDE
        self._bin = self._colour * CELLS**2 + (cell[:, None] * CELLS + cell).flatten()
        self._alike = torch.cdist(palette, palette).square().mul(-_COLOUR_FALL).exp()
        self._blur = gaussian(CELLS, _NEAR_CELLS)
        counts = self._binned(torch.ones(SIDE, SIDE))
        self._anywhere, self._nearby = self._totals(counts)
        self.walk = self._walk(counts, tokens)  # [patches, patches]: each row sums to 1
        steps = _neighbours(self.colours) - self.colours
        self._steps = steps.square().sum(dim=1).sqrt().mul(-_EDGE_FALL).softmax(dim=0)

    def means(self, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For each pixel, the mean of `values` over its colour anywhere, over its colour nearby,
        and over all colours nearby. All are [SIDE, SIDE]."""
        sums = self._binned(values)
        anywhere, nearby = self._totals(sums)
        around = self._blur @ avg_pool2d(values[None], SIDE // CELLS) @ self._blur.T
        return (
            (anywhere / self._anywhere)[self._colour].view(SIDE, SIDE),
            (nearby[self._bin] / self._nearby[self._bin]).view(SIDE, SIDE),
            resized(around, (SIDE, SIDE))[0],
        )

    def smoothed(self, values: Tensor) -> Tensor:
        """[SIDE, SIDE], blurred along edges and not across them."""
        for _ in range(3):
            values = (_neighbours(values[None])[:, 0] * self._steps).sum(dim=0)
        return values

    def _binned(self, values: Tensor) -> Tensor:
        sums = torch.zeros(_COLOURS * CELLS**2).index_add_(0, self._bin, values.flatten())
        return sums.view(_COLOURS, CELLS, CELLS)

    def _totals(self, sums: Tensor) -> tuple[Tensor, Tensor]:
        nearby = self._alike @ (self._blur @ sums @ self._blur.T).flatten(1)
        return self._alike @ sums.sum(dim=(1, 2)), nearby.flatten()

    def _walk(self, counts: Tensor, tokens: Tensor | None) -> Tensor:
        means = avg_pool2d(self.colours, SIDE // PATCHES).flatten(1).T
        roots = normalize(avg_pool2d(counts, CELLS // PATCHES).flatten(1).sqrt(), dim=0)
        scores = _BY_COLOURS * roots.T @ roots - _BY_MEAN_COLOUR * torch.cdist(means, means) ** 2
        if tokens is not None:
            rows = resized(tokens, (PATCHES, PATCHES)).flatten(1).T
            rows = layer_norm(rows, rows.shape[1:])
            rows = normalize((rows - rows.mean(dim=0)) / (rows.std(dim=0) + 1e-3))
            scores += _BY_TOKEN * rows @ rows.T
        return scores.fill_diagonal_(-torch.inf).softmax(dim=1)


def _palette(pixels: Tensor) -> tuple[Tensor, Tensor]:
    """By k-means, from [pixels, 3]: the colours, and each pixel's nearest."""
    sample = pixels[::5]
    palette = pixels[torch.linspace(0, len(pixels) - 1, _COLOURS + 2).long()[1:-1]]

    def nearest(among: Tensor) -> Tensor:
        return torch.addmm(palette.square().sum(dim=1), among, palette.T, alpha=-2).min(dim=1)[1]

    for _ in range(4):
        chosen = nearest(sample)
        counts = torch.bincount(chosen, minlength=_COLOURS)[:, None]
        means = torch.zeros_like(palette).index_add_(0, chosen, sample) / counts.clamp_min(1)
        palette = torch.where(counts > 0, means, palette)
    return palette, nearest(pixels)


def _neighbours(maps: Tensor) -> Tensor:
    """Each pixel, and the eight that lie two away: [n, SIDE, SIDE] -> [9, n, SIDE, SIDE]."""
    wide = pad(maps, (2, 2, 2, 2), mode="replicate")
    return torch.stack([wide[:, y : y + SIDE, x : x + SIDE] for y in (0, 2, 4) for x in (0, 2, 4)])
