"""Exemplars for a finished bank, from photos that it was not built on."""

from collections import defaultdict
from dataclasses import dataclass

from tokencx_bank_store.crops import Crops
from tokencx_bank_store.memory import ConceptBank
from tokencx_core.catalog import ModelSpec
from tokencx_core.datasets import Dataset, Entry
from tokencx_core.errors import AmbiguousClass, InvalidOption
from tokencx_core.schemas.build import IndexOptions
from tokencx_worker.explainer import ModelExplainer
from tokencx_worker.features.build.exemplars import Strongest
from tokencx_worker.models.loaded import LoadedModel
from tokencx_worker.passes.progress import OnProgress, Progress, RunLog, ignore
from tokencx_worker.passes.reading import announce


@dataclass(frozen=True)
class Indexed:
    bank: str
    classes: int  # 0 in a bank for all photos
    photos: int
    outside: int  # photos of classes that the bank lacks
    warnings: list[str]


def run(
    model: LoadedModel,
    photos: Dataset,
    options: IndexOptions,
    progress: OnProgress = ignore,
    *,
    bank: ConceptBank,
    crops: Crops,
) -> Indexed:
    """Add the best patches of each class that the photos show to `crops`.

    Earlier exemplars stay. A photo's class is its label, or else the model's prediction.
    """
    spec, log, explainer = model.spec, RunLog(progress), ModelExplainer(model, bank)
    announce(photos, log)
    uses_labels, held = not (options.predict or bank.for_all), {None, *bank.class_ids}
    targets = {entry: _class_of(entry, spec) if uses_labels else None for entry in photos.entries}
    wanted = [entry for entry, target in targets.items() if target in held]
    places = {entry: at for at, entry in enumerate(wanted, 1)}
    strongest: dict[int, Strongest] = defaultdict(Strongest)
    used, outside = 0, len(targets) - len(wanted)
    for batch in model.batches(wanted, log):
        inputs, classes = [own.input for own in batch], [targets[own.entry] for own in batch]
        found = explainer.activations(inputs, classes)
        for at, (entry, _, size) in enumerate(batch):
            class_id = int(found.targets[at])
            if found.in_bank[at]:
                strongest[class_id].add((entry, size), found.values[at, 0].flatten(1))
                used += 1
            else:
                outside += 1
        log(Progress(spec.classes[class_id].label, places[entry], len(wanted)))

    if not strongest and bank.for_all:
        raise InvalidOption(f"No photo in {photos} is readable; name a folder of photos.")
    if not strongest:
        raise InvalidOption(
            f"No readable photo in {photos} shows a class of the bank {bank.name!r}; add some, "
            "or put photos into folders named by class."
        )
    for class_id, best in strongest.items():
        crops.add(class_id, best.shots(model.reader, spec, log), spec)
    return Indexed(bank.name, 0 if bank.for_all else len(strongest), used, outside, log.warnings)


def _class_of(entry: Entry, spec: ModelSpec) -> int | None:
    """Return the first of a photo's labels that is a class of the model."""
    for label in entry.labels:
        try:
            if spec.classes.knows(label):
                return spec.classes.of_folder(label).class_id
        except AmbiguousClass as error:
            what = entry.class_folder or f"the label of {entry.name}"
            raise InvalidOption(f"Rename {what}. {error.message}") from None
    return None
