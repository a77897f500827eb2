"""The outline `sam`: which prompts SAM gets, and which of its masks are taken."""

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from tokencx_core.tasks import Pixels, Prompt
from tokencx_worker.engine.maps import resized
from tokencx_worker.explaining.outlines.pieces import tidied, weighed_pieces
from tokencx_worker.models.sam import Sam

_MOST_OBJECTS = 4


def by_prompt(sam: Sam, photo: Pixels, prompt: Prompt) -> Tensor:
    """An annotator knows better than the evidence. Log-odds [height, width]."""
    found = sam.candidates(sam.embed(photo), [prompt])
    odds = resized(found.odds[found.quality.argmax(), None], (photo.shape[0], photo.shape[1]))[0]
    return tidied(odds, torch.ones_like(odds))


def by_evidence(sam: Sam, photo: Pixels, rough: Tensor, evidence: Tensor) -> Tensor:
    labels, weights = weighed_pieces(rough, evidence)
    height, width = labels.shape
    boxes, prompts = ndimage.find_objects(labels), []
    for piece in np.argsort(-weights[1:])[:_MOST_OBJECTS]:
        rows, columns = boxes[piece]
        box = columns.start / width, rows.start / height, columns.stop / width, rows.stop / height
        prompts.append(Prompt(box=box))
    if not prompts:
        return rough
    found = sam.candidates(sam.embed(photo), prompts)
    best = found.quality.view(-1, 3).argmax(dim=1) + 3 * torch.arange(len(prompts))
    return tidied(resized(found.odds[best].amax(dim=0)[None], (height, width))[0], evidence)
