"""Tests whether a class relies on concepts: photos, activations, statistics, and then maps."""

from collections.abc import Callable, Iterator, Mapping
from datetime import UTC, datetime
from functools import partial

import torch
from torch import Tensor

from tokencx_bank_store.concept_refs import picked_in
from tokencx_bank_store.memory import ConceptBank
from tokencx_bank_store.saved import SavedConcept, SavedInfo
from tokencx_core.datasets import Entry
from tokencx_core.errors import InvalidBank, InvalidOption
from tokencx_core.schemas.concept_test import ConceptTestOptions
from tokencx_worker.explainer.layers import Layers
from tokencx_worker.features.concept_test.activations import LayerReadings, read_layers
from tokencx_worker.features.concept_test.detector import Detector
from tokencx_worker.features.concept_test.from_bank import with_pasted
from tokencx_worker.features.concept_test.mapping import ConceptMapper
from tokencx_worker.features.concept_test.photos import (
    EXAMPLES,
    IMAGES,
    RANDOM,
    ConceptTestPhotos,
    sample_photos,
)
from tokencx_worker.features.concept_test.report import ConceptTestResult
from tokencx_worker.features.concept_test.statistics.cavs import auc
from tokencx_worker.features.concept_test.statistics.reliance import class_gap
from tokencx_worker.features.concept_test.statistics.results import Results, Target
from tokencx_worker.features.concept_test.statistics.study import RUNS, Split, set_aside, study
from tokencx_worker.features.concept_test.statistics.verdicts import TELLS_APART, notes
from tokencx_worker.models.loaded import LoadedModel
from tokencx_worker.passes.cache import PassCache, Tensors
from tokencx_worker.passes.progress import Notice, OnProgress, RunLog, Steps, ignore


def run(
    model: LoadedModel,
    photos: ConceptTestPhotos,
    options: ConceptTestOptions,
    progress: OnProgress = ignore,
    *,
    bank: ConceptBank | None = None,
    bank_names: Mapping[int, str] | None = None,
    cache: PassCache | None = None,
) -> ConceptTestResult:
    """Test each concept against random photos.

    Args:
        model: The tested model.
        photos: The photos of the class, each concept's examples, and the random photos.
        options: Its `target`, `bank_concepts` and `seed` are read. The caller opens the folders
            and the bank that it names, and saves the result's `detectors`.
        progress: Receives the test's events.
        bank: The bank that `bank_concepts` come from, and in which similar concepts are sought.
        bank_names: The names that people gave to the bank's concepts of the tested class.
        cache: Keeps each photo's activations, so that a later test need not compute them.
    """
    spec, log, cache = model.spec, RunLog(progress), cache or PassCache()
    info = spec.classes.resolve(options.target)
    picked = picked_in(bank, spec, info.class_id, options.bank_concepts, photos.concepts)
    try:
        if bank:
            model.check_bank(bank)
    except InvalidBank as error:
        if picked:
            raise
        bank = None
        log.warn(f"There are no hints from the bank. {error.message}")
    sample = sample_photos(model, photos, options.seed, log)
    if picked:
        log(Notice("Cutting the bank's concepts from the class's photos."))
        sample = with_pasted(sample, picked, model, cache)
    steps = Steps(log, sample.count + 2 * len(sample.concepts) + 2)
    layers = Layers(model.backbone, spec)
    names = layers.choose()

    def readings(
        label: str, entries: list[Entry], least: int, gradients: bool = False
    ) -> LayerReadings:
        steps.label = label
        read: Callable[[Tensor], Tensors] = partial(layers.activations, names=names)
        if gradients:
            read = partial(layers.gradients, names=names, target=info.class_id)
        setup = "layers", names, info.class_id if gradients else None
        rows = read_layers(model, entries, read, setup, cache, steps)
        if len(rows) < least:
            raise InvalidOption(
                f"Only {len(rows)} photos for {label!r} can still be read, and a test needs "
                f"{least}. {log.warnings[-1]}"
            )
        found = {name: torch.stack([row[name] for row in rows]) for name in rows[0]}
        return LayerReadings.of(found, names, info.class_id, spec.activation)

    images = readings(info.label, sample.images, IMAGES[0], gradients=True)
    concepts = {name: readings(name, own, EXAMPLES[0]) for name, own in sample.concepts.items()}
    control, random = set_aside(readings("random photos", sample.random, RANDOM[0]), concepts)

    steps.label = "fitting"
    *studied, by_chance = study(
        names, info.label, images, concepts, control, random, options.seed, steps.advance
    )
    results = Results(
        model=spec.name,
        fingerprint=model.fingerprint,
        target=Target(class_id=info.class_id, label=info.label),
        seed=options.seed,
        layers=names,
        runs=RUNS,
        images=len(images),
        random_photos=len(random),
        gap=class_gap(images, random),
        bank=None,
        warnings=[],
        concepts=[one.findings for one in studied],
        random_concept=by_chance.findings,
    )
    for findings in results.concepts:
        findings.notes = [*notes(findings)]

    steps.label = "mapping"
    detectors = [Detector.of(names, one, Split.of(random)) for one in studied]
    mapper = ConceptMapper(model, sample, results, bank, bank_names or {}, log)
    results.bank = mapper.bank.name if mapper.bank else None
    pictures, kept = {}, []
    for findings, detector in zip(results.concepts, detectors, strict=True):
        scale, pictures[findings.name] = mapper.map(findings, detector)
        saved = SavedInfo(
            **findings.model_dump(include={"name", "examples", "significant", "verdict"}),
            fingerprint=model.fingerprint,
            layers=names,
            bias=detector.bias,
            heat_range=scale,
            auc=detector.auc,
            target=info.label,
            saved_at=datetime.now(UTC),
        )
        kept.append(SavedConcept(saved, {n: row.numpy() for n, row in detector.weights.items()}))
        steps.advance()
    results.warnings = [*log.warnings, *_doubts(results, images, random)]
    return ConceptTestResult(results, pictures, kept)


def _doubts(results: Results, images: LayerReadings, random: LayerReadings) -> Iterator[str]:
    if auc(images.logit, random.logit) < TELLS_APART:
        yield (
            f"The model hardly scores the class's photos higher for “{results.target.label}” than "
            "the random ones; check the target, and that the random photos are of other classes."
        )
    for concept in results.concepts:
        if concept.tcav.auc < TELLS_APART and not concept.significant:
            yield (
                f"The layers hardly tell the examples of “{concept.name}” from random photos "
                f"(held-out AUC {concept.tcav.auc:.2f}), so its scores and heatmaps say little."
            )
    if results.random_concept.significant:
        yield (
            "The random concept came out significant, which chance does once in a hundred tests "
            "at most; run the test again with another seed."
        )
