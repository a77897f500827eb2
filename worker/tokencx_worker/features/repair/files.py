"""A repair's result and its files: the report, the weights, and the edited photos."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor

from tokencx_core.catalog import ModelSpec
from tokencx_core.classes import ClassList
from tokencx_core.exports.pictures import fit
from tokencx_core.jobs.kinds import KINDS, REPORT_FILE, RESULTS_FILE
from tokencx_core.outputs import output_folder
from tokencx_core.schemas.repair import Repair
from tokencx_core.tasks import Pixels
from tokencx_worker.engine.networks import is_timms_own
from tokencx_worker.features.audit.pasting import as_input
from tokencx_worker.features.audit.survey import Surveyed, evenly
from tokencx_worker.features.repair.counterfactuals import VERSIONS, Case, Editor
from tokencx_worker.features.repair.verdict import Judgement
from tokencx_worker.models.loading import weights_path
from tokencx_worker.passes.reading import as_pixels
from tokencx_worker.reports.frame import fill, inline, write_files
from tokencx_worker.validation.rates import percent

_COUNTER_EXAMPLES, _CASES_OF_A_GROUP, _CASES, _SIDE = 30, 2, 9, 224


@dataclass(frozen=True)
class RepairResult:
    """What a repair found and made.

    Attributes:
        report: The content of `results.json`.
        tuned: The new parameters, by their names in the network. It is empty if none are kept.
        pictures: What the report shows.
        editor: It makes the versions of `cases`, the edited photos.
    """

    report: Repair
    tuned: Mapping[str, Tensor]
    pictures: Mapping[str, Any]
    editor: Editor
    cases: Sequence[Case]

    def html(self) -> str:
        """Return the report as one self-contained page."""
        template = Path(__file__).with_name("report.html")
        return fill(template, repair=self.report, percent=percent, **self.pictures)

    def write(self, folder: Path) -> None:
        """Write the report and `results.json`. They replace only an earlier repair's."""
        with output_folder(folder, "repair", KINDS["repair"].files):
            results = self.report.model_dump_json(indent=2)
            write_files(folder, {RESULTS_FILE: results, REPORT_FILE: self.html()})

    def write_counterfactuals(self, folder: Path) -> None:
        """Write every version into class folders. `metadata.csv` says what each was made from."""
        classes = self.editor.survey.model.spec.classes
        names = [_file_name(info.label) for info in classes]
        if len({name.casefold() for name in names} - {""}) < len(names):
            names = [f"{at}-{name}" for at, name in enumerate(names)]
        table = csv.writer(text := io.StringIO())
        table.writerow(("file_name", "label", "source", "version"))
        for number, case in enumerate(self.cases):
            photo, files = case.photo, {}
            own = names[photo.class_ids[0]] if photo.class_ids else "none"
            labels = ";".join(_label_cell(classes, at) for at in photo.class_ids)
            for version, pixels in zip(VERSIONS, _versions(self.editor, case), strict=True):
                Image.fromarray(pixels).save(data := io.BytesIO(), "PNG", compress_level=2)
                name = f"{number}-{_file_name(Path(photo.name).stem)}-{version}.png"
                files[name] = data.getvalue()
                table.writerow((f"{own}/{name}", labels, f"./{photo.name}", version))
            write_files(folder / own, files)
        write_files(folder, {"metadata.csv": text.getvalue()})


def pictures_of(
    editor: Editor, cases: Sequence[Case], against: Sequence[Surveyed], judgement: Judgement
) -> dict[str, Any]:
    """Return the report's pictures: some real counter-examples, and some edited photos."""
    survey, examples = editor.survey, judgement.examples
    by_group: dict[int, list[Case]] = {}
    for case in cases:
        by_group.setdefault(examples.cells[case.photo.row], []).append(case)
    shown = [case for own in by_group.values() for case in own[:_CASES_OF_A_GROUP]][:_CASES]
    return {
        "counter_examples": [
            {
                "name": photo.name,
                "label": ", ".join(survey.labels[at] for at in photo.class_ids),
                "source": _small(survey.pixels(photo)),
                "before": judgement.before[photo.row],
                "after": judgement.after[photo.row],
            }
            for photo in evenly(against, _COUNTER_EXAMPLES)
        ],
        "edits": [
            {"name": case.photo.name, "sources": [*map(_small, _versions(editor, case))]}
            for case in shown
        ],
    }


def write_weights(home: Path, spec: ModelSpec, file: Path) -> None:
    """Copy a stored model's weights to a file."""
    write_files(file.parent, {file.name: weights_path(home, spec).read_bytes()})


def loading_code(spec: ModelSpec, file: Path) -> str:
    """Return the line of Python that loads these weights, with timm alone where it can."""
    arguments = spec.architecture_args
    listed = "".join(f", {name}={value!r}" for name, value in arguments.items())
    if is_timms_own(arguments):
        if spec.plain_vit and (eps := arguments.get("norm_eps")):
            norm = f"norm_layer=functools.partial(torch.nn.LayerNorm, eps={eps!r})"
            listed = listed.replace(f"norm_eps={eps!r}", norm)
        return f"timm.create_model({spec.architecture!r}{listed}, checkpoint_path={str(file)!r})"
    return (
        f"spec = tokencx_core.catalog.find_model(home, {spec.name!r}); network = "
        "tokencx_worker.engine.networks.create_network(spec.architecture, "
        f"**spec.architecture_args); timm.models.load_checkpoint(network, {str(file)!r})"
    )


def _file_name(text: str) -> str:
    return re.sub(r"[^\w ,()'-]", "_", text)[:50].strip(" -")


def _label_cell(classes: ClassList, class_id: int) -> str:
    """Return a class as a table's cell that names it again, and that no spreadsheet runs."""
    label = classes[class_id].label
    for cell in (label, str(class_id)):
        found = classes.find(cell)
        if found and found.class_id == class_id and not cell.startswith(tuple("=+-@\t\r")):
            return cell
    return label


def _versions(editor: Editor, case: Case) -> list[Pixels]:
    return [as_pixels(as_input(own), editor.survey.model.spec) for own in editor.versions(case)]


def _small(pixels: Pixels) -> str:
    picture = Image.fromarray(pixels)
    return inline(picture.resize(fit(*picture.size, _SIDE)))
