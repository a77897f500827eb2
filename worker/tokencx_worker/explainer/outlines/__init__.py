"""Adds an outline to each explanation of a task that asks for `refine`."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from tokencx_core.errors import InvalidOption
from tokencx_core.regions import pixels_within
from tokencx_core.tasks import Explained, Outcome, OutlineMap, Task
from tokencx_worker.engine.maps import resized
from tokencx_worker.engine.networks.stages import SplitStages
from tokencx_worker.engine.outlines.likeness import Likeness, opponent_colours
from tokencx_worker.engine.outlines.snapping import snap
from tokencx_worker.explainer.outlines.close_up import narrowed
from tokencx_worker.explainer.outlines.pieces import OUTSIDE, tidied
from tokencx_worker.explainer.outlines.prompting import by_evidence, by_prompt
from tokencx_worker.models.loaded import LoadedModel
from tokencx_worker.models.sam import Sam

_LEVEL = 5  # of 255: finer ones would only make the answer longer


@torch.no_grad()
def add_outlines(
    model: LoadedModel,
    sam: Sam | None,
    task: Task,
    outcome: Outcome,
    between_passes: Callable[[], None],
) -> Outcome:
    """Add an outline to each explanation. A bank for all photos shows no object, and gets none."""
    method, photo = task.refine, task.photo
    if method is None or photo is None or outcome.explanations[0].logit is None:
        return outcome
    if method == "sam" and sam is None:
        raise InvalidOption("Segment Anything is not available here; use refine=edges.")
    between_passes()
    if sam and method == "sam":
        sam.load(while_waiting=between_passes)
    height, width = photo.shape[:2]
    x0, y0, x1, y1 = pixels_within(task.view or (0, 0, width, height))
    view = slice(y0, max(y1, y0 + 1)), slice(x0, max(x1, x0 + 1))
    colours = opponent_colours(torch.tensor(photo[view]))
    likeness = Likeness(colours, _early_tokens(model, task))

    def odds_of(saliency: Tensor) -> Tensor:
        if sam and method == "sam" and task.prompt:
            return by_prompt(sam, photo, task.prompt)
        odds, evidence = torch.full((height, width), OUTSIDE), torch.zeros(height, width)
        if not saliency.any():
            return odds
        evidence[view] = resized(saliency[None], (colours.shape[1], colours.shape[2]))[0]
        odds[view] = tidied(snap(saliency, likeness, colours), evidence[view])
        if task.method == "token_cx":  # other methods peak sharply on large objects too
            odds[view] = narrowed(odds[view], evidence[view], colours)
        if sam and method == "sam":
            return by_evidence(sam, photo, odds, evidence, between_passes)
        return odds

    def outlined(found: Explained) -> Explained:
        if method == "sam":
            between_passes()
        levels = (odds_of(torch.tensor(found.saliency)).sigmoid() * (255 / _LEVEL)).round() * _LEVEL
        return replace(found, outline=OutlineMap(method, levels.byte().numpy()))

    return replace(outcome, explanations=tuple(map(outlined, outcome.explanations)))


def _early_tokens(model: LoadedModel, task: Task) -> Tensor | None:
    """[channels, rows, columns]. Early tokens tell what a patch looks like; later ones have mixed
    in the class, which the saliency holds already."""
    split = model.engine.network if model.engine else model.backbone.split
    if split is None:
        return None
    block, (rows, columns) = 1, split.grid
    if isinstance(split, SplitStages):  # the first block past the stem's fine maps
        grids = [cut.layout.grid for cut in split.anatomy.cuts[: split.block]]
        block = next((n for n, g in enumerate(grids, 1) if 8 * g[0] <= split.size[0]), split.block)
        rows, columns = grids[block - 1]
    images = split.normalise(torch.tensor(task.pixels)[None].to(split.device))
    patches = split.trunk(images, block)[0, -rows * columns :].float().cpu()
    return patches.nan_to_num(0, 0, 0).T.reshape(-1, rows, columns)
