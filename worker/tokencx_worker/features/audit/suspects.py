"""Every class's things, ranked by suspicion. The foremost are tried out on the model."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from tokencx_bank_store.suggestions import Suggested
from tokencx_core.schemas.audit import Accuracies, Signs
from tokencx_worker.features.audit.concept_groups import (
    Thing,
    find_things,
    sightings,
    sightings_among,
)
from tokencx_worker.features.audit.interventions import try_out
from tokencx_worker.features.audit.signs import measure, name_sign
from tokencx_worker.features.audit.stages import Stage
from tokencx_worker.features.audit.surroundings import Surroundings, find_surroundings
from tokencx_worker.features.audit.survey import Survey, Surveyed
from tokencx_worker.features.audit.suspicion import (
    LEAST_SUSPICION,
    POSSIBLE,
    foreignness,
    suspicion,
)
from tokencx_worker.validation.rates import rate

_SURE_TRIALS, _LEAST_TRIALS, _MOST_TRIALS = 1, 8, 40
_PHOTOS_A_TRIAL = 100  # a trial takes up to 60 passes, so trials add about half to a long audit


@dataclass(frozen=True)
class Lead:
    thing: Thing
    shown: Mapping[Surveyed, float]  # the photos that show it, the clearest first
    signs: Signs
    accuracy: Accuracies

    @property
    def suspicion(self) -> float:
        return suspicion(self.signs)


def find_leads(survey: Survey, suggested: Suggested, seed: int, stage: Stage) -> list[Lead]:
    """One for each thing, by falling suspicion."""
    count = min(max(len(survey.photos) // _PHOTOS_A_TRIAL, _LEAST_TRIALS), _MOST_TRIALS)
    boxed = sum(bool(p.subject.entry and p.subject.entry.boxes) for p in survey.photos)
    hiding, finding, trying = stage.split(boxed / 2, len(survey.photos) / 4, 40 * count)
    classes = [at for at in survey.explained_for if survey.bank.basis(at) is not None]
    around = find_surroundings(survey, classes, hiding.called("Hiding the boxes")) if boxed else {}
    finding, measuring = finding.called("Finding what recurs").split(1, 2)
    places: dict[Thing, list[Surveyed]] = {}
    for done, class_id in enumerate(classes, start=1):
        things = find_things(survey, class_id, around.get(class_id))
        places |= dict.fromkeys(things, survey.near(class_id))
        finding.reach(done / len(classes))
    leads = []
    for thing, shown in sightings_among(survey, places).items():
        name = name_sign(thing, suggested.get(thing.class_id, {}))
        leads.append(_lead(survey, thing, shown, name, around.get(thing.class_id)))
        measuring.reach(len(leads) / len(places))

    leads.sort(key=lambda lead: -lead.suspicion)
    # What is not foreign stays weak whatever a trial shows.
    first = [lead for lead in leads[:_SURE_TRIALS] if foreignness(lead.signs) >= LEAST_SUSPICION]
    foreign = [lead for lead in leads[_SURE_TRIALS:] if foreignness(lead.signs) >= POSSIBLE]
    worth_trying = [*first, *foreign][:count]
    everywhere = sightings(survey, [lead.thing for lead in worth_trying], survey.photos)
    by_thing = {lead.thing: lead for lead in leads}
    for done, (thing, shown) in enumerate(everywhere.items(), start=1):
        lead = _lead(survey, thing, shown, by_thing[thing].signs.name, around.get(thing.class_id))
        kin = (one for one in leads if one.thing.class_id == thing.class_id)
        others = {one.thing: one.shown for one in kin if one.thing is not thing}
        trial = try_out(survey, thing, shown, others, seed)
        signs = lead.signs.model_copy(update=trial.signs)
        accuracy = lead.accuracy.model_copy(update=trial.accuracy)
        by_thing[thing] = replace(lead, signs=signs, accuracy=accuracy)
        trying.called("Pasting the suspects").reach(done / len(everywhere))
    return sorted(by_thing.values(), key=lambda lead: -lead.suspicion)


def _lead(
    survey: Survey,
    thing: Thing,
    shown: Mapping[Surveyed, float],
    name: float | None,
    around: Surroundings | None,
) -> Lead:
    labelled = [
        photo for photo in survey.by_class.get(thing.class_id, []) if photo.subject.class_ids
    ]
    others = [p for p in shown if p.subject.class_ids and thing.class_id not in p.classes]
    accuracy = Accuracies(
        with_it=rate(photo.is_right for photo in labelled if photo in shown),
        without_it=rate(photo.is_right for photo in labelled if photo not in shown),
        others_with_it=rate(photo.is_right for photo in others),
        erased=None,
        before_pasting=None,
        pasted=None,
    )
    return Lead(thing, shown, measure(survey, thing, shown, accuracy, name, around), accuracy)
