"""The files of a `tokencx tokens` command: `KIND.json` and `KIND.html`."""

import json
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tokencx_core.outputs import output_folder
from tokencx_worker.features.tokens.extractor.run import ExtractorRun
from tokencx_worker.features.tokens.inputs.file import TEST
from tokencx_worker.features.tokens.pictures import Pictures
from tokencx_worker.features.tokens.report.drawing import Drawing
from tokencx_worker.reports.frame import fill, write_files

_COSTS = {
    "changed": "Quantising the patch tokens changes the prediction for {} of {} test photos.",
    "changed_without_prefix": "With a mean class token as well, it changes for {} of {}.",
    "psnr": "Decoded again, photos have a PSNR of {} dB (n = {}).",
}


def write_report(
    kind: str, run: ExtractorRun, answer: dict[str, Any], pictures: Pictures | None, folder: Path
) -> Path:
    record, file = run.record, run.file
    results = {
        "format_version": 1,
        "kind": kind,
        "source": file.source and file.source.model_dump(),
        "grid": file.grid,
        "entries": len(file.codebook),
        "extractor": record.plan.model_dump(),
        "accuracy": record.accuracy and asdict(record.accuracy),
        "warnings": file.warnings,
        **answer,
    }
    page = fill(
        Path(__file__).with_name(f"{kind}.html"),
        results=results,
        draw=pictures and Drawing(pictures),
        trust=trust(run),
        costs=list(costs(file.quantisation)),
        text=estimate_text,
    )
    stored = json.dumps(results, indent=1, allow_nan=False)
    with report_folder(kind, folder):
        write_files(folder, {f"{kind}.json": stored, f"{kind}.html": page})
    return folder / f"{kind}.html"


def report_folder(kind: str, folder: Path) -> AbstractContextManager[None]:
    """Reserve a report's two files, or raise if they would replace files of the user's."""
    is_own = False  # a report of a release that kept no manifest
    with suppress(OSError, ValueError, TypeError, KeyError):
        stored = json.loads((folder / f"{kind}.json").read_bytes())
        is_own = stored["kind"] == kind and "extractor" in stored
    return output_folder(folder, "tokens", [f"{kind}.json", f"{kind}.html"], is_own=is_own)


def trust(run: ExtractorRun) -> str:
    """Return the sentence on the extractor's accuracy that accompanies every explanation."""
    accuracy = run.record.accuracy
    assert accuracy
    labels = run.file.labels[run.file.images(TEST)]
    guess = int(labels.bincount().max()) / len(labels)
    line = (
        f"The extractor's accuracy is {estimate_text(asdict(accuracy))} on {accuracy.photos} test "
        f"images, where the best constant guess has {guess:.3f}."
    )
    is_better = (accuracy.interval or [accuracy.value])[0] > guess
    return line if is_better else f"{line} That is no clear gain, so do not trust its tokens."


def costs(quantisation: dict[str, Any] | None) -> Iterator[str]:
    for name, sentence in _COSTS.items():
        if cost := (quantisation or {}).get(name):
            yield sentence.format(estimate_text(cost, 1 if name == "psnr" else 3), cost["photos"])


def estimate_text(estimate: dict[str, Any] | None, digits: int = 3) -> str:
    """Format an estimate. A ratio is undefined where its second group has no token."""
    if estimate is None:
        return ""
    value, *ends = (
        "undefined" if number is None else f"{number:.{digits}f}"
        for number in (estimate["value"], *(estimate["interval"] or ()))
    )
    return f"{value} ({' to '.join(ends)})" if ends else value
