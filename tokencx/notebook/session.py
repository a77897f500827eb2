"""What `Explainer` does. It is kept apart so that `tokencx.Explainer` imports no torch."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from itertools import groupby
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image
from torch import nn

from tokencx.cli.terminal import reporting
from tokencx.client import Answer
from tokencx.notebook.answers import NO_FEATURE_MAP, Answerer
from tokencx.notebook.concepts import NamedBank, TestedConcepts
from tokencx.notebook.datasets import Photos
from tokencx.notebook.inputs import is_batch, is_indexed, items_of
from tokencx.notebook.keywords import ModelKeywords
from tokencx.notebook.models import LiveModule, StoredModel, warn, working
from tokencx.notebook.preprocessing import Prepared, Preprocessor
from tokencx.notebook.reports import AuditReport, ComparisonReport, ConceptTestReport, RepairReport
from tokencx_bank_store import BankStore
from tokencx_bank_store.names import clean_name
from tokencx_bank_store.saved import SavedConcepts, concept_names
from tokencx_bank_store.suggestions import MemorySuggestions, Suggestions
from tokencx_core.catalog import BUILT_IN, ModelSpec, View, model_folder
from tokencx_core.datasets.listing import list_photos
from tokencx_core.errors import InvalidOption, option, spell
from tokencx_core.models import check_name, storing
from tokencx_core.preparing import named_by_option
from tokencx_core.schemas.audit import AuditOptions
from tokencx_core.schemas.build import BuildOptions
from tokencx_core.schemas.compare import CompareOptions
from tokencx_core.schemas.concept_test import ConceptTestOptions
from tokencx_core.schemas.options import ModelOptions
from tokencx_core.schemas.repair import RepairOptions
from tokencx_core.selection import NO_BANK
from tokencx_core.settings import load_settings
from tokencx_worker.models.in_memory import Function, PlacedSpec
from tokencx_worker.models.loaded import LoadedModel, load_model
from tokencx_worker.models.loading import WEIGHTS_FILE, save_weights
from tokencx_worker.passes.progress import Event, Notice, OnProgress

if TYPE_CHECKING:
    from tokencx_worker.features.audit.run import Resources

_MOST_OF_A_CLASS = 200  # that a bank takes unless it is told to take more


class Session:
    """A model, with the bank, the names and the concepts that were made for it from Python."""

    def __init__(self, model: Any, keywords: ModelKeywords, device: Any, home: Any) -> None:
        self.home, self.tested = home, TestedConcepts()
        self.fitted: NamedBank | None = None
        self._opened: dict[tuple[str, str], NamedBank] = {}
        self._last: tuple[ModelSpec, Prepared] | None = None
        device = None if device is None else str(device)
        self.source: LiveModule | StoredModel
        if isinstance(model, str):
            with working(model):
                self.source = StoredModel(model, home, keywords, device)
            self.tested.stored = SavedConcepts(self.source.home)
        else:
            self.source = LiveModule(model, keywords, device)

    def explain(self, image: Any, given: dict[str, Any]) -> Any:
        function = given.pop("target") if callable(given.get("target")) else None
        options = ModelOptions.parse({name: _plain(value) for name, value in given.items()})
        with working(self.source.name):
            images = [item.image for item in items_of(image)]
            preprocessor = self.source.preprocessor()
            prepared = preprocessor.prepare_all(images)
            notes = []
            if preprocessor.doubt and any(each.is_from_photo for each in prepared):
                warn(preprocessor.doubt)
                notes.append(preprocessor.doubt)
            answers = self._answers(prepared, preprocessor, options, function, notes)
        return answers if is_batch(image) else answers[0]

    def fit(self, source: Any, name: str, options: BuildOptions) -> None:
        from tokencx_worker.features.build.run import run

        most = options.per_class or _MOST_OF_A_CLASS
        with self.running(source, most=most, seed=options.seed) as (model, photos, progress):
            built = run(model, photos.dataset(model.spec), options, progress, name=name)
        self.fitted = NamedBank(built.bank)
        if options.suggest_names:
            self.suggest_names(None)

    def name_concept(self, label: Any, concept: int, name: str | None) -> None:
        spec, named = self.required_bank()
        with named_by_option():
            class_id = (
                named.bank.class_ids[0]
                if named.bank.for_all
                else spec.classes.resolve(_plain(label)).class_id
            )
        if class_id not in named.bank.class_ids or concept not in range(named.bank.rank):
            raise InvalidOption(
                f"The bank has no concept {concept} of {label!r}. Each of its classes has the "
                f"concepts 0 to {named.bank.rank - 1}."
            )
        named.names[class_id, int(concept)] = clean_name(name or "") or None

    def suggest_names(self, words: Any) -> dict[tuple[str, int], str]:
        from tokencx_worker.features.name.banks import name_bank

        spec, named = self.required_bank()
        earlier = (
            Suggestions(named.store.home, named.bank.model, named.bank) if named.store else None
        )
        store = named.suggestions or MemorySuggestions(earlier)
        settings = load_settings(home=self.home)  # SigLIP keeps its texts' embeddings there
        lines = [words] if isinstance(words, str) else words
        with working(self.source.name), _reporting() as progress:
            name_bank(settings, spec, named.bank, words=lines, store=store, on_progress=progress)
        named.suggestions = store
        return {
            (spec.classes[class_id].label, concept): guess.name
            for class_id, guesses in store.names().items()
            for concept, guess in guesses.items()
        }

    def audit(self, source: Any, against: Any, options: AuditOptions) -> AuditReport:
        from tokencx_worker.features.audit.naming import KnownNames
        from tokencx_worker.features.audit.run import run

        with self.running(source) as (model, photos, progress):
            named = self.usable_bank(model, options.bank) if options.bank else None
            first = photos.dataset(model.spec, boxes=options.boxes, groups=options.groups)
            second = (
                None if against is None else Photos(against, photos.reader.preprocessor, "against")
            )
            known = KnownNames(
                {at: named.names_of(at) for at in named.bank.class_ids} if named else {}
            )
            resources = replace(self._audit_resources(), names_of=lambda bank: known)
            given: dict[str, Any] = {"bank": named and named.bank, "resources": resources}
            result = run(
                model,
                first,
                options,
                progress,
                against=second.dataset(model.spec) if second else None,
                **given,
            )
        report = AuditReport.of(result.audit, result.html(), result.write)
        report._bank = result.bank
        return report

    def compare(self, source: Any, other: "Session", options: CompareOptions) -> ComparisonReport:
        from tokencx_worker.features.compare.run import Contender, run

        if not (isinstance(source, str | PathLike) or is_indexed(source)):
            raise InvalidOption(
                "Both models must see the same photos in the same order; give a folder, a list "
                "or a map-style dataset, such as a loader's `dataset`."
            )

        def contender(session: Session, model: LoadedModel, photos: Photos) -> Contender:
            dataset = photos.dataset(model.spec, boxes=options.boxes, groups=options.groups)
            return Contender(model, dataset, session._audit_resources())

        with other.running(source) as (model, photos, _):
            candidate = contender(other, model, photos)
        with self.running(source) as (model, photos, progress):
            result = run(contender(self, model, photos), candidate, options, progress)
        return ComparisonReport.of(result.comparison, result.html(), result.write)

    def _audit_resources(self) -> "Resources":
        from tokencx_worker.features.audit.run import Resources
        from tokencx_worker.features.name.siglip import Siglip
        from tokencx_worker.models.pretrained import has_siglip

        siglip = (lambda: Siglip(load_settings(home=self.home))) if has_siglip() else None
        return Resources(trained_on=self.source.training_photos(), load_siglip=siglip)

    def repair(
        self, source: Any, audit: AuditReport | None, options: RepairOptions
    ) -> tuple[nn.Module, RepairReport]:
        from tokencx_worker.features.repair.run import Resources, run

        with self.running(source, fast_path=False) as (model, photos, progress):
            bank = audit._bank if audit else None
            if options.concepts and (options.bank or not bank):
                if (named := self.usable_bank(model, options.bank)) is None:
                    raise InvalidOption(
                        f"Give {option('from_audit')} a report of `audit`, or `fit` a bank."
                    )
                bank = named.bank
            dataset = photos.dataset(model.spec, boxes=options.boxes, groups=options.groups)
            saved = options.saved_concept
            resources = Resources(
                audit,
                bank,
                self.tested.get(model.spec.name, saved) if saved else None,
                list_photos(options.masks) if options.masks else None,
                trained_on=self.source.training_photos(),
            )
            with self.source.private_copy(model) as (own, module):
                result = run(own, dataset, options, progress, resources=resources)
                own.backbone.network.load_state_dict(result.tuned, strict=False)
            progress(Notice(result.report.summary))
            if not result.report.is_kept:
                warn(f"The returned copy is unchanged. {result.report.summary}")
            return module, RepairReport.of(result.report, result.html(), result.write)

    def test_concept(
        self, source: Any, concepts: Mapping[str, Any], random: Any, options: ConceptTestOptions
    ) -> ConceptTestReport:
        from tokencx_worker.features.concept_test.photos import ConceptTestPhotos
        from tokencx_worker.features.concept_test.run import run

        examples = (
            dict(zip(concept_names(concepts), concepts.values(), strict=True))
            if concepts or not options.bank_concepts
            else {}
        )
        with self.running(source) as (model, photos, progress):
            preprocessor, named = photos.reader.preprocessor, self.usable_bank(model, options.bank)
            given = ConceptTestPhotos(
                photos.dataset(None),
                {n: Photos(own, preprocessor, n).dataset(None) for n, own in examples.items()},
                Photos(random, preprocessor, "random").dataset(None),
            )
            with named_by_option():
                class_id = model.spec.classes.resolve(options.target).class_id
            bank, names = (named.bank, named.names_of(class_id)) if named else (None, None)
            tested = run(model, given, options, progress, bank=bank, bank_names=names)
        for findings, detector in zip(tested.results.concepts, tested.detectors, strict=True):
            findings.saved = options.save
            if options.save:
                self.tested.keep(detector)
        return ConceptTestReport.of(tested.results, tested.page(), tested.write)

    def usable_bank(self, model: LoadedModel, name: str | None) -> NamedBank | None:
        """Return the bank of that name, or the one that answers. Raise if it no longer fits."""
        named = self._bank(model, name)
        if named and not self._fits(named, model):
            raise InvalidOption(f"{_changed(self.source.name)} Call `fit` again.")
        return named

    def save(self, name: str | None, home: Any) -> Path:
        settings = load_settings(home=home or self.home, device="cpu")
        source, store = self.source, BankStore(settings.home)
        is_stored = isinstance(source, StoredModel) and source.home == store.home
        if name is None and not is_stored:
            raise InvalidOption("Give the model a name to be saved under.")
        with working(source.name):
            model, preprocessor = self.current()
            model = source.identified(model)
            named, spec = self.usable_bank(model, None), model.spec
            if not (is_stored and name in (None, source.name)):
                assert name is not None
                check_name(store.home, name)
                spec, weights = source.to_store(name, model, preprocessor.storable())
                with storing(store.home, spec) as folder:
                    save_weights(weights, folder / WEIGHTS_FILE)
            if named:
                block = named.bank.block + spec.block - model.spec.block
                named.save(store, spec, spec.fingerprint or model.fingerprint, block)
            if self.tested.kept:
                self.tested.save(model, load_model(settings, spec), SavedConcepts(store.home))
        return model_folder(store.home, spec.name)

    @contextmanager
    def running(
        self, source: Any, *, most: int | None = None, seed: int = 0, fast_path: bool = True
    ) -> Iterator[tuple[LoadedModel, Photos, OnProgress]]:
        """Yield what a long task takes: the model as it is now, the photos, and a progress bar."""
        with working(self.source.name):
            preprocessor = self.source.preprocessor()
            photos = Photos(source, preprocessor, most=most, seed=seed)
            example = photos.example()
            if preprocessor.doubt and example.is_from_photo:
                photos.notes.append(preprocessor.doubt)
            model = self.source.load(example, preprocessor, fast_path=fast_path)
            if not model.spec.has_concepts and isinstance(self.source, LiveModule):
                raise InvalidOption(f"{model.spec.name} {NO_FEATURE_MAP}, so it has no concepts.")
            model = self.source.identified(model)
            if not example.is_from_photo:
                spec: ModelSpec = PlacedSpec.of(model.spec, partial(View, 0, 0))
            elif preprocessor.transform:
                spec = PlacedSpec.of(model.spec, preprocessor.transform.view)
            else:
                spec = model.spec
            self._last = spec, example
            with _reporting() as progress:
                yield replace(model, spec=spec, reader=photos.reader), photos, progress

    def current(self) -> tuple[LoadedModel, Preprocessor]:
        """Return the model as it is now, for inputs like the last ones or like any photo's."""
        preprocessor = self.source.preprocessor()
        if self._last and not (preprocessor.settings or preprocessor.transform):
            return self.source.load(self._last[1], preprocessor), preprocessor
        noise = np.random.default_rng(0).integers(0, 256, (3, 4, 3), np.uint8)
        photo = Image.fromarray(noise).resize((640, 480), Image.Resampling.BICUBIC)
        return self.source.load(preprocessor.from_photo(photo), preprocessor), preprocessor

    def description(self) -> ModelSpec:
        with working(self.source.name):
            return self.current()[0].spec

    def required_bank(self) -> tuple[ModelSpec, NamedBank]:
        """Return the bank that answers, and the model's description, or raise if there is none."""
        if self.fitted and self._last:
            return self._last[0], self.fitted
        with working(self.source.name):
            model = self.current()[0]
        if (named := self._bank(model, None)) is None:
            raise InvalidOption(f"{self.source.name} has no bank of concepts; call `fit` first.")
        return model.spec, named

    def _answers(
        self,
        images: list[Prepared],
        preprocessor: Preprocessor,
        options: ModelOptions,
        function: Function | None,
        notes: list[str],
    ) -> list[Answer]:
        answers: list[Answer] = []
        for _, alike in groupby(
            images, lambda each: (each.input.shape, each.input.dtype, each.channels)
        ):
            group, told = list(alike), notes
            model = self.source.load(group[0], preprocessor, function)
            named = None if function else self._bank(model, options.bank)
            if named or options.concepts:
                model = self.source.identified(model)
            if named and not self._fits(named, model):
                cure = "The bank is not used; call `fit` again."
                named, told = None, [*notes, f"{_changed(self.source.name)} {cure}"]
            answerer = Answerer(model, named, self.tested, told, is_function=bool(function))
            for start in range(0, len(group), model.batch):
                answers += answerer.answers(group[start : start + model.batch], options)
        for image, answer in zip(images, answers, strict=True):
            answer._explain_again = partial(self._outlined, image, options, function)
        return answers

    def _outlined(
        self, image: Prepared, options: ModelOptions, function: Function | None, classes: list[int]
    ) -> Answer:
        """Explain an image again, for `Answer.regions`."""
        kept = options.model_dump(include={"bank", "method", "versus"}, exclude_unset=True)
        targets = [] if function else [str(at) for at in classes if at >= 0]
        again = ModelOptions.parse(kept | {"target": targets, "refine": "edges"})
        with working(self.source.name):
            return self._answers([image], self.source.preprocessor(), again, function, [])[0]

    def _bank(self, model: LoadedModel, name: str | None) -> NamedBank | None:
        """Return the bank of that name: the fitted one, or one of a stored or built-in model."""
        if name == NO_BANK:
            return None
        if self.fitted and name in (None, self.fitted.bank.name):
            return self.fitted
        is_built_in = model.fingerprint and model.spec.name in BUILT_IN
        if not (isinstance(self.source, StoredModel) or is_built_in):
            if name:
                raise InvalidOption(f"There is no bank {name[:80]!r}; leave out {option('bank')}.")
            return None
        store, own = _store_at(load_settings(home=self.home).home), model.spec.name
        if (name := name or store.active(own)) is None:
            return None
        if (own, name) not in self._opened:
            spec = self.source.spec if isinstance(self.source, StoredModel) else BUILT_IN[own]
            with named_by_option():
                self._opened[own, name] = NamedBank(store.open(spec, name), store)
        return self._opened[own, name]

    def _fits(self, named: NamedBank, model: LoadedModel) -> bool:
        return named is not self.fitted or named.bank.fingerprint == model.fingerprint


@lru_cache(maxsize=4)
def _store_at(home: Path) -> BankStore:
    """A store keeps its banks open, which spares each call of `tokencx.explain` their checksums."""
    return BankStore(home)


def _changed(name: str) -> str:
    return f"The weights of {name} have changed since its bank was fitted."


def _plain(value: Any) -> Any:
    """Turn numpy's and torch's numbers, and sequences of them, into Python's."""
    if isinstance(value, list | tuple | range):
        return [*map(_plain, value)]
    return value.tolist() if hasattr(value, "tolist") else value


@contextmanager
def _reporting() -> Iterator[OnProgress]:
    with reporting() as report:

        def on_progress(event: Event) -> None:
            report(
                replace(event, text=spell(event.text, "python"))
                if isinstance(event, Notice)
                else event
            )

        yield on_progress
