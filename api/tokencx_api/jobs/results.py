"""Reads a job's results back."""

from collections.abc import Iterator
from functools import cache
from itertools import islice
from typing import Any

import orjson

from tokencx_bank_store import ConceptNames
from tokencx_core.errors import InvalidBank
from tokencx_core.jobs.store import Job, JobRecord
from tokencx_core.schemas.answer import COMPUTED_FIELDS, Explanation, Naming
from tokencx_core.tasks import BankRef
from tokencx_core.urls import own_url

_CHUNK_BYTES = 256 * 1024


def result_chunks(
    job: Job, record: JobRecord, names: ConceptNames, rows: slice, *, with_maps: bool
) -> Iterator[bytes]:
    """JSON lines, with the concepts' names as they are now: people name after they have looked."""

    @cache
    def names_of(bank: BankRef, class_id: int) -> dict[int, Naming]:
        try:
            return names.with_suggestions(record.model, bank, class_id)
        except InvalidBank:
            return {}

    def update(explanation: dict[str, Any]) -> None:
        bank = explanation.get("bank")
        if bank:
            bank = BankRef(bank["name"], bank["sha256"], bank["rank"], bank["block"])
        for concept in explanation.get("concepts") or ():
            if bank:
                called = names_of(bank, explanation["class_id"])
                concept |= called.get(concept["id"], Naming())._asdict()
            if url := concept.get("exemplars_url"):
                concept["exemplars_url"] = own_url(url)
            if not with_maps:
                del concept["heatmap"]
        if not with_maps:
            del explanation["saliency"]
            explanation.pop("outline", None)
        explanation |= _summary_of(explanation)

    chunk = bytearray()
    for line in islice(job.results(record, rows.start), rows.stop - rows.start):
        result = orjson.loads(line)
        for explanation in result.get("explanations", ()):
            update(explanation)
        if not with_maps:
            for saved in result.get("saved_concepts", ()):
                del saved["heatmap"]
        chunk += orjson.dumps(result, option=orjson.OPT_APPEND_NEWLINE)
        if len(chunk) >= _CHUNK_BYTES:
            yield bytes(chunk)
            chunk.clear()
    yield bytes(chunk)


def _summary_of(explanation: dict[str, Any]) -> dict[str, Any]:
    """The sentence needs no maps, and checking them would take most of the time."""
    concepts = [concept | {"heatmap": []} for concept in explanation["concepts"]]
    light = Explanation.model_validate(explanation | {"saliency": [], "concepts": concepts})
    return light.model_dump(include=COMPUTED_FIELDS)
