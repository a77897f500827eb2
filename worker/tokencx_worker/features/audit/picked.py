"""Where the concepts that a person picked from a bank lie in some photos."""

from tokencx_core.errors import InvalidOption
from tokencx_worker.features.audit.concept_groups import LEAST_PHOTOS, sightings, thing_of
from tokencx_worker.features.audit.pasting import Mask, widened
from tokencx_worker.features.audit.survey import Survey, Surveyed


def picked_sightings(survey: Survey, class_id: int, concepts: list[int]) -> dict[Surveyed, Mask]:
    """The photos of any class that show them, the clearest first, each with its patches."""
    label = survey.passes.model.spec.classes[class_id].label
    if len(survey.explained_for.get(class_id, ())) < LEAST_PHOTOS:
        raise InvalidOption(
            f"It takes {LEAST_PHOTOS} readable photos of {label!r} to find its concepts; add some."
        )
    thing = thing_of(survey, class_id, concepts)
    shown = sightings(survey, [thing], survey.photos)[thing]
    if not thing.examples or not shown:
        raise InvalidOption(
            f"The photos of {label!r} do not show concept {' and '.join(map(str, concepts))} of "
            f"the bank {survey.bank.name!r}; check the bank, or give photos that do."
        )
    return {photo: widened(thing.patches(survey, photo)) for photo in shown}
