"""The outline `edges`: spread a saliency over like patches, then snap it to the photo's edges.

Each step adds up a few cues to the log-odds that a pixel is the object. Their weights were fitted
to the tuning half of `benchmarks/quality/outlines.py`, and to close crops of those photos.
"""

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from tokencx_worker.engine.maps import EPSILON, minmax, resized
from tokencx_worker.engine.outlines.likeness import PATCHES, SIDE, Likeness, gaussian

_ROOT = 0.43  # of the saliency: it lifts the body against the face
_BLUR = 0.6  # patches
_GOES_ON, _STEPS = 0.78, 10  # of the walk between like patches
_ROUNDS = 3
# Of a patch's cues: the saliency, its blur, its spread, the spread of the frame's rim, and 1.
_AT_FIRST = torch.tensor([-0.63, 4.25, 7.26, -6.64, -2.46])
_LATER = torch.tensor([-0.48, 2.54, 2.73, -2.95, -3.31])
# Of the last round's result: in like patches and in the pixel itself.
_LIKE_PATCHES, _ITSELF = 1.84, 1.36
# Of its log-odds: for the pixel's colour against all colours, anywhere and nearby.
_COLOUR, _ALL, _COLOUR_NEARBY, _ALL_NEARBY = 0.36, -0.12, 0.46, -0.29
_LEAST_PEAK = 1.5  # a map with any evidence has an object
_CERTAIN = 4.0
_FLAT = 1e-3  # a variance of colour under which a window holds no edge


def snap(saliency: Tensor, likeness: Likeness, colours: Tensor) -> Tensor:
    """saliency: [rows, columns]; colours: [3, height, width] -> log-odds [height, width]."""
    cues = _cues(saliency, likeness.walk)
    odds = _at_pixels(_AT_FIRST @ cues)
    for _ in range(_ROUNDS):
        chance = odds.sigmoid()
        by_patch = likeness.walk @ avg_pool2d(chance[None], SIDE // PATCHES).flatten()
        anywhere, nearby, around = map(_log_odds, likeness.means(chance))
        odds = _at_pixels(_LATER @ cues + _LIKE_PATCHES * by_patch) + _ITSELF * chance
        odds += _COLOUR * anywhere + _ALL * _log_odds(chance.mean())
        odds = likeness.smoothed(odds + _COLOUR_NEARBY * nearby + _ALL_NEARBY * around)
    odds += (_LEAST_PEAK - odds.max()).relu()
    return _guided(odds.clamp(-_CERTAIN, _CERTAIN), likeness.colours, colours)


def _cues(saliency: Tensor, walk: Tensor) -> Tensor:
    """[5, patches]. What resembles the frame's rim is likely the background."""
    own = minmax(resized(saliency[None], (PATCHES, PATCHES)).flatten()) ** _ROOT
    blur = gaussian(PATCHES, _BLUR)
    blurred = (blur @ own.view(PATCHES, PATCHES) @ blur.T).flatten()
    rim = torch.ones(PATCHES, PATCHES)
    rim[1:-1, 1:-1] = 0
    spread = seeds = torch.stack([own, rim.flatten()], dim=1)
    for _ in range(_STEPS):
        spread = torch.lerp(seeds, walk @ spread, _GOES_ON)
    blurred /= blurred.max() + EPSILON
    return torch.stack([own, blurred, minmax(spread[:, 0]), spread[:, 1], torch.ones_like(own)])


def _at_pixels(patches: Tensor) -> Tensor:
    return resized(patches.view(1, PATCHES, PATCHES), (SIDE, SIDE))[0]


def _log_odds(chance: Tensor) -> Tensor:
    return ((chance + 0.01) / (1.01 - chance)).log()


def _guided(values: Tensor, small: Tensor, full: Tensor) -> Tensor:
    """He and Sun's fast guided filter: in each window the values are fitted as a linear function of
    the `small` colours, which is then applied to the `full` ones."""
    blur = gaussian(SIDE, 1.0)

    def mean(maps: Tensor) -> Tensor:
        return blur @ maps @ blur.T

    colour, value = mean(small), mean(values)
    covariance = mean(small[:, None] * small) - colour[:, None] * colour
    covariance += _FLAT * torch.eye(3)[:, :, None, None]
    cofactors = torch.linalg.cross(covariance.roll(-1, 0), covariance.roll(-2, 0), dim=1)
    slopes = (cofactors * (mean(small * values) - colour * value)).sum(dim=1)
    slopes /= (cofactors[0] * covariance[0]).sum(dim=0)  # Cramer's rule
    offsets = value - (slopes * colour).sum(dim=0)
    fitted = resized(mean(torch.cat([slopes, offsets[None]])), (full.shape[1], full.shape[2]))
    return (fitted[:3] * full).sum(dim=0) + fitted[3]
