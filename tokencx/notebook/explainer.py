"""`Explainer`: a model that is kept prepared, with its bank."""

import shutil
import tempfile
import uuid
import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self, TypedDict, Unpack

from tokencx.cli.slim import is_slim
from tokencx.cli.terminal import reporting
from tokencx.client import Answer, ExplainArguments
from tokencx.notebook.datasets import TABLE, as_folder
from tokencx.notebook.inputs import each_of, given, is_batch
from tokencx.notebook.keywords import checked, reworded, rewording, warning_of
from tokencx_core.catalog import Activation
from tokencx_core.errors import InvalidOption, TokencxError, UnsupportedModel
from tokencx_core.schemas.answer import Timings
from tokencx_core.schemas.build import BuildOptions
from tokencx_core.schemas.options import ModelOptions

if TYPE_CHECKING:
    from tokencx_core.schemas.audit import Audit
    from tokencx_worker.passes.progress import OnProgress

_MOST_OF_A_CLASS = 200  # that a bank takes unless it is told to


class ModelArguments(TypedDict, total=False):
    """Each stands before what a model of timm or transformers says of itself."""

    labels: Sequence[str] | Mapping[Any, Any] | PathLike[str] | None  # or a file of them
    input_size: int | tuple[int, int] | None  # height, width
    mean: float | Sequence[float] | None  # on the scale of 0 to 1
    std: float | Sequence[float] | None
    crop: float | None  # the fraction of the shorter side that is kept; 0: no crop
    resample: str | None
    processor: Any  # an image processor of transformers, in place of the last five
    activation: Activation | None
    block: int | None  # whose output holds the concepts
    device: str | None  # default: the model's own
    precision: Literal["auto", "exact", "fast"] | None


def require_module(model: Any) -> None:
    if is_slim():
        raise TokencxError(
            "Explaining a model in memory needs torch, which tokencx-slim lacks; install the "
            "whole tokencx, or ask a server with `tokencx.Client`."
        )
    from torch import nn

    if not isinstance(model, nn.Module):
        raise UnsupportedModel(
            f"A {type(model).__name__} is no torch module; pass the model itself, and the image "
            "after it."
        )
    if all(own.is_meta for own in model.parameters()):
        raise UnsupportedModel(f"{type(model).__name__} has no weights; load them first.")


class Explainer:
    """Works on a copy of a torch module as it is now, and never changes the module itself.

    Its banks lie in a temporary folder until `save`.
    """

    def __init__(self, model: Any, **arguments: Unpack[ModelArguments]) -> None:
        require_module(model)
        from tokencx.notebook.preparing import converted
        from tokencx_bank_store import BankStore
        from tokencx_core.settings import load_settings
        from tokencx_worker.explainer.batches import BatchExplainer
        from tokencx_worker.models.loaded import load_model

        home = Path(tempfile.gettempdir(), f"tokencx-{uuid.uuid4().hex}")  # made by the first fit
        weakref.finalize(self, shutil.rmtree, home, ignore_errors=True)
        own = next(model.parameters()).device
        device = arguments.get("device") or (own if own.type == "cuda" else "cpu")
        self._settings = load_settings(
            home=home, device=str(device), precision=arguments.get("precision")
        )
        self._store = BankStore(self._settings.home)
        with _working():
            found = converted(model, arguments)
            self.spec, self._weights = found.spec, found.weights
            self._model = load_model(self._settings, self.spec, weights=self._weights)
            self._batches = BatchExplainer(self._settings, only=self._model)
        if found.notes:
            warnings.warn(warning_of(found.notes, self.spec), stacklevel=2)

    def __repr__(self) -> str:
        bank = self._store.active(self.spec.name)
        return f"<Explainer of {self.spec.name}, {f'bank {bank!r}' if bank else 'no bank'}>"

    def explain(self, image: Any, **options: Unpack[ExplainArguments]) -> Any:
        """An `Answer`, or for a batch a list of them. The options are those of `Client.explain`.

        An image is a path, bytes, a PIL image, an array or a tensor. A float tensor holds values
        from 0 to 1, or is normalised as the model's input is.
        """
        asked, images = ModelOptions.parse(options), each_of(image)
        if asked.model:
            raise InvalidOption("An Explainer has one model; leave out the option 'model'.")
        answers: list[Answer] = []
        with _working():
            while part := list(islice(images, self._batches.models.batch)):
                answers += self._answers(part, asked)
        return answers if is_batch(image) else answers[0]

    def fit(self, photos: Any, **options: Any) -> Self:
        """Build a bank, which later answers use. The options are those of `tokencx banks build`.

        `photos` is a folder, or a data set of images or of pairs of an image and its label.
        """
        from tokencx_worker.features.build.build import BuildPlan, build_bank

        built = len([*(self._settings.home / "banks" / self.spec.name).glob("notebook-*")])
        name = options.pop("name", f"notebook-{built + 1}")
        asked = checked(BuildOptions, {"activate": True} | options)
        most = asked.per_class or _MOST_OF_A_CLASS
        with _working(), self._reporting() as report:
            folder = as_folder(photos, self._settings.home / "photos", self.spec, most, asked.seed)
            plan = BuildPlan(folder, self.spec.name, name, **dict(asked))
            build_bank(self._settings, plan, report, self._model)
        return self

    def audit(
        self,
        photos: Any,
        out: str | PathLike[str] = "audit",
        *,
        against: Any = None,
        boxes: str | PathLike[str] | None = None,
        **options: Any,
    ) -> "Audit":
        """Find the model's errors and shortcuts, and write `report.html` into the folder `out`.

        `photos` and `against` are as for `fit`, and a data set's photos are kept in `out`. The
        options are those of `tokencx audit`.
        """
        from tokencx_core.schemas.audit import AuditOptions
        from tokencx_worker.features.audit.run import AuditPlan, run_audit

        asked = checked(AuditOptions, options)
        folder_of = partial(as_folder, spec=self.spec, most=asked.per_class, seed=asked.seed)
        out, marks = Path(out).expanduser(), None if boxes is None else Path(boxes).expanduser()
        with _working(), self._reporting() as report:
            first = folder_of(photos, out / "tokencx-photos")
            second = None if against is None else folder_of(against, out / "tokencx-against")
            plan = AuditPlan(first, out, second, marks, asked)
            return run_audit(self._settings, self._model, plan, report)

    def save(self, name: str, home: str | PathLike[str] | None = None) -> Path:
        """Store the model and its bank as `name`, for `tokencx serve` and the other commands."""
        from tokencx_bank_store import BankStore
        from tokencx_bank_store.draft import check_unused
        from tokencx_bank_store.importing import copy_with_companions
        from tokencx_core.catalog import model_folder
        from tokencx_core.models import check_name, storing
        from tokencx_core.settings import load_settings
        from tokencx_worker.models.loading import WEIGHTS_FILE, save_weights

        store = BankStore(load_settings(home=home).home)
        spec, bank = self.spec.model_copy(update={"name": name}), self._store.active(self.spec.name)
        check_name(store.home, name)
        if bank:
            check_unused(store.target(spec, bank))
        with storing(store.home, spec) as folder:
            save_weights(self._weights, folder / WEIGHTS_FILE)
        if bank:
            copy_with_companions(store, spec, self._store.open(self.spec), self._store)
            store.activate(spec, bank)
        return model_folder(store.home, name)

    def _answers(self, images: list[Any], options: ModelOptions) -> Iterator[Answer]:
        from tokencx_bank_store import ConceptNames
        from tokencx_core.answers import build_answer
        from tokencx_core.preparing import named_by_option, prepare_photo, task_maker

        settings, make_task = self._settings, task_maker(self.spec, options)
        files = [given(image, self.spec) for image in images]
        uncropped = self.spec.model_copy(update={"crop": None})
        photos = [
            prepare_photo(
                data, uncropped if is_input else self.spec, make_task, settings.max_pixels
            )
            for data, is_input in files
        ]
        outcomes = self._batches.run([photo.task for photo in photos])
        names = ConceptNames(settings.home).with_suggestions
        for file, photo, outcome in zip(files, photos, outcomes, strict=True):
            if isinstance(outcome, TokencxError):
                with named_by_option():
                    raise outcome
            timings = Timings(
                decode=round(photo.decode_ms, 1), queue=0, compute=round(outcome.compute_ms, 1)
            )
            found = build_answer(
                photo.spec, options.method, outcome, photo.size, photo.warnings, timings, names
            )
            answer = Answer.model_validate(found.model_dump())
            answer.warnings[:] = map(reworded, answer.warnings)
            answer._photo, answer._crops = file.data, self._crops(answer)
            yield answer

    def _crops(self, answer: Answer) -> dict[tuple[int, int], list[bytes]]:
        """Read now, since an answer may outlive the temporary bank."""
        from tokencx_core.exports.sheet_crops import CROPS_SHOWN, with_crops

        used = next((each.bank for each in answer.explanations if each.bank), None)
        if used is None:
            return {}
        stored = self._store.crops(self._store.open(self.spec, used.name), "bank")
        ranks = range(1, CROPS_SHOWN + 1)
        return {
            place: [*filter(None, (stored.picture(*place, rank, "crop") for rank in ranks))]
            for place in with_crops(answer, None)
        }

    @contextmanager
    def _reporting(self) -> Iterator["OnProgress"]:
        """For long work, which needs the home. A note on tokencx's own table would only puzzle."""
        from tokencx_worker.passes.progress import Event, Notice

        def on_progress(event: Event) -> None:
            if not isinstance(event, Notice):
                report(event)
            elif "tokencx-" not in event.text or TABLE not in event.text:
                report(Notice(reworded(event.text)))

        self._settings.home.mkdir(mode=0o700, exist_ok=True)
        with reporting() as report:
            yield on_progress


@contextmanager
def _working() -> Iterator[None]:
    from tokencx.notebook.preparing import undisturbed

    with undisturbed(), rewording():
        yield
