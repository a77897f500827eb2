"""Exemplars for a finished bank, from photos that it was not built on."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path

from tokencx_bank_store import BankStore
from tokencx_core.catalog import find_model
from tokencx_core.errors import AmbiguousClass, InvalidBank, InvalidOption, UnknownClass
from tokencx_core.images import find_photos
from tokencx_core.methods import require_concepts
from tokencx_core.settings import Settings
from tokencx_worker.building.exemplars import Strongest
from tokencx_worker.building.reading import Progress, Reader, Report
from tokencx_worker.engine.bases import TableCache
from tokencx_worker.engine.evidence import most_likely
from tokencx_worker.engine.networks import fingerprint
from tokencx_worker.engine.recipes import RECIPES
from tokencx_worker.engine.solvers.nnls import solve
from tokencx_worker.engine.vit import SplitViT
from tokencx_worker.loading import choose_device, load_network

(_PREDICTED,) = most_likely(1)
_TABLE_BYTES = 64 * 2**20


@dataclass(frozen=True)
class Indexed:
    bank: str
    classes: int
    photos: int
    outside: int  # photos of classes that the bank lacks


def index_folder(
    settings: Settings,
    folder: Path,
    model: str,
    name: str | None = None,
    *,
    predict: bool = False,
    report: Report = lambda event: None,
) -> Indexed:
    """Store the best patches of each class that the folder shows. Other classes keep theirs.

    A photo's class is the one that its top folder names, or else the model's prediction.
    """
    spec, store = find_model(settings.home, model), BankStore(settings.home)
    require_concepts(spec)
    bank = store.open(spec, name)
    if bank.recipe not in RECIPES:
        raise InvalidBank(f"The recipe {bank.recipe!r} needs a newer tokencx; use another bank.")
    if not (paths := find_photos(folder)):
        raise InvalidOption(f"{folder} holds no photos; name a folder that does.")

    @cache
    def class_of(top_folder: str) -> int:
        try:
            return spec.classes.resolve(top_folder).class_id
        except UnknownClass:
            return _PREDICTED
        except AmbiguousClass as error:
            raise InvalidOption(f"Rename {folder / top_folder}. {error.detail}") from None

    def target(path: Path) -> int:
        top, *below = path.relative_to(folder).parts
        return class_of(top) if below and not predict else _PREDICTED

    wanted = {_PREDICTED, *bank.class_ids}
    places = {path: at for at, path in enumerate((p for p in paths if target(p) in wanted), 1)}
    network = load_network(settings.home, spec)
    bank.check_weights(fingerprint(network))
    vit = SplitViT(network.to(choose_device(settings)), spec.mean, spec.std)
    reader, tables = Reader(settings, vit, folder), TableCache(_TABLE_BYTES)
    strongest: dict[int, Strongest] = defaultdict(Strongest)
    seen: Counter[int] = Counter()

    photos = reader.readable(places, report)
    while part := list(islice(photos, reader.batch)):
        samples, pixels = zip(*part, strict=True)
        targets = [target(sample.path) for sample in samples]
        found = reader.evidence(pixels, targets, bank.block, RECIPES[bank.recipe])
        classes = found.targets[:, 0].tolist()
        for sample, class_id, evidence in zip(samples, classes, found.evidence.cpu(), strict=True):
            seen[class_id] += 1
            if class_id in wanted:
                strongest[class_id].add(sample, solve(evidence, tables.get(bank, class_id))[0])
        report(Progress(spec.classes[classes[-1]].label, places[samples[-1].path], len(places)))

    if not strongest:
        raise InvalidOption(
            f"No readable photo in {folder} shows a class of the bank {bank.name!r}; add some, "
            "or put photos into folders named by class."
        )
    crops = store.crops(bank, "index")
    for class_id, best in strongest.items():
        crops.write(class_id, best.shots(reader.photo), spec.grid)
    used = sum(seen[class_id] for class_id in strongest)
    return Indexed(bank.name, len(strongest), used, len(paths) - len(places) + seen.total() - used)
