"""The bank whose concepts an audit uses: the model's own, or one from the audited photos."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from tokencx_bank_store import Bank, BankStore
from tokencx_bank_store.suggestions import Suggestions
from tokencx_core.catalog import ModelSpec
from tokencx_core.datasets import ClassPhotos, Dataset, Entry, listing_digest
from tokencx_core.errors import DownloadFailed, InvalidOption
from tokencx_core.roots import Roots
from tokencx_core.schemas.audit import AuditOptions
from tokencx_core.settings import Settings
from tokencx_worker.features.audit.passes import Passes
from tokencx_worker.features.audit.stages import Stage
from tokencx_worker.features.audit.subjects import Subject, batches
from tokencx_worker.features.build.build import BuildPlan, build_from
from tokencx_worker.features.name.banks import name_bank
from tokencx_worker.models.pretrained import has_siglip
from tokencx_worker.passes.progress import Notice
from tokencx_worker.passes.resuming import digest

_RANK = 6  # two more than usual, so that a mark need not share a concept with a part
_PER_CLASS = 60


def bank_from(
    settings: Settings,
    passes: Passes,
    dataset: Dataset,
    subjects: Sequence[Subject],
    options: AuditOptions,
    roots: Roots,
    stage: Stage,
) -> Bank:
    """A class learns from its own photos and from those that are taken for it.

    Without the latter, no concept could show what pulled them. The name follows from the photos,
    so that a second run finds the bank or its draft. It becomes active if no other is.
    """
    model, store, seed = passes.model, BankStore(settings.home), options.seed
    members: dict[int, list[Entry]] = defaultdict(list)
    names = options.suggest_names and has_siglip()
    predicting, building, naming = stage.split(1, 2, 4 * names)
    for part, pixels in batches(subjects, model.batch, stage.on_progress):
        for subject, best in zip(part, passes.logits(pixels).argmax(dim=1).tolist(), strict=True):
            assert subject.entry
            entry = replace(subject.entry, class_folder=None)
            if subject.is_against:  # the two sets may hold the same names
                entry.relative = f"against/{entry.relative}"
            for class_id in {best, *subject.class_ids}:
                members[class_id].append(entry)
        predicting.reach((part[-1].index + 1) / len(subjects))
    if not members:
        raise InvalidOption(f"{dataset} has no usable photo; add some.")
    groups = [_group(model.spec, dataset, at, members[at]) for at in sorted(members)]
    name = f"audit-{digest(listing_digest(groups), seed, model.fingerprint, model.precision)[:8]}"
    if name not in store.names(model.spec.name):
        stage.on_progress(Notice(f"Building the bank {name} from these photos."))
        sizes = {"rank": _RANK, "per_class": _PER_CLASS}
        plan = BuildPlan(dataset.sources, model.spec.name, name, **sizes, seed=seed, roots=roots)
        build_from(settings, model, plan, dataset, groups, building.relay)
    bank = store.open(model.spec, name)
    if names and not Suggestions(settings.home, bank.model, bank).names():
        (naming := naming.called("Naming")).reach(0)
        try:
            name_bank(settings, model.spec, bank, on_progress=naming.relay)
        except DownloadFailed as error:
            stage.on_progress(Notice(f"The concepts get no suggested names. {error.detail}"))
    if store.active(model.spec.name) is None:  # last, so that a stopped run comes back here
        store.activate(model.spec, name)
    return bank


def _group(spec: ModelSpec, dataset: Dataset, class_id: int, entries: list[Entry]) -> ClassPhotos:
    info = spec.classes[class_id]
    return ClassPhotos(info, info.label, dataset.folder / str(class_id), entries)
