"""A worker whose contributions are known, for the models of `tests.labeling.own`."""

from dataclasses import replace

import numpy as np
import pytest

from tests.labeling import own
from tests.web.support import on_screen
from tokencx_core.tasks import ClassScore, OutlineMap

# The contributions of the concepts 0 and 1.
ALONE, VERSUS, TWIN = (1.2, 2.1), (0.9, -0.4), (5.0, 0.5)


class WeighingQueue(own.MarkQueue):
    """Concept 1 is the red mark, and concept 0 a weaker one in a corner.

    Their regions show a tail and a face, unless the photo is explained as the class `twin`.
    """

    async def explain(self, task):
        outcome = await super().explain(task)
        weighed = tuple(_weighed(each, task) for each in outcome.explanations)
        if self.loaded[task.model].activation == "regression":
            weighed = tuple(replace(each, probability=None) for each in weighed)
        return replace(outcome, explanations=weighed)


def _weighed(explained, task):
    found = explained.concepts
    if len(found.scores) != 2:
        return explained
    found.scores[0], found.heatmaps[0, -1, 0], found.shares[:] = 3, 1, (0.375, 0.625)
    found = replace(found, shows=("tail", "face") if explained.class_id == 0 else ())
    if task.contributions:
        values = np.float32(VERSUS if task.versus else TWIN if explained.class_id else ALONE)
        errors, total = np.zeros(2, np.float32), float(values.sum())
        found = replace(found, contributions=values, contribution_errors=errors, joint_drop=total)
    versus = None if task.versus is None else ClassScore(task.versus, 0.3, 8)
    outline = task.refine and OutlineMap(task.refine, np.uint8(255 * explained.saliency))
    return replace(explained, concepts=found, versus=versus, outline=outline)


def assert_on_the_mark(frame, box):
    """The layer changes the photo around the mark, and what the model did not see is pale."""
    shown = on_screen(frame, own.SIZE)
    frame.locator(".layer").evaluate("(layer) => { layer.style.opacity = 0; }")
    is_changed = np.abs(shown - on_screen(frame, own.SIZE)).max(axis=2) > 25
    rows, columns = np.nonzero(is_changed & own.pixels_of(np.add(own.VIEW, (12, 12, -12, -12))))
    centre = [(box[0] + box[2]) / 2, (box[1] + box[3]) / 2]
    found = [columns.mean(), rows.mean()]
    assert found == pytest.approx(centre, abs=10), found
    assert shown[120, 520].min() > 170 > shown[70, 290].max()
