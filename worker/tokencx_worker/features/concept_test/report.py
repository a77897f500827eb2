"""A concept test's files: `results.json` and `report.html`."""

from pathlib import Path

from PIL import Image

from tokencx_core.exports import pictures
from tokencx_worker.features.concept_test.mapping import Picture
from tokencx_worker.features.concept_test.run import TestedConcepts
from tokencx_worker.features.concept_test.statistics.reliance import LEAST_SHARE, LEVEL
from tokencx_worker.reports.frame import fill, inline, write_files

_SIDE = 224


def write_report(tested: TestedConcepts, folder: Path) -> None:
    tiles = {name: [*map(_tile, shown)] for name, shown in tested.pictures.items()}
    page = fill(
        Path(__file__).with_suffix(".html"),
        results=tested.results,
        tiles=tiles,
        level=LEVEL,
        least=LEAST_SHARE,
    )
    results = tested.results.model_dump_json(indent=2)
    write_files(folder, {"results.json": results, "report.html": page})


def _tile(picture: Picture) -> dict[str, object]:
    photo = Image.fromarray(picture.pixels)
    photo = photo.resize(pictures.fit(*photo.size, _SIDE))
    heatmap = pictures.upsample(picture.heatmap, photo.size).clip(0, 1)
    source = inline(pictures.overlay(photo, heatmap))
    return {
        "caption": picture.caption,
        "score": picture.score,
        "peak": float(picture.heatmap.max()),
        "source": source,
    }
