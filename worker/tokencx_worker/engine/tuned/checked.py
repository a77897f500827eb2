"""Chooses an engine, and trusts a tuned one only after it has agreed with the plain one."""

import copy
import logging
from collections.abc import Callable

import torch
from torch import Tensor

from tokencx_worker.engine.concepts.bases import SeededBank
from tokencx_worker.engine.concepts.recipes import RECIPES
from tokencx_worker.engine.cuda import half_precision
from tokencx_worker.engine.maps import correlation
from tokencx_worker.engine.networks.split import SplitNetwork
from tokencx_worker.engine.networks.vit import SplitViT
from tokencx_worker.engine.plain import Engine
from tokencx_worker.engine.tuned.int8 import Int8Products

log = logging.getLogger(__name__)

# Loose enough for bfloat16's and int8's rounding; a wrong kernel or a stale buffer is far outside.
_MAX_LOGIT_ERROR = 0.25
_MAX_SCORE_ERROR = 0.25
_LEAST_CORRELATION = 0.9


class Mismatch(Exception):
    pass


def choose_engine(
    vit: SplitNetwork, *, batch: int, block: int, precision: str, warm: bool = True
) -> Engine:
    """Return the engine for a float32 network at the precision auto, exact or fast.

    A tuned engine always comes back warmed up, and the plain one only with `warm`.
    """
    plain = Engine(vit, batch=batch)
    if isinstance(vit, SplitViT):  # the tuned engines know a ViT's blocks
        if vit.device.type == "cuda" and precision != "exact":
            return tuned_or_plain(lambda: cuda_engine(vit, batch, block), plain, block)
        if precision == "fast":
            return tuned_or_plain(lambda: int8_engine(vit, batch, block), plain, block)
    return warm_up(plain, block) if warm else plain


def cuda_engine(vit: SplitViT, batch: int, block: int) -> Engine:
    from tokencx_worker.engine.tuned.cuda import CudaEngine  # Triton may be absent

    fallback = Engine(vit, batch=batch)
    return CudaEngine(_narrowed(vit, block), batch=batch, block=block, fallback=fallback)


def int8_engine(vit: SplitViT, batch: int, block: int) -> Engine:
    return Engine(_narrowed(vit, block), batch=batch)


def fast_vit(vit: SplitViT, block: int) -> SplitViT:
    """The network in narrow numbers, for work that needs no engine; `vit` itself if that fails."""
    images = vit.normalise(seeded_pixels(2, vit.size).to(vit.device))
    try:
        narrow = _narrowed(vit, block)
        off = _relative_error(narrow.logits(images), vit.logits(images))
        if not off <= _MAX_LOGIT_ERROR:
            raise Mismatch(f"the logits are off by {off:.1%}")
    except Exception as error:
        _report(error)
        return vit
    return narrow


def in_half_precision(vit: SplitViT, dtype: torch.dtype) -> SplitViT:
    """A copy of the network in `dtype`, with its last norm and its head still in float32.

    bfloat16 has steps of 0.06 at a typical top logit, so its two best classes would often tie.
    """
    kept = {name.partition(".")[0] for name in vit.tail_parameters(vit.depth)}
    network = copy.deepcopy(vit.network).to(dtype)
    for name in kept:
        setattr(network, name, copy.deepcopy(getattr(vit.network, name)))
    return SplitViT(network, vit.mean, vit.std)


def _narrowed(vit: SplitViT, block: int) -> SplitViT:
    if vit.device.type == "cuda":
        return in_half_precision(vit, half_precision(vit.device))
    return SplitViT(vit.network, vit.mean, vit.std, Int8Products(vit.network.blocks[:block]))


def tuned_or_plain(make_tuned: Callable[[], Engine], plain: Engine, block: int) -> Engine:
    try:
        tuned = make_tuned()
        for recipe in RECIPES:
            compare(tuned, plain, block, recipe)
        return warm_up(tuned, block)
    except Exception as error:  # a driver, a compiler or a kernel can fail in any way
        _report(error)
    return warm_up(plain, block)  # raises if the failure has ruined the device


def warm_up(engine: Engine, block: int) -> Engine:
    """Run every shape, kernel and library that a request can need, so that none waits for one."""
    vit = engine.network

    def explain(images: int, targets: list[int], bank: SeededBank | None) -> None:
        pixels = torch.zeros(images, *vit.size, 3, dtype=torch.uint8)
        engine.explain(pixels, torch.tensor([targets] * images), bank, block)

    explain(1, [-1], None)
    if vit.device.type == "cuda":
        for size in engine.sizes:
            explain(size, [0, 0], SeededBank(1, vit.channels, rank=4))
        # The larger kernel, and the solver of nearly dependent columns.
        bank = SeededBank(1, vit.channels, rank=17)
        bank.bases += 10
        explain(1, [0], bank)
    return engine


def compare(tuned: Engine, plain: Engine, block: int, recipe: str) -> None:
    """Raise `Mismatch` unless both explain seeded pictures alike.

    On CUDA the batch sizes replay every graph, with and without padding, and a launched pass.
    """
    vit = plain.network
    sizes = [size for size in (1, 2, 3, 8, 13, 32, 37) if size <= tuned.batch]
    if vit.device.type != "cuda":
        sizes = [4]
    pixels = seeded_pixels(max(sizes), vit.size)
    bank = SeededBank(vit.classes, vit.channels, rank=4, recipe=recipe)
    expected = plain.explain(pixels, torch.full((len(pixels), 1), -1), bank, block)
    found = [tuned.explain(pixels[-n:], expected.targets[-n:], bank, block) for n in sizes]
    for size, ours in zip(sizes, found, strict=True):
        logits = _relative_error(ours.logits, expected.logits[-size:])
        scores = _relative_error(ours.maps.scores, expected.maps.scores[-size:])
        alike = float(correlation(ours.maps.saliency, expected.maps.saliency[-size:]).mean())
        if not (
            logits <= _MAX_LOGIT_ERROR
            and scores <= _MAX_SCORE_ERROR
            and alike >= _LEAST_CORRELATION
        ):
            raise Mismatch(
                f"with the recipe {recipe}, at batch {size}, "
                f"the logits are off by {logits:.1%} and the scores by "
                f"{scores:.1%}, and the saliency correlation is {alike:.3f}"
            )


def seeded_pixels(count: int, size: tuple[int, int]) -> Tensor:
    """Smooth coloured blobs: uint8 [count, height, width, 3]."""
    coarse = torch.rand(count, 3, 6, 6, generator=torch.Generator().manual_seed(0))
    smooth: Tensor = torch.nn.functional.interpolate(coarse, size, mode="bilinear")
    return (smooth * 255).byte().permute(0, 2, 3, 1).contiguous()


def _report(error: Exception) -> None:
    log.error(
        "THE TUNED PATH FAILED ITS CHECK AND IS OFF: %s: %s. "
        "Using the plain float32 path, which is right but slower.",
        type(error).__name__,
        error,
    )


def _relative_error(ours: Tensor, expected: Tensor) -> float:
    return float((ours - expected).norm() / expected.norm().clamp_min(1e-8))
