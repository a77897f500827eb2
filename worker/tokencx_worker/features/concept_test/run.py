"""A whole test: photos, activations, statistics, maps, and what is saved."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from tokencx_bank_store import BankStore
from tokencx_bank_store.concept_refs import picked_for_test
from tokencx_bank_store.saved import SavedConcept, SavedConcepts, SavedInfo
from tokencx_core.catalog import find_model
from tokencx_core.roots import Roots
from tokencx_core.settings import Settings
from tokencx_worker.explainer.layers import Layers
from tokencx_worker.features.audit.run import passes_of
from tokencx_worker.features.concept_test.activations import CachedPasses, LayerReadings
from tokencx_worker.features.concept_test.detector import Detector
from tokencx_worker.features.concept_test.from_bank import hosts_among, with_pasted
from tokencx_worker.features.concept_test.mapping import ConceptMapper, Picture
from tokencx_worker.features.concept_test.photos import Example, ExampleReader
from tokencx_worker.features.concept_test.statistics.cavs import auc
from tokencx_worker.features.concept_test.statistics.reliance import class_gap
from tokencx_worker.features.concept_test.statistics.results import Results, Target
from tokencx_worker.features.concept_test.statistics.study import RUNS, Split, set_aside, study
from tokencx_worker.features.concept_test.statistics.verdicts import TELLS_APART, notes
from tokencx_worker.models.loaded import load_model
from tokencx_worker.passes.progress import Notice, OnProgress, Steps, ignore
from tokencx_worker.passes.resuming import TensorCache


@dataclass(frozen=True)
class ConceptTestPlan:
    model: str
    target: str | int
    images: Path
    concepts: Mapping[str, Path]  # by names that `concept_names` has checked
    random: Path
    save: bool = False
    seed: int = 0
    roots: Roots = None
    bank_concepts: Sequence[str] = ()  # each as LABEL:ID
    bank: str | None = None


@dataclass(frozen=True)
class TestedConcepts:
    results: Results
    pictures: dict[str, list[Picture]]  # by concept


def run_test(
    settings: Settings, plan: ConceptTestPlan, on_progress: OnProgress = ignore
) -> TestedConcepts:
    """Run again after an interruption, it goes on from the photos that it has seen."""
    spec = find_model(settings.home, plan.model)
    info = spec.classes.resolve(plan.target)
    picked = picked_for_test(
        BankStore(settings.home), spec, plan.bank, info.class_id, plan.bank_concepts, plan.concepts
    )
    reader = ExampleReader(settings, spec, plan.roots, plan.seed, on_progress)
    photos = reader.gather(plan.images, plan.concepts, plan.random)
    if picked:
        hosts_among(photos)

    model = load_model(settings, spec)
    if picked:
        model.check_bank(picked.bank)
        on_progress(Notice("Cutting the bank's concepts from the class's photos."))
        photos = with_pasted(photos, picked, passes_of(settings, model))
    steps = Steps(on_progress, photos.count + 2 * len(photos.concepts) + 2)
    layers, store = Layers(model.backbone, spec), SavedConcepts(settings.home)
    names = layers.choose()
    sides = spec.sides or ()
    setup = model.fingerprint, spec.mean, spec.std, names, spec.architecture_args, *sides
    cache = TensorCache(store.folder(spec.name) / "cache")
    passes = CachedPasses(cache, setup, model.backbone.batch, steps.advance)

    def readings(label: str, examples: list[Example]) -> LayerReadings:
        steps.label, run = label, partial(layers.activations, names=names)
        rows = passes.rows("activations", examples, run)
        return LayerReadings.of(rows, names, info.class_id, spec.activation)

    steps.label, slopes = info.label, partial(layers.gradients, names=names, target=info.class_id)
    found = passes.rows(f"gradients of {info.class_id}", photos.images, slopes)
    images = LayerReadings.of(found, names, info.class_id, spec.activation)
    concepts = {name: readings(name, examples) for name, examples in photos.concepts.items()}
    control, random = set_aside(readings("random photos", photos.random), concepts)
    cache.expire(settings.job_retention)

    steps.label = "fitting"
    *studied, by_chance = study(
        names, info.label, images, concepts, control, random, plan.seed, steps.advance
    )
    results = Results(
        model=spec.name,
        fingerprint=model.fingerprint,
        target=Target(class_id=info.class_id, label=info.label),
        seed=plan.seed,
        layers=names,
        runs=RUNS,
        images=len(images),
        random_photos=len(random),
        gap=class_gap(images, random),
        bank=None,
        warnings=photos.warnings,
        concepts=[one.findings for one in studied],
        random_concept=by_chance.findings,
    )
    results.warnings += _doubts(results, images, random)
    for findings in results.concepts:
        findings.notes = [*notes(findings)]

    steps.label = "mapping"
    detectors = [Detector.of(names, one, Split.of(random)) for one in studied]
    mapper = ConceptMapper(settings, model, photos, results)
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
        findings.saved = plan.save
        steps.advance()
    for concept in kept if plan.save else ():
        if renamed := store.save(spec.name, concept):
            results.warnings.append(f"The earlier {concept.info.name!r} is kept as {renamed!r}.")
    return TestedConcepts(results, pictures)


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
