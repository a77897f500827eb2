"""One photo's record and sheet: taken from an earlier run if it still holds, else made anew."""

import asyncio
import hashlib
from collections.abc import Mapping
from pathlib import Path

from tokencx.batch.backends import Backend
from tokencx.batch.exports import OutputFolder
from tokencx.batch.files import PhotoFile, json_line, read_record
from tokencx_core import VERSION, images
from tokencx_core.answers import with_names
from tokencx_core.budget import MemoryBudget
from tokencx_core.exports import sheet
from tokencx_core.exports.pictures import PREVIEW_SIDE
from tokencx_core.exports.sheet_crops import CropFinder
from tokencx_core.images.files import read_file
from tokencx_core.regions.finding import lacks_outline
from tokencx_core.schemas.answer import ExplainAnswer, Naming
from tokencx_core.settings import Settings
from tokencx_core.writes import write_atomically


class Recorder:
    def __init__(self, backend: Backend, settings: Settings, output: OutputFolder | None) -> None:
        self._backend, self._settings, self._output = backend, settings, output
        self._budget = MemoryBudget(settings.decode_memory_bytes)
        options, checksums = backend.pinned.options, sorted(backend.pinned.checksums.values())
        asked = options.model_dump(exclude={"refine"}, exclude_defaults=True)  # outlines are added
        self._question = repr((VERSION, asked, checksums)).encode()
        self._names: dict[int, Mapping[int, Naming]] = {}
        self._crops = CropFinder(backend.crops)
        self.resumed = 0

    async def line(self, item: PhotoFile) -> str:
        data, stamp = await asyncio.to_thread(self._read, item.path)
        if self._output is None:
            return json_line(item.path, await self._backend.explain(data), stamp)
        record, picture = self._output.record(item), self._output.record(item).with_suffix(".png")
        earlier = await asyncio.to_thread(read_record, record, stamp)
        answer = await (self._renamed(earlier) if earlier else self._backend.explain(data))
        if earlier and self._lacks_outlines(earlier):
            answer = await self._outlined(answer, data)
        self.resumed += earlier is not None
        line = json_line(item.path, answer, stamp)
        if answer is not earlier:
            await asyncio.to_thread(_replace, record, line, picture)
        most = self._output.options.max_concepts
        if "png" in self._output.formats and not sheet.is_drawn(picture, most):
            header = images.probe(data, max_pixels=self._settings.max_pixels, at_least=PREVIEW_SIDE)
            crops = await self._crops.for_sheet(answer, most)
            await self._budget.run(
                header.decode_bytes,
                lambda: write_atomically(picture, sheet.render_file(answer, data, most, crops)),
            )
        return line

    def _read(self, path: Path) -> tuple[bytes, str]:
        data = read_file(path, self._settings.max_image_bytes)
        return data, hashlib.sha256(hashlib.sha256(data).digest() + self._question).hexdigest()[:32]

    def _lacks_outlines(self, answer: ExplainAnswer) -> bool:
        """Unless a way was named, outlines that are there will do."""
        assert self._output is not None
        wanted, named = self._backend.pinned.options.refine, self._output.options.refine
        return any(
            lacks_outline(found, named if found.outline else wanted)
            for found in answer.explanations
        )

    async def _outlined(self, earlier: ExplainAnswer, data: bytes) -> ExplainAnswer:
        """Its maps stay as they were, unless rounding has now put another class first."""
        fresh = await self._backend.explain(data)
        outlines = {found.class_id: found.outline for found in fresh.explanations}
        if any(found.class_id not in outlines for found in earlier.explanations):
            return fresh
        outlined = [
            found.model_copy(update={"outline": outlines[found.class_id]})
            for found in earlier.explanations
        ]
        return earlier.model_copy(update={"explanations": outlined})

    async def _renamed(self, answer: ExplainAnswer) -> ExplainAnswer:
        """With the names that its concepts have now; the same object if none has changed."""
        explanations = []
        for explanation in answer.explanations:
            if bank := explanation.bank:
                class_id = explanation.class_id
                if class_id not in self._names:
                    self._names[class_id] = await self._backend.names(bank, class_id)
                explanation = with_names(explanation, self._names[class_id])
            explanations.append(explanation)
        renamed = answer.model_copy(update={"explanations": explanations})
        return answer if renamed == answer else renamed


def _replace(record: Path, line: str, outdated: Path) -> None:
    record.parent.mkdir(parents=True, exist_ok=True)
    outdated.unlink(missing_ok=True)
    write_atomically(record, f"{line}\n".encode())
