"""Finds the photos of a repair in the audit that it starts from."""

from collections import defaultdict
from pathlib import PurePosixPath

import numpy as np
import torch

from tokencx_core.schemas.audit import Audit, AuditedPhoto
from tokencx_worker.engine.networks.heads import scores
from tokencx_worker.features.audit.survey import Survey, Surveyed

_MIN_CONFIRMED = 0.8  # of the photos with a namesake in the audit
_SAME_PRECISION, _OTHER_PRECISION = 0.05, 1.0  # tolerances, in log odds


def audited_photos(audit: Audit, survey: Survey) -> dict[Surveyed, AuditedPhoto]:
    """Return the audit's record of each photo that it saw.

    The audit may have been run on a folder above or below this one, and another set may use the
    same file names. So a record must agree in the file's name, its class and the model's output.
    """
    namesakes = defaultdict(list)
    for record in audit.photos:
        namesakes[PurePosixPath(record.path).name].append(record)
    is_alike = audit.precision == survey.model.precision
    tolerance, found, named = _SAME_PRECISION if is_alike else _OTHER_PRECISION, {}, 0
    for photo in survey.photos:
        records = [
            record
            for record in namesakes.get(PurePosixPath(photo.name).name, ())
            if record.class_id in (photo.class_ids or (None,))
            and _is_same_path(record.path, photo.name)
        ]
        if not records:
            continue
        logits = torch.tensor(survey.logits[photo.row])
        own = _log_odds(float(scores(logits, survey.model.spec.activation).max()))
        distances = [abs(_log_odds(record.probability) - own) for record in records]
        named += not photo.is_against
        if min(distances) <= tolerance:
            found[photo] = records[int(np.argmin(distances))]
    is_same_set = sum(not photo.is_against for photo in found) >= _MIN_CONFIRMED * named
    if not is_same_set:
        return {}
    held_out = [photo for photo in survey.photos if photo.is_against]
    if sum(photo in found for photo in held_out) < _MIN_CONFIRMED * len(held_out):
        return {photo: record for photo, record in found.items() if not photo.is_against}
    return found


def _is_same_path(first: str, second: str) -> bool:
    return f"/{first}".endswith(f"/{second}") or f"/{second}".endswith(f"/{first}")


def _log_odds(probability: float) -> float:
    return float(np.log((probability + 1e-5) / (1 - probability + 1e-5)))
