"""Experiments on the model: paste a suspect, paint it over, or hide the object."""

import random
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, cycle, islice, zip_longest

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from tokencx_core.datasets.boxes import draw_boxes
from tokencx_core.errors import InvalidOption
from tokencx_core.schemas.audit import Rate
from tokencx_core.tasks import Floats
from tokencx_worker.features.audit.bank import MIN_PHOTOS, BankMaps, sample_of
from tokencx_worker.features.audit.concept_groups import ConceptGroup
from tokencx_worker.features.audit.pasting import Cutout, erase, paste, widened
from tokencx_worker.features.audit.stages import Stage
from tokencx_worker.features.audit.survey import (
    MIDDLE,
    Survey,
    Surveyed,
    distance_from_centre,
    evenly,
)
from tokencx_worker.passes.progress import Notice
from tokencx_worker.validation.rates import rate, sure_gap

_PHOTOS = 12  # for each experiment
_DONORS = 8
_NO_LIFT = 0.05
_HOST_CLASSES = 3  # or more, where those have too few photos
_TOUCHED = 0.05  # of a patch
_DOUBT = 0.5  # photos that speak against a sign, so that a single one cannot make it certain
_TINY = 1e-9


@dataclass(frozen=True)
class PasteTest:
    signs: dict[str, float | None]  # fields of `Signs`
    accuracy: dict[str, Rate | None]  # fields of `Accuracies`


def paste_test(
    survey: Survey,
    group: ConceptGroup,
    shown: Container[Surveyed],
    others: Mapping[ConceptGroup, Container[Surveyed]],
    seed: int,
) -> PasteTest:
    """Paint a group over where it shows, and paste it on photos that lack it.

    Args:
        survey: The photos.
        group: The suspect.
        shown: The photos that show it.
        others: The class's other groups, with the photos that show each.
        seed: It chooses the photos.
    """

    def cut(photo: Surveyed) -> Cutout:
        """Add a rim, except where another group lies: a background must not bring a logo along."""
        patches = group.patches(survey, photo)
        taken = [other.patches(survey, photo) for other in others if photo in others[other]]
        return Cutout(survey.image(photo), patches | (widened(patches) & ~np.any(taken, axis=0)))

    def painted_over(photos: list[Surveyed]) -> tuple[Rate | None, Rate | None]:
        """Return the accuracy on some of these photos, before and after."""
        photos = draws.sample(photos, min(len(photos), _PHOTOS))
        after = survey.predict([erase(cut(photo)) for photo in photos])
        return rate(photo.is_right for photo in photos), rate(_are_right(photos, after))

    draws, own = random.Random(seed), group.class_id
    before, erased = painted_over([p for p in survey.by_class.get(own, []) if p in shown])
    result = PasteTest({"loss": sure_gap(before, erased)}, {"erased": erased})
    strangers = [p for p in survey.photos if p in shown and own not in p.classes]
    if sum(photo.predicted == own for photo in strangers) >= MIN_PHOTOS:
        before, result.accuracy["others_erased"] = painted_over(strangers)
        result.signs["recovery"] = sure_gap(result.accuracy["others_erased"], before)

    hosts = _hosts(survey, own, shown, draws)
    are_strangers = len(hosts) >= MIN_PHOTOS
    if not are_strangers:  # all of those show it, so take the class's own that lack it and fail
        missed = [p for p in survey.by_class.get(own, []) if p not in shown and not p.is_right]
        hosts = draws.sample(missed, min(len(missed), _PHOTOS))
    if len(hosts) < MIN_PHOTOS:
        return result
    cutouts, pixels = [*map(cut, group.examples[:_DONORS])], [*map(survey.image, hosts)]
    plain, pasted = survey.logits_of(hosts), survey.predict([*map(paste, cycle(cutouts), pixels)])
    rivals = torch.tensor([p.classes[0] if are_strangers else p.predicted for p in hosts])[:, None]

    def margin(logits: Tensor) -> float:
        """Return the class's mean lead over each host's rival. logits: [hosts, classes]."""
        return float((logits[:, own] - logits.gather(1, rivals)[:, 0]).mean())

    typical = survey.logits_of(group.examples).mean(dim=0)
    way = margin(typical.expand_as(plain)) - margin(plain)
    control, has_flipped = plain, (pasted.argmax(dim=1) == own) & (plain.argmax(dim=1) != own)
    if has_flipped.any() or margin(pasted) - margin(plain) > _NO_LIFT * way:
        # A paste also hides part of its host, and that alone may be what moved the model.
        places = (cutout.patches for cutout in cycle(cutouts))
        control = survey.predict([*map(erase, map(Cutout, pixels, places))])
    lift = (margin(pasted) - max(margin(control), margin(plain))) / way if way > 0 else 0
    flips = has_flipped[(plain.argmax(dim=1) != own) & (control.argmax(dim=1) != own)]
    result.signs["lift"] = min(max(lift, 0.0), 1.0)
    result.signs["flips"] = float(flips.float().mean()) if len(flips) >= MIN_PHOTOS else None
    if are_strangers:
        result.accuracy["before_pasting"] = rate(host.is_right for host in hosts)
        result.accuracy["pasted"] = rate(_are_right(hosts, pasted))
    return result


def hide_middle(survey: Survey, photos: Mapping[int, Sequence[Surveyed]]) -> dict[int, list[int]]:
    """Return the predictions for some of each class's photos, with their middle painted over."""
    middle = distance_from_centre(survey.model.network.grid) <= MIDDLE

    def predicted(own: Sequence[Surveyed]) -> list[int]:
        edited = [erase(Cutout(survey.image(photo), middle)) for photo in evenly(own, _PHOTOS)]
        return survey.predict(edited).argmax(dim=1).tolist()

    return {class_id: predicted(own) for class_id, own in photos.items()}


@dataclass(frozen=True)
class BoxTest:
    """What one class's boxed photos tell about its concepts."""

    evidence: NDArray[np.float64]  # [rank]: each concept's shares, summed over the photos
    outside: NDArray[np.float64]  # [rank]: the part of that outside the boxes
    photos: int
    kept: float  # how often the class is given with the boxes hidden, beyond chance

    @property
    def shares_outside(self) -> NDArray[np.float64]:
        return self.outside / (self.evidence + _TINY)

    def off_object(self, concepts: Sequence[int]) -> float:
        own = list(concepts)
        share = self.outside[own].sum() / (self.evidence[own].sum() + _TINY)
        return float(share * self.photos / (self.photos + _DOUBT))

    def without_object(self, concepts: Sequence[int]) -> float:
        return float(self.outside[list(concepts)].sum() / (self.outside.sum() + _TINY) * self.kept)


def box_tests(maps: BankMaps, stage: Stage) -> dict[int, BoxTest]:
    """Return the test of each class that has a photo with boxes."""
    survey, classes, faults = maps.survey, maps.classes, list[str]()
    boxed: dict[int, dict[Surveyed, Floats]] = {}
    given: dict[int, Counter[int | None]] = {}
    for done, class_id in enumerate(classes, start=1):
        photos = sample_of(survey, class_id)
        if sum(bool(photo.entry.boxes) for photo in photos) < _PHOTOS:
            photos = survey.explained_for[class_id]
        photos = [photo for photo in photos if photo.entry.boxes and class_id in photo.classes]
        for photo in evenly(photos, 5 * _PHOTOS):
            try:
                boxed.setdefault(class_id, {})[photo] = _inside_boxes(survey, photo)
            except InvalidOption as error:
                faults.append(f"{photo.name}: {error.detail}")
        if own := boxed.get(class_id):
            hidden = islice(own.items(), _PHOTOS)
            given[class_id] = Counter(_class_without(survey, *each) for each in hidden)
        stage.reach(done / len(classes))
    if faults:
        text = f"The boxes of {len(faults)} photos were not used, as in {faults[0]}"
        stage.on_progress(Notice(text, is_warning=True))
    everywhere = sum(given.values(), Counter[int | None]())

    def test(class_id: int) -> BoxTest:
        own, others = given[class_id], everywhere - given[class_id]
        # A model gives some class to an empty scene too, and often the same one.
        chance = (others[class_id] + 1 / len(survey.labels)) / (others.total() - others[None] + 1)
        kept = max(own[class_id] / (own.total() + _DOUBT) - chance, 0) / (1 - chance + _TINY)
        shares = maps.of([*boxed[class_id]], class_id).double().numpy()
        shares /= shares.sum(axis=(1, 2, 3), keepdims=True) + _TINY
        outside = shares * (1 - np.array([*boxed[class_id].values()])[:, None])
        return BoxTest(shares.sum(axis=(0, 2, 3)), outside.sum(axis=(0, 2, 3)), len(shares), kept)

    return {class_id: test(class_id) for class_id in given}


def _inside_boxes(survey: Survey, photo: Surveyed) -> Floats:
    """Return the share of each patch that the photo's boxes cover: [rows, columns]."""
    inside = draw_boxes(photo.entry.boxes, photo.size, survey.model.spec).astype(np.float32)
    size = survey.model.network.grid[::-1]
    return np.asarray(Image.fromarray(inside).resize(size, Image.Resampling.BOX))


def _class_without(survey: Survey, photo: Surveyed, inside: Floats) -> int | None:
    """Return the prediction with the boxes hidden, or None if they cover the whole photo."""
    hidden = torch.tensor(inside).flatten() > _TOUCHED
    return None if hidden.all() else int(survey.predict_without(photo, hidden[None]).argmax())


def _are_right(photos: list[Surveyed], logits: Tensor) -> list[bool]:
    predicted = logits.argmax(dim=1).tolist()
    return [best in photo.classes for photo, best in zip(photos, predicted, strict=True)]


def _hosts(
    survey: Survey, class_id: int, shown: Container[Surveyed], draws: random.Random
) -> list[Surveyed]:
    """Return photos without the group, from the most similar classes in turn."""
    classes: list[list[Surveyed]] = []
    for other in survey.similar_classes(class_id):
        if len(classes) >= _HOST_CLASSES and sum(map(len, classes)) >= _PHOTOS:
            break
        free = [p for p in survey.by_class[other] if p not in shown and class_id not in p.classes]
        classes.append(draws.sample(free, len(free)))
    in_turns = dict.fromkeys(filter(None, chain(*zip_longest(*classes))))
    return list(islice(in_turns, _PHOTOS))
