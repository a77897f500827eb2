"""What a repair writes on request: its report, the weights, and the photos that it learned from."""

import io
import re
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from tokencx_core.catalog import ModelSpec
from tokencx_core.exports.pictures import fit
from tokencx_core.exports.spreadsheets import table
from tokencx_core.schemas.repair import Repair
from tokencx_core.tasks import Pixels
from tokencx_worker.engine.networks import is_timms_own
from tokencx_worker.features.repair.counterfactuals import VERSIONS, Case
from tokencx_worker.models.loading import weights_path
from tokencx_worker.reports.frame import fill, inline, write_files

_SHOWN, _SIDE = 4, 224  # photos with the concepts, and as many without


def report_page(repair: Repair, cases: Sequence[Case]) -> str:
    shown = [
        case
        for has_it in (True, False)
        for case in [case for case in cases if (case.own is not None) == has_it][:_SHOWN]
    ]
    pictures = [
        {"name": case.photo.name, "sources": [*map(_small, case.versions())]} for case in shown
    ]
    return fill(Path(__file__).with_name("report.html"), repair=repair, pictures=pictures)


def write_report(repair: Repair, cases: Sequence[Case], folder: Path) -> None:
    page = report_page(repair, cases)
    write_files(folder, {"results.json": repair.model_dump_json(indent=2), "report.html": page})


def write_counterfactuals(spec: ModelSpec, cases: Sequence[Case], folder: Path) -> None:
    """In class folders, as the model sees them. `metadata.csv` says what each was made from."""
    names = [_file_name(info.label) for info in spec.classes]
    if len({name.casefold() for name in names} - {""}) < len(names):
        names = [f"{at}-{name}" for at, name in enumerate(names)]
    rows = []
    for number, case in enumerate(cases):
        subject, files = case.photo, {}
        own, stem = names[case.photo.classes[0]], _file_name(Path(subject.name).stem)
        labels = ";".join(spec.classes[at].label for at in case.photo.classes)
        for version, pixels in zip(VERSIONS, case.versions(), strict=True):
            Image.fromarray(pixels).save(data := io.BytesIO(), "PNG", compress_level=2)
            files[name := f"{number}-{stem}-{version}.png"] = data.getvalue()
            rows.append((f"{own}/{name}", labels, subject.name, version))
        write_files(folder / own, files)
    write_files(folder, {"metadata.csv": table(("file_name", "label", "source", "version"), rows)})


def write_weights(home: Path, spec: ModelSpec, file: Path) -> None:
    write_files(file.parent, {file.name: weights_path(home, spec).read_bytes()})


def loading_code(spec: ModelSpec, file: Path) -> str:
    """Python. A network that timm cannot build from plain values is built by `create_network`."""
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


def _small(pixels: Pixels) -> str:
    picture = Image.fromarray(pixels)
    return inline(picture.resize(fit(*picture.size, _SIDE)))
