"""A worker whose contributions are known, for the models of `tests.labeling.own`."""

from dataclasses import replace

import numpy as np

from tests.labeling.own import MarkQueue
from tokencx_core.tasks import ClassScore, OutlineMap

ALONE, VERSUS = (1.2, 2.1), (0.9, -0.4)  # the contributions of the concepts 0 and 1


class WeighingQueue(MarkQueue):
    """Concept 1 is the red mark, and concept 0 a weaker one in a corner."""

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
    if task.contributions:
        values = np.float32(ALONE if task.versus is None else VERSUS)
        errors, total = np.zeros(2, np.float32), float(values.sum())
        found = replace(found, contributions=values, contribution_errors=errors, joint_drop=total)
    versus = None if task.versus is None else ClassScore(task.versus, 0.3, 8)
    outline = task.refine and OutlineMap(task.refine, np.uint8(255 * explained.saliency))
    return replace(explained, concepts=found, versus=versus, outline=outline)
