"""The exemplars' crops that a sheet shows under each concept."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Protocol

from tokencx_core.errors import TokencxError
from tokencx_core.exports.sheet_content import MOST_LARGE, sections
from tokencx_core.schemas.answer import ExplainAnswer
from tokencx_core.schemas.listings import ExemplarInfo

CROPS_SHOWN = 3

ExemplarCrops = Mapping[tuple[int, int], Sequence[bytes]]  # JPEGs, by class and concept


def with_crops(answer: ExplainAnswer, max_concepts: int | None) -> list[tuple[int, int]]:
    """The classes and concepts that have room for crops on the sheet."""
    tiles = [tile for section in sections(answer, max_concepts) for tile in section.tiles]
    return [tile.concept for tile in tiles if tile.concept and len(tiles) <= MOST_LARGE]


class CropSource(Protocol):
    """One model's banks, on disk or on a server."""

    async def exemplars(self, bank: str, class_id: int) -> list[ExemplarInfo]: ...

    async def crop(self, bank: str, class_id: int, exemplar: ExemplarInfo) -> bytes: ...


class CropFinder:
    """For answers from one bank. It remembers what it found, for a run's other photos."""

    def __init__(self, source: CropSource) -> None:
        self._source = source
        self._found: dict[tuple[int, int], list[bytes]] = {}

    async def for_sheet(self, answer: ExplainAnswer, max_concepts: int | None) -> ExemplarCrops:
        """A picture that cannot be had is left out, since the sheet is whole without it."""
        shown = with_crops(answer, max_concepts)
        for explanation in answer.explanations:
            own = (place for place in shown if place[0] == explanation.class_id)
            missing = [place[1] for place in own if place not in self._found]
            if explanation.bank and missing:
                await self._fetch(explanation.bank.name, explanation.class_id, missing)
        return {place: self._found[place] for place in shown}

    async def _fetch(self, bank: str, class_id: int, concepts: list[int]) -> None:
        crops: dict[int, list[bytes]] = defaultdict(list)
        with suppress(TokencxError):
            for exemplar in await self._source.exemplars(bank, class_id):
                own = crops[exemplar.concept]
                if exemplar.crop_url and exemplar.concept in concepts and len(own) < CROPS_SHOWN:
                    with suppress(TokencxError):
                        own.append(await self._source.crop(bank, class_id, exemplar))
        self._found |= {(class_id, concept): crops[concept] for concept in concepts}
