"""From a photo's bytes and options to its task, for a request and for a job's photo alike."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from PIL import Image

from tokencx_core import images
from tokencx_core.answers import NamesOf, build_answer
from tokencx_core.catalog import ModelSpec
from tokencx_core.errors import InvalidOption, UnknownBank, UnknownClass, UnknownModel, option
from tokencx_core.exports.pictures import preview
from tokencx_core.logs import request_id
from tokencx_core.schemas.answer import ExplainAnswer, ImageSize, Timings
from tokencx_core.schemas.options import RUNNER_UP, ModelOptions
from tokencx_core.tasks import Outcome, Task
from tokencx_core.text import fold


@dataclass(frozen=True)
class PreparedPhoto:
    """All that is kept of a photo while it waits for the model."""

    task: Task
    spec: ModelSpec
    size: ImageSize
    warnings: tuple[str, ...]
    preview: Image.Image | None
    decode_ms: float

    def answer(self, outcome: Outcome, waited_ms: float, names_of: NamesOf) -> ExplainAnswer:
        """Build the answer from the model's outcome, which took `waited_ms` to arrive."""
        timings = Timings(
            decode=round(self.decode_ms, 1),
            queue=round(max(waited_ms - outcome.compute_ms, 0), 1),
            compute=round(outcome.compute_ms, 1),
        )
        return build_answer(
            self.spec, self.task.method, outcome, self.size, self.warnings, timings, names_of
        )


def prepare_photo(
    data: bytes,
    spec: ModelSpec,
    make_task: partial[Task],
    max_pixels: int,
    *,
    with_preview: bool = False,
) -> PreparedPhoto:
    start = time.perf_counter()
    photo = images.decode(
        data, max_pixels=max_pixels, at_least=spec.photo_side, bit_depth=spec.bit_depth
    )
    task = make_task(images.model_input(photo, spec))
    return PreparedPhoto(
        task=with_photo(task, photo, spec) if task.refine else task,
        spec=spec,
        size=ImageSize(width=photo.width, height=photo.height),
        warnings=tuple(photo.warnings),
        preview=preview(photo) if with_preview else None,
        decode_ms=(time.perf_counter() - start) * 1e3,
    )


def with_photo(task: Task, photo: images.Photo, spec: ModelSpec) -> Task:
    """What an outline needs."""
    pixels, (x0, y0, x1, y1) = images.outline_input(photo), spec.view(photo.width, photo.height)
    across, down = pixels.shape[1] / photo.width, pixels.shape[0] / photo.height
    return replace(task, photo=pixels, view=(x0 * across, y0 * down, x1 * across, y1 * down))


def task_maker(spec: ModelSpec, options: ModelOptions) -> partial[Task]:
    """A task that lacks only its pixels."""
    targets, versus = _targets(spec, options), _versus(spec, options)
    if versus in targets:
        raise InvalidOption(
            f"{option('versus')} names a class that is also a {option('target')}; choose another."
        )
    return partial(
        Task,
        model=spec.name,
        targets=targets,
        top_k=options.top_k,
        bank=options.bank,
        method=options.method,
        interventions=options.interventions,
        request_id=request_id.get(),
        concepts=tuple(options.concepts),
        digest=spec.digest,
        contributions=bool(options.contributions),
        versus=versus,
        refine=None if options.refine == "none" else options.refine,
    )


@contextmanager
def named_by_option() -> Iterator[None]:
    """An unknown name in a path is a 404. In an option it is a bad option."""
    try:
        yield
    except (UnknownModel, UnknownBank, UnknownClass) as error:
        raise InvalidOption(error.message) from None


def _targets(spec: ModelSpec, options: ModelOptions) -> tuple[int, ...]:
    with named_by_option():
        return tuple(dict.fromkeys(spec.classes.resolve(name).class_id for name in options.target))


def _versus(spec: ModelSpec, options: ModelOptions) -> int | Literal["runner-up"] | None:
    name = options.versus
    if name is None:
        return None
    if fold(name) == fold(RUNNER_UP) and not spec.classes.knows(name):
        return RUNNER_UP
    with named_by_option():
        return spec.classes.resolve(name).class_id
