"""Exemplars for a finished bank, from photos that it was not built on."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from tokencx_bank_store import Bank, BankStore
from tokencx_core.catalog import find_model
from tokencx_core.classes import EVERY_CLASS
from tokencx_core.datasets import Entry, Sources, read_dataset
from tokencx_core.errors import AmbiguousClass, InvalidOption
from tokencx_core.methods import require_concepts
from tokencx_core.settings import Settings
from tokencx_core.tasks import Pixels
from tokencx_worker.engine.concepts.bases import TableCache
from tokencx_worker.engine.concepts.place.tokens import patches_of
from tokencx_worker.engine.networks.heads import predicted
from tokencx_worker.engine.solvers.nnls import solve
from tokencx_worker.explainer.label_free import stored_concepts
from tokencx_worker.features.build.exemplars import Strongest
from tokencx_worker.models.loaded import LoadedModel, load_model
from tokencx_worker.passes.progress import OnProgress, Progress, ignore
from tokencx_worker.passes.reading import Reader, announce

_TABLE_BYTES = 64 * 2**20

# Each photo's class, and its activations, [rank, patches], if the bank has that class.
Found = Iterator[tuple[int, Tensor | None]]
# From photos and their classes, where None stands for the predicted one.
Activations = Callable[[Sequence[Pixels], Sequence[int | None]], Found]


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
    activations = (_place if bank.kind == "place" else _token_cx)(loaded, bank)
    strongest: dict[int, Strongest] = defaultdict(Strongest)
    seen: Counter[int] = Counter()

    for samples, pixels in reader.batches(wanted, on_progress):
        found = activations(pixels, [targets[sample.path] for sample in samples])
        for sample, (class_id, codes) in zip(samples, found, strict=True):
            seen[class_id] += 1
            if codes is not None:
                strongest[class_id].add(sample, codes)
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


def _token_cx(model: LoadedModel, bank: Bank) -> Activations:
    tables = TableCache(_TABLE_BYTES)

    def activations(photos: Sequence[Pixels], targets: Sequence[int | None]) -> Found:
        found = model.evidence(photos, targets, bank.block, bank.recipe)
        for class_id, rows in zip(found.targets[:, 0].tolist(), found.evidence.cpu(), strict=True):
            is_held = bank.basis(class_id) is not None
            yield class_id, solve(rows, tables.get(bank, class_id))[0] if is_held else None

    return activations


def _place(model: LoadedModel, bank: Bank) -> Activations:
    def activations(photos: Sequence[Pixels], targets: Sequence[int | None]) -> Found:
        vit, tokens = model.network, model.tokens(photos, bank.block)
        if bank.for_all:
            targets = [EVERY_CLASS.class_id] * len(photos)
        elif None in targets:
            top = predicted(vit.tail(tokens, bank.block)[0], model.spec.activation).tolist()
            targets = [p if t is None else t for t, p in zip(targets, top, strict=True)]
        for class_id, patches in zip(targets, patches_of(vit, tokens), strict=True):
            assert class_id is not None
            stored = stored_concepts(bank, class_id, vit.device)
            yield class_id, stored.dictionary.encode(patches).T if stored else None

    return activations
