"""Reads a job's results back."""

from collections.abc import Iterator
from functools import cache
from itertools import islice
from typing import Any

import orjson

from tokencx_bank_store import ConceptNames
from tokencx_core.answers import with_names
from tokencx_core.errors import InvalidBank
from tokencx_core.jobs.store import Job, JobRecord
from tokencx_core.schemas.answer import Explanation, Naming
from tokencx_core.tasks import BankRef
from tokencx_core.urls import own_url

_CHUNK_BYTES = 256 * 1024


def result_chunks(
    job: Job, record: JobRecord, names: ConceptNames, rows: slice, *, with_maps: bool
) -> Iterator[bytes]:
    """Yield JSON lines with the concepts' current names, which may be newer than the job."""

    @cache
    def names_of(bank: BankRef, class_id: int) -> dict[int, Naming]:
        try:
            return names.with_suggestions(record.model, bank, class_id)
        except InvalidBank:
            return {}

    def current(stored: dict[str, Any]) -> dict[str, Any]:
        # The maps are set aside, since validating them would take most of the time.
        heatmaps = [concept["heatmap"] for concept in stored["concepts"]]
        concepts = [concept | {"heatmap": []} for concept in stored["concepts"]]
        light = Explanation.model_validate(stored | {"saliency": [], "concepts": concepts})
        if bank := light.bank:
            used = BankRef(bank.name, bank.sha256, bank.rank, bank.block)
            light = with_names(light, names_of(used, light.class_id))
        explanation = light.model_dump() | {"saliency": stored["saliency"]}
        for concept, heatmap in zip(explanation["concepts"], heatmaps, strict=True):
            concept["heatmap"] = heatmap
            if url := concept.get("exemplars_url"):
                concept["exemplars_url"] = own_url(url)
            if not with_maps:
                del concept["heatmap"]
        if not with_maps:
            del explanation["saliency"]
            explanation.pop("outline", None)
        return explanation

    chunk = bytearray()
    for line in islice(job.results(record, rows.start), rows.stop - rows.start):
        result = orjson.loads(line)
        if "explanations" in result:
            result["explanations"] = [*map(current, result["explanations"])]
        if not with_maps:
            for saved in result.get("saved_concepts", ()):
                del saved["heatmap"]
        chunk += orjson.dumps(result, option=orjson.OPT_APPEND_NEWLINE)
        if len(chunk) >= _CHUNK_BYTES:
            yield bytes(chunk)
            chunk.clear()
    yield bytes(chunk)
