"""Examples of a bank's concept: cut from the class's photos, and pasted on random ones."""

from dataclasses import replace
from itertools import cycle

from tokencx_bank_store.concept_refs import BankConcepts
from tokencx_core.datasets import Entry
from tokencx_core.errors import InvalidOption
from tokencx_worker.features.audit.bank import BankMaps
from tokencx_worker.features.audit.concept_groups import locate
from tokencx_worker.features.audit.pasting import Cutout, Mask, as_editable, as_input, paste
from tokencx_worker.features.audit.survey import Survey, Surveyed, survey
from tokencx_worker.features.concept_test.photos import EXAMPLES, RANDOM, Sample
from tokencx_worker.models.loaded import LoadedModel
from tokencx_worker.passes.cache import PassCache
from tokencx_worker.passes.reading import Input, PreparedInput

_MOST_HOSTS = 40


def _hosts_among(photos: Sample) -> int:
    """How many of the random photos become examples. They then leave the random side."""
    if len(photos.random) < (least := EXAMPLES[0] + RANDOM[0]):
        raise InvalidOption(
            f"A bank's concept is pasted on some of the random photos, so a test of it needs "
            f"{least} of those, and there are {len(photos.random)}; add more."
        )
    return min(len(photos.random) // 3, _MOST_HOSTS)


def with_pasted(
    photos: Sample, wanted: BankConcepts, model: LoadedModel, cache: PassCache
) -> Sample:
    count, examples = _hosts_among(photos), dict(photos.concepts)
    entries = [replace(own, class_ids=(wanted.class_id,)) for own in photos.images]
    maps = BankMaps(survey(model, entries, cache, block=wanted.bank.block), wanted.bank)
    for name, concepts in wanted.by_name.items():
        shown = [*locate(maps, wanted.class_id, concepts).items()]
        donors = cycle(shown[: -(-len(shown) // 2)])  # the clearer half
        examples[name] = [
            _pasted(maps.survey, donor, patches, host)
            for host, (donor, patches) in zip(photos.random[:count], donors, strict=False)
        ]
    return replace(photos, concepts=examples, random=photos.random[count:])


def _pasted(surveyed: Survey, donor: Surveyed, patches: Mask, host: Entry) -> Entry:
    def load() -> Input:
        cutout = Cutout(surveyed.image(donor), patches)
        return as_input(paste(cutout, as_editable(surveyed.model.read(host).input)))

    return Entry(PreparedInput(host.location, load, host.digest), host.relative)
