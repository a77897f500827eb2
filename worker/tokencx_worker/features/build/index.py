"""Exemplars for a finished bank, from photos that it was not built on."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from tokencx_bank_store import BankStore
from tokencx_core.catalog import find_model
from tokencx_core.datasets import Entry, Sources, read_dataset
from tokencx_core.errors import AmbiguousClass, InvalidOption
from tokencx_core.methods import require_concepts
from tokencx_core.settings import Settings
from tokencx_worker.explainer import ModelExplainer
from tokencx_worker.features.build.exemplars import Strongest
from tokencx_worker.models.loaded import load_model
from tokencx_worker.passes.progress import OnProgress, Progress, ignore
from tokencx_worker.passes.reading import Reader, announce


@dataclass(frozen=True)
class Indexed:
    bank: str
    classes: int  # 0 in a bank for all photos
    photos: int
    outside: int  # photos of classes that the bank lacks


def index_folder(
    settings: Settings,
    folder: Sources,
    model: str,
    name: str | None = None,
    *,
    predict: bool = False,
    on_progress: OnProgress = ignore,
) -> Indexed:
    """Store the best patches of each class that the folder shows. Other classes keep theirs.

    A photo's class is the one that its folder or a table names, or else the model's prediction.
    """
    spec, store = find_model(settings.home, model), BankStore(settings.home)
    require_concepts(spec)
    bank = store.open(spec, name)
    dataset = read_dataset(folder, spec.classes)
    announce(dataset, on_progress)

    def target(entry: Entry) -> int | None:
        for label in () if predict or bank.for_all else entry.labels:
            try:
                if spec.classes.knows(label):
                    return spec.classes.of_folder(label).class_id
            except AmbiguousClass as error:
                what = entry.class_folder or f"the label of {entry.name}"
                raise InvalidOption(f"Rename {what}. {error.detail}") from None
        return None

    held = {None, *bank.class_ids}
    wanted = [entry for entry in dataset.entries if target(entry) in held]
    targets = {entry.path: target(entry) for entry in wanted}
    places = {path: at for at, path in enumerate(targets, 1)}
    loaded = load_model(settings, spec)
    loaded.check_bank(bank)
    reader = Reader(settings, spec, loaded.batch)
    explainer = ModelExplainer(loaded, bank)
    strongest: dict[int, Strongest] = defaultdict(Strongest)
    seen: Counter[int] = Counter()

    for samples, pixels in reader.batches(wanted, on_progress):
        found = explainer.activations(pixels, [targets[sample.path] for sample in samples])
        for at, (class_id,) in enumerate(found.targets.tolist()):
            seen[class_id] += 1
            if found.in_bank[at]:
                strongest[class_id].add(samples[at], found.values[at, 0].flatten(1))
        on_progress(Progress(spec.classes[class_id].label, places[samples[-1].path], len(places)))

    if not strongest and bank.for_all:
        raise InvalidOption(f"No photo in {dataset} is readable; name a folder of photos.")
    if not strongest:
        raise InvalidOption(
            f"No readable photo in {dataset} shows a class of the bank {bank.name!r}; add some, "
            "or put photos into folders named by class."
        )
    crops = store.crops(bank, "index")
    for class_id, best in strongest.items():
        crops.write(class_id, best.shots(reader.photo), spec)
    used = sum(seen[class_id] for class_id in strongest)
    outside = len(dataset.entries) - len(places) + seen.total() - used
    return Indexed(bank.name, 0 if bank.for_all else len(strongest), used, outside)
