"""Examples of a bank's concept: cut from the class's photos, and pasted on random ones."""

from dataclasses import replace
from functools import partial
from itertools import cycle

from tokencx_bank_store.concept_refs import BankConcepts
from tokencx_core.datasets import Entry
from tokencx_core.errors import InvalidOption
from tokencx_core.tasks import Pixels
from tokencx_worker.features.audit.passes import Passes
from tokencx_worker.features.audit.pasting import Cutout, Mask, paste
from tokencx_worker.features.audit.picked import picked_sightings
from tokencx_worker.features.audit.stages import Stage
from tokencx_worker.features.audit.subjects import Subject
from tokencx_worker.features.audit.survey import survey
from tokencx_worker.features.concept_test.photos import EXAMPLES, RANDOM, Sample
from tokencx_worker.passes.progress import ignore
from tokencx_worker.passes.reading import PreparedInput

_MOST_HOSTS = 40


def _hosts_among(photos: Sample) -> int:
    """How many of the random photos become examples. They then leave the random side."""
    if len(photos.random) < (least := EXAMPLES[0] + RANDOM[0]):
        raise InvalidOption(
            f"A bank's concept is pasted on some of the random photos, so a test of it needs "
            f"{least} of those, and there are {len(photos.random)}; add more."
        )
    return min(len(photos.random) // 3, _MOST_HOSTS)


def with_pasted(photos: Sample, wanted: BankConcepts, passes: Passes) -> Sample:
    count = _hosts_among(photos)
    subjects = [
        Subject(own.name, partial(_input, passes, own), (wanted.class_id,)) for own in photos.images
    ]
    surveyed, examples = survey(passes, wanted.bank, subjects, Stage(ignore)), dict(photos.concepts)
    for name, concepts in wanted.by_name.items():
        shown = [*picked_sightings(surveyed, wanted.class_id, concepts).items()]
        donors = cycle(shown[: -(-len(shown) // 2)])  # the clearer half
        examples[name] = [
            _pasted(passes, donor.subject, patches, host)
            for host, (donor, patches) in zip(photos.random[:count], donors, strict=False)
        ]
    return replace(photos, concepts=examples, random=photos.random[count:])


def _pasted(passes: Passes, donor: Subject, patches: Mask, host: Entry) -> Entry:
    def load() -> Pixels:
        return paste(Cutout(donor.pixels(), patches), _input(passes, host))

    return Entry(PreparedInput(host.location, load, host.digest), host.relative)


def _input(passes: Passes, entry: Entry) -> Pixels:
    return passes.model.read(entry).input
