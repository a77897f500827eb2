"""Which feature map holds the concepts of a network that is no plain ViT."""

from contextlib import suppress

from torch import nn

from tokencx_core.catalog import ModelSpec, Stage
from tokencx_core.errors import InvalidSetting
from tokencx_worker.engine.networks.cuts import Anatomy, CannotCut, find_cuts
from tokencx_worker.engine.networks.stages import SplitStages
from tokencx_worker.engine.tuned.checked import seeded_pixels
from tokencx_worker.models.agreement import TOLERANCE, stage_disagreement
from tokencx_worker.models.checkpoint import NoSuchBlock


def stage_block(anatomy: Anatomy, block: int | None) -> int:
    """Return the chosen block of a network with feature maps, or the default one."""
    if block is not None and not 1 <= block <= len(anatomy.cuts):
        ends = {cut.layout.grid: at for at, cut in enumerate(anatomy.cuts, 1)}
        maps = ", ".join(f"{rows} x {columns} at {at}" for (rows, columns), at in ends.items())
        raise NoSuchBlock(
            f"The block is {block}; this model offers 1 to {len(anatomy.cuts)}. "
            f"Its maps of each size end: {maps}."
        )
    return block or anatomy.default_block()


def with_stage(spec: ModelSpec, network: nn.Module, block: int | None) -> tuple[ModelSpec, float]:
    """The description with this block or the default one, and the error against plain autograd.

    Raises `CannotCut`.
    """
    anatomy = find_cuts(network, spec.size)
    block = stage_block(anatomy, block)
    split = SplitStages(network, spec.mean, spec.std, anatomy, len(spec.classes), block)
    try:
        error = stage_disagreement(split, split.normalise(seeded_pixels(2, spec.size)))
    except RuntimeError as failure:
        raise CannotCut(f"does not run in two halves that meet at {split.layer}") from failure
    if not error <= TOLERANCE:
        raise CannotCut(f"gives other outputs when it is cut at {split.layer}")
    found = {
        "block": block,
        "stage": Stage(layer=split.layer, grid=split.grid),
        "channels": split.channels,
        "patch_size": max(round(spec.input_size / split.grid[0]), 1),
    }
    return spec.model_copy(update=found), error


def split_of(spec: ModelSpec, network: nn.Module) -> SplitStages | None:
    """Cut where the description says. None for a plain ViT, and for a model without concepts."""
    if spec.stage is None:
        return None
    with suppress(CannotCut, IndexError):
        anatomy, classes = find_cuts(network, spec.size), len(spec.classes)
        split = SplitStages(network, spec.mean, spec.std, anatomy, classes, spec.block)
        if (split.layer, split.grid, split.channels) == (
            spec.stage.layer,
            spec.grid,
            spec.channels,
        ):
            return split
    raise InvalidSetting(
        f"Block {spec.block} of {spec.name} is not the layer {spec.stage.layer} that its "
        "description names; add the model again with `tokencx models add`."
    )
