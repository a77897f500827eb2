"""Search the whole codebook for the tokens that best express a concept inside a region."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tokencx_core.errors import InvalidOption, option
from tokencx_worker.engine.networks import heads
from tokencx_worker.features.statistics import average, difference
from tokencx_worker.features.tokens.context import draws_from
from tokencx_worker.features.tokens.extractor.run import ExtractorRun
from tokencx_worker.features.tokens.inputs.file import NO_CONCEPT, TEST
from tokencx_worker.features.tokens.pictures import Pictures
from tokencx_worker.features.tokens.questions.judge import Judge
from tokencx_worker.passes.cache import Tensors
from tokencx_worker.passes.progress import Steps
from tokencx_worker.passes.resuming import digest

Region = tuple[int, int, int, int]  # first row, first column, rows, columns


@dataclass(frozen=True)
class Search:
    region: Region | None = None  # None: the middle 4 x 4, or a quarter of a small grid
    steps: int = 500
    rate: float = 0.1
    temperature: float = 1.0
    penalty: float = 0.0  # on mean(E^2)
    seed: int = 0

    def box(self, grid: tuple[int, int]) -> Region:
        rows, columns = (max(min(4, side // 2), 1) for side in grid)
        middle = (grid[0] - rows) // 2, (grid[1] - columns) // 2, rows, columns
        top, left, rows, columns = box = self.region or middle
        if not (0 <= top < top + rows <= grid[0] and 0 <= left < left + columns <= grid[1]):
            raise InvalidOption(
                f"The region is empty, or leaves the grid of {grid[0]} x {grid[1]}; give its first "
                "row and column, from 0, then its rows and columns."
            )
        return box


def select_tokens(
    run: ExtractorRun, grid: Tensor, concept: int, search: Search, advance: Callable[[], None]
) -> Tensor:
    """Straight-through Gumbel-softmax: one-hot forward, soft backward. Gives the edited grid."""
    places, device = _places(grid, search), run.context.device
    draws, shape = draws_from(search.seed), (len(places), len(run.codebook))
    logits = torch.randn(shape, generator=draws).to(device).requires_grad_()

    def embeddings() -> Tensor:
        uniform = torch.rand(shape, generator=draws).clamp_(min=1e-20).to(device)
        soft = ((logits - (-uniform.log()).log()) / search.temperature).softmax(dim=1)
        blend = soft @ run.codebook
        return run.codebook[soft.argmax(dim=1)] + (blend - blend.detach())

    _minimise(run, grid, concept, search, logits, embeddings, advance)
    return grid.flatten().index_copy(0, places, logits.argmax(dim=1).cpu()).view_as(grid)


def snap_embeddings(
    run: ExtractorRun, grid: Tensor, concept: int, search: Search, advance: Callable[[], None]
) -> Tensor:
    """The baseline: move the embeddings freely, then take each one's nearest entry."""
    places = _places(grid, search)
    free = run.codebook[grid.flatten()[places].to(run.context.device)].requires_grad_()
    _minimise(run, grid, concept, search, free, lambda: free, advance)
    nearest = torch.cdist(free.detach(), run.codebook).argmin(dim=1).cpu()
    return grid.flatten().index_copy(0, places, nearest).view_as(grid)


METHODS = {"gumbel": select_tokens, "continuous": snap_embeddings}


def _places(grid: Tensor, search: Search) -> Tensor:
    top, left, rows, columns = search.box((grid.shape[0], grid.shape[1]))
    every = torch.arange(grid.numel()).view_as(grid)
    return every[top : top + rows, left : left + columns].flatten()


@torch.enable_grad()
def _minimise(
    run: ExtractorRun,
    grid: Tensor,
    concept: int,
    search: Search,
    free: Tensor,
    embeddings: Callable[[], Tensor],
    advance: Callable[[], None],
) -> None:
    """-F_c(E) + penalty * mean(E^2), by Adam on `free`."""
    places = _places(grid, search).to(run.context.device)
    fixed = run.codebook[grid.flatten().to(run.context.device)]
    adam = torch.optim.Adam([free], search.rate)
    for _ in range(search.steps):
        whole = fixed.index_copy(0, places, embeddings())
        loss = -run.network(whole.view(1, *grid.shape, -1).permute(0, 3, 1, 2))[0, concept]
        if search.penalty:
            loss = loss + search.penalty * whole.square().mean()
        adam.zero_grad()
        loss.backward()
        adam.step()
        advance()


def _starts(run: ExtractorRun, concept: int, count: int) -> list[int]:
    """Test images of the other concepts, which take turns."""
    others = (other for other in range(len(run.file.concepts)) if other != concept)
    groups = [run.file.images(TEST, concept=other).tolist() for other in others]
    turns = sorted((turn, image) for group in groups for turn, image in enumerate(group))
    return [image for _, image in turns[:count]]


def search_codebook(
    run: ExtractorRun,
    pictures: Pictures,
    target: str,
    search: Search,
    images: Sequence[str] | int,
    judge_name: str | None = None,
    pairs: Sequence[str] = (),
) -> dict[str, Any]:
    """Edit images towards a concept. The result is the last step, and not the judge's favourite."""
    file, judge = run.file, None
    concept, region = file.concept(target), search.box(file.grid)
    if isinstance(images, int):
        starts = _starts(run, concept, images)
    else:
        starts = list(dict.fromkeys(map(file.image, images)))
    if not starts:
        raise InvalidOption(
            f"No other concept has a test image to start from; give {option('image')}."
        )
    if judge_name:
        pictures.require()
        needed = {concept, *file.labels[starts].tolist()} - {NO_CONCEPT}
        judge = Judge(run.context, judge_name, file, needed, pairs)

    def edit(image: int, advance: Callable[[], None]) -> Tensors:
        grid = file.tokens[image]
        return {name: way(run, grid, concept, search, advance) for name, way in METHODS.items()}

    edits = []
    steps = Steps(run.context.on_progress, len(starts) * len(METHODS) * search.steps, "steps")
    for image in starts:
        key = run.identity, search, concept, image
        found = run.cache.get(digest(key), partial(edit, image, steps.advance))
        grids = {"start": file.tokens[image]} | {name: found[name] for name in METHODS}
        edits.append(_describe(run, image, concept, grids, search, pictures, judge))

    def changes(method: str, reader: str, side: str) -> dict[str, float]:
        return {
            str(each["image"]): each[method][reader][side] - each["start"][reader][side]
            for each in edits
            if each["start"][reader][side] is not None
        }

    summary = []
    for reader in ("extractor", "judge") if judge else ("extractor",):
        for side in ("target", "original"):
            by_method = {name: changes(name, reader, side) for name in METHODS}
            if lead := difference(by_method["gumbel"], by_method["continuous"], median=False):
                means = {name: asdict(average(v, median=False)) for name, v in by_method.items()}
                summary.append({"by": reader, "of": side, **means, "lead": asdict(lead)})
    return {
        "concept": file.title(concept),
        "judge": judge and judge.spec.name,
        "search": asdict(search) | {"region": region},
        "changes": summary,
        "edits": edits,
    }


def _describe(
    run: ExtractorRun,
    image: int,
    concept: int,
    grids: Tensors,
    search: Search,
    pictures: Pictures,
    judge: Judge | None,
) -> dict[str, Any]:
    original = int(run.file.labels[image])
    has_own = original != NO_CONCEPT

    def both(logits: Tensor, target: int, own: int, activation: str) -> dict[str, float | None]:
        chances = heads.scores(logits[0], activation).tolist()
        return {"target": chances[target], "original": chances[own] if has_own else None}

    found: dict[str, Any] = {"image": image, "name": run.file.name(image)}
    found["original"] = run.file.title(original) if has_own else None
    for name, grid in grids.items():
        tokens = grid.flatten()[_places(grid, search)]
        found[name] = {
            "tokens": tokens.tolist(),
            "unseen": int((run.counts[tokens] == 0).sum()),
            "extractor": both(run.logits(grid[None]), concept, original, "softmax"),
        }
        if judge:
            logits = judge.logits([pictures.edited(image, grid)])
            classes = judge.classes[concept], judge.classes.get(original, 0)
            found[name]["judge"] = both(logits, *classes, judge.spec.activation)
    return found
