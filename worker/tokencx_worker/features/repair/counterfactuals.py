"""Each photo three times: as it is, with a thing pasted on, and with it painted over.

Every class gets all three, so neither the thing nor the traces of the editing tell a class.
"""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Literal, get_args

import numpy as np

from tokencx_core.datasets import photo_seed
from tokencx_core.tasks import Pixels
from tokencx_worker.features.audit.pasting import Cutout, Mask, erase, paste
from tokencx_worker.features.audit.survey import Surveyed

Version = Literal["original", "pasted", "erased"]
VERSIONS: tuple[Version, ...] = get_args(Version)
_CLEAREST = 0.75  # the share of a thing's photos that it is cut from


@dataclass(frozen=True)
class Sightings:
    """Where a class's thing shows."""

    class_id: int
    patches: Mapping[Surveyed, Mask]  # by photo, of any class, the clearest first
    image: Callable[[Surveyed], Pixels]  # reads a photo again


@dataclass(frozen=True, eq=False)
class Case:
    photo: Surveyed
    own: Mask | None  # where it shows any of the things
    donor: Surveyed  # what is pasted comes from these patches of this photo
    donor_patches: Mask
    pasted_class: int  # the class whose thing that is
    image: Callable[[Surveyed], Pixels]

    def versions(self) -> list[Pixels]:
        """In the order of `VERSIONS`. A photo without the thing is painted over all the same."""
        pixels = self.image(self.photo)
        cutout = Cutout(self.image(self.donor), self.donor_patches)
        hole = self.donor_patches if self.own is None else self.own
        return [pixels, paste(cutout, pixels), erase(Cutout(pixels, hole))]


def cases(
    photos: Sequence[Surveyed],
    things: Sequence[Sightings],
    seed: int,
    spare: Sequence[Surveyed] = (),
) -> list[Case]:
    """Things are cut from `photos` alone, or from the `spare` ones if none of those shows them."""

    def donors(thing: Sightings, among: set[Surveyed]) -> list[Surveyed]:
        showing = [photo for photo in thing.patches if photo in among]
        return showing[: max(round(_CLEAREST * len(showing)), 1)]

    pools = [donors(thing, set(photos)) or donors(thing, set(spare)) for thing in things]
    found = []
    for at, photo in enumerate(photos):
        thing, pool = things[at % len(things)], pools[at % len(things)]
        draws = random.Random(photo_seed(seed, photo.name))
        donor = draws.choice([other for other in pool if other is not photo] or pool)
        shown = [one.patches[photo] for one in things if photo in one.patches]
        own = reduce(np.logical_or, shown) if shown else None
        found.append(Case(photo, own, donor, thing.patches[donor], thing.class_id, thing.image))
    return found
