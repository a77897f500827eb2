"""The result of a concept test, and its files: `results.json` and `report.html`."""

from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from tokencx_bank_store.saved import SavedConcept
from tokencx_core.exports import pictures
from tokencx_core.outputs import output_folder
from tokencx_worker.features.concept_test.mapping import Picture
from tokencx_worker.features.concept_test.statistics.reliance import LEAST_SHARE, LEVEL
from tokencx_worker.features.concept_test.statistics.results import Results
from tokencx_worker.reports.frame import fill, inline, write_files

_SIDE = 224


@dataclass(frozen=True)
class ConceptTestResult:
    results: Results
    pictures: dict[str, list[Picture]]  # by concept
    detectors: list[SavedConcept]  # each concept in the form that explanations can map

    @property
    def warnings(self) -> list[str]:
        return self.results.warnings

    def page(self) -> str:
        """Return the report as one HTML page."""
        tiles = {name: [*map(_tile, shown)] for name, shown in self.pictures.items()}
        template = Path(__file__).with_suffix(".html")
        return fill(template, results=self.results, tiles=tiles, level=LEVEL, least=LEAST_SHARE)

    def write(self, folder: Path) -> None:
        """Write the files into `folder`, where they replace only an earlier test's."""
        files = {"results.json": self.results.model_dump_json(indent=2), "report.html": self.page()}
        with output_folder(folder, "concept_test", files):
            write_files(folder, files)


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
