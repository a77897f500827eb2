"""`tokencx.explain` and `tokencx.Explainer`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from tokencx.cli.slim import is_slim
from tokencx.notebook.keywords import ModelKeywords, Resample
from tokencx.signatures import forwarding, split_keywords, taking
from tokencx_core.catalog import Activation, ModelSpec
from tokencx_core.errors import InvalidOption, TokencxError, UnsupportedModel, option
from tokencx_core.jobs.kinds import KINDS
from tokencx_core.outputs import output_folder
from tokencx_core.schemas.audit import AuditOptions
from tokencx_core.schemas.build import BuildOptions
from tokencx_core.schemas.compare import CompareOptions
from tokencx_core.schemas.concept_test import ConceptTestOptions
from tokencx_core.schemas.repair import RepairOptions

if TYPE_CHECKING:
    from torch import nn

    from tokencx.notebook.reports import (
        AuditReport,
        ComparisonReport,
        ConceptTestReport,
        RepairReport,
    )

AnyPath = str | PathLike[str]
Labels = Sequence[str] | Mapping[Any, Any] | AnyPath
Target = str | int | Sequence[str | int] | Callable[[Any], Any]


class Explainer:
    """Explains a torch module as it is at each call, and keeps its bank and its concepts' names.

    The module is not copied and not changed. Nothing is stored until `save`.

    Args:
        model: A torch module, or the name of a built-in or stored model.
        labels: The classes in the order of the outputs, as a list, a mapping from indices or a
            file. The default is the model's config. An empty list marks a backbone with no head.
        transform: The preprocessing of validation, from a PIL image to a tensor: a transform of
            torchvision, timm or albumentations, a processor of transformers, or any function.
        processor: Another name for `transform`.
        input_size: In place of `transform`, the input's side, or its height and width.
        mean: In place of `transform`, the normalization's mean, for pixels from 0 to 1.
        std: In place of `transform`, the normalization's standard deviation.
        crop: In place of `transform`, the part of the shorter side that a center crop keeps. With
            0, the whole photo is resized.
        resample: In place of `transform`, the filter that resizes the photo.
        bit_depth: How many bits of a 16-bit photo are in use.
        preprocessed: Whether float tensors are the model's input (True) or photos (False). It is
            needed only for tensors whose values could be either.
        activation: What the outputs mean: "softmax", "sigmoid" or "regression".
        output: Picks the logits from what the module returns, if it returns several things.
        block: The block whose output holds the concepts, counted from 1.
        device: Run a copy of the module on this device. The default is the module itself.
        home: Where stored models are. The default is `TOKENCX_HOME`.
    """

    def __init__(
        self,
        model: "nn.Module | str",
        *,
        labels: Labels | None = None,
        transform: Callable[..., Any] | None = None,
        processor: Callable[..., Any] | None = None,
        input_size: int | tuple[int, int] | None = None,
        mean: float | Sequence[float] | None = None,
        std: float | Sequence[float] | None = None,
        crop: float | None = None,
        resample: Resample | None = None,
        bit_depth: int | None = None,
        preprocessed: bool | None = None,
        activation: Activation | None = None,
        output: Callable[[Any], Any] | None = None,
        block: int | None = None,
        device: Any = None,
        home: AnyPath | None = None,
    ) -> None:
        transform = processor if transform is None else transform
        given = {
            k: v for k, v in locals().items() if k in ModelKeywords.model_fields and v is not None
        }
        _require_model(model)
        from tokencx.notebook.session import Session

        self._session = Session(model, ModelKeywords.parse(given), device, home)
        self.repair_report: RepairReport | None = None

    def __repr__(self) -> str:
        fitted = self._session.fitted
        bank = f", with the bank {fitted.bank.name!r}" if fitted else ""
        return f"<Explainer of {self._session.source.name}{bank}>"

    @property
    def spec(self) -> ModelSpec:
        """The model's classes, input size and evidence block."""
        return self._session.description()

    def explain(
        self,
        image: Any,
        *,
        target: Target | None = None,
        top_k: int = 1,
        versus: str | int | None = None,
        method: str | None = None,
        contributions: bool = False,
        interventions: bool = False,
        refine: Literal["edges", "sam", "none"] | None = None,
        concepts: str | Sequence[str] | None = None,
        bank: str | None = None,
    ) -> Any:
        """Return an `Answer`, which draws itself in a notebook, or a list of them for many images.

        Args:
            image: A path, a file's bytes, a PIL image, an array or a tensor. A float tensor reaches
                the module unchanged. A list, a batch, a dataset or a loader gives a list.
            target: The class to explain, by label or index, or a list of classes. Or a function
                from the module's output for one image to a scalar. The default is the prediction.
            top_k: Explain this many of the most likely classes.
            versus: Explain the target's logit less that of this class, or of the "runner-up".
            method: One of the manual's methods, such as "grad_cam". The default is "token_cx".
            contributions: Add each concept's contribution to the logit, at the cost of more passes.
            interventions: Add each concept's `keep` and `drop`, at two more passes for each.
            refine: Add the object's outline, from the photo's "edges" or from "sam".
            concepts: Also map these concepts, which `test_concept` has kept.
            bank: Use this bank of a stored model, or "none".
        """
        given = {name: value for name, value in locals().items() if name not in ("self", "image")}
        return self._session.explain(image, given)

    @taking(BuildOptions, "activate")
    def fit(self, photos: Any, *, name: str = "notebook", **options: Any) -> Self:
        """Fit a bank, so that later answers have the same concepts in every photo of a class.

        Args:
            photos: A folder of labelled photos, a dataset or a loader. Items are images, pairs of
                an image and its label, or mappings with the keys "image" and "label".
            name: The bank's name.
        """
        self._session.fit(photos, name, BuildOptions.parse(options))
        return self

    def name_concept(self, label: str | int | None, concept: int, name: str | None) -> Self:
        """Give one of the bank's concepts the name that later answers and sentences use.

        Args:
            label: The concept's class, by label or index. It is None in a bank for all photos.
            concept: The concept's `id`, as an answer gives it.
            name: The name. None takes it away.
        """
        self._session.name_concept(label, concept, name)
        return self

    def suggest_names(self, words: Iterable[str] | None = None) -> dict[tuple[str, int], str]:
        """Have SigLIP suggest names for the bank's concepts, and return them by label and `id`.

        This needs the extra `siglip`. Later answers hold them as `suggested_name`.

        Args:
            words: Offer these names too, such as "a scratch".
        """
        return self._session.suggest_names(words)

    @taking(AuditOptions)
    def audit(
        self, photos: Any, out: AnyPath | None = "audit", *, against: Any = None, **options: Any
    ) -> "AuditReport":
        """Find the model's errors, and the shortcuts that it relies on.

        The result has the fields of `audit.json`, such as `verdict`, and shows its report in a
        notebook.

        Args:
            photos: The labelled photos, in any form that `fit` takes. A mapping's other columns,
                such as a site or a device, are used as groups.
            out: Write `report.html` and `audit.json` into this folder. None writes nothing.
            against: A second set of photos to compare with, such as production's.
        """
        asked = AuditOptions.parse(options).with_paths(Path.expanduser)
        with _reserved(out, "audit"):
            report = self._session.audit(photos, against, asked)
            if out is not None:
                report.write(out)
        return report

    @taking(CompareOptions)
    def compare(
        self,
        photos: Any,
        candidate: "Explainer",
        out: AnyPath | None = "comparison",
        **options: Any,
    ) -> "ComparisonReport":
        """Compare another model's accuracy and shortcuts with those of this one, the baseline.

        The result has the fields of `compare.json`, such as `verdict` and `gates`, and shows its
        report in a notebook.

        Args:
            photos: Labelled held-out photos, as a folder, a list or a map-style dataset.
            candidate: The other model, in an `Explainer` that knows its labels and preprocessing.
            out: Write `report.html` and `compare.json` into this folder. None writes nothing.
        """
        if not isinstance(candidate, Explainer):
            raise InvalidOption("Give the candidate as `tokencx.Explainer(model, ...)`.")
        other = candidate._session
        asked = CompareOptions.parse(options | {"candidate": other.source.name})
        with _reserved(out, "compare"):
            report = self._session.compare(photos, other, asked.with_paths(Path.expanduser))
            if out is not None:
                report.write(out)
        return report

    @taking(RepairOptions, "name", "weights", "counterfactuals", "audit_job")
    def repair(
        self,
        photos: Any,
        concepts: str | Sequence[str] | None = None,
        *,
        from_audit: "AuditReport | None" = None,
        out: AnyPath | None = None,
        **options: Any,
    ) -> "nn.Module":
        """Return a copy of the module that relies less on a shortcut.

        The module itself is not changed. `repair_report` then tells what the repair achieved. If
        it made things worse, or no remedy applies, the copy is unchanged and a warning says so.

        Args:
            photos: The labelled training photos, in any form that `fit` takes.
            concepts: The bank's concepts that make the shortcut, each as "LABEL:ID".
            from_audit: A result of `audit`. Its leading finding is repaired, unless another
                argument names the shortcut.
            out: Also write the report into this folder.
        """
        if isinstance(from_audit, str | PathLike):
            raise InvalidOption(f"{option('from_audit')} takes what `audit` returned, not a path.")
        listed = [concepts] if isinstance(concepts, str) else concepts
        given = {"name": "repaired"} | ({} if listed is None else {"concepts": listed})
        asked = RepairOptions.parse(options | given)
        with _reserved(out, "repair"):
            module, self.repair_report = self._session.repair(photos, from_audit, asked)
            if out is not None:
                self.repair_report.write(out)
        return module

    @taking(ConceptTestOptions)
    def test_concept(
        self,
        photos: Any,
        target: str | int,
        concepts: Mapping[str, Any] | None = None,
        *,
        random: Any,
        out: AnyPath | None = None,
        **options: Any,
    ) -> "ConceptTestReport":
        """Test whether a class relies on concepts that you define by examples.

        The result has the fields of `results.json`, and shows its report in a notebook.

        Args:
            photos: Photos of the class, as a folder, a dataset, a loader or a list of images.
            target: The class, by label or index.
            concepts: For each concept's name, at least 10 examples, in any form of `photos`.
            random: At least 20 varied photos without the concepts.
            out: Also write the report into this folder.
        """
        # The photos are passed apart from the options, which can hold only paths.
        target = target if isinstance(target, str) else int(target)
        asked = ConceptTestOptions.parse(options | {"target": target, "random": "."})
        with _reserved(out, "concept_test"):
            report = self._session.test_concept(photos, concepts or {}, random, asked)
            if out is not None:
                report.write(out)
        return report

    def save(self, name: str | None = None, home: AnyPath | None = None) -> Path:
        """Store the model with its bank and names, and return the model's folder.

        `tokencx.Explainer(name)`, `tokencx serve --models NAME` and all commands then open it.

        Args:
            name: The new model's name. Leave it out to add to a model that was opened by name.
            home: Where to store it. The default is the explainer's `home`.
        """
        return self._session.save(name, home)


@forwarding(Explainer, Explainer.explain)
def explain(model: "nn.Module | str", image: Any, **keywords: Any) -> Any:
    """Show why a torch module gives an image its class.

    It returns an `Answer`, which draws itself in a notebook, or a list of them for many images.
    The module is run as it is now, and is left as it was.
    """
    about, asked = split_keywords(keywords, Explainer, Explainer.explain)
    return Explainer(model, **about).explain(image, **asked)


def _reserved(out: AnyPath | None, task: str) -> AbstractContextManager[None]:
    """Refuse a folder whose files would be replaced, before the work starts."""
    if out is None:
        return nullcontext()
    return output_folder(Path(out).expanduser(), task, KINDS[task].files)


def _require_model(model: object) -> None:
    if is_slim():
        raise TokencxError(
            "Explaining a model in memory needs torch, which tokencx-slim lacks; install the "
            "whole tokencx, or ask a server with `tokencx.Client`."
        )
    from torch import nn

    is_name = isinstance(model, str) and not Path(model).is_file()
    if not (is_name or isinstance(model, nn.Module)):
        raise UnsupportedModel(
            f"A {type(model).__name__} is no torch module; pass the model itself or the name of a "
            "stored one, and the image after it."
        )
