"""The job that suggests names for a bank's concepts."""

import asyncio
import time
from typing import Annotated

from fastapi import APIRouter, Query, Response
from pydantic import BaseModel, ConfigDict, Field

from tokencx_api.guards.keys import NEEDS_ADMIN
from tokencx_api.jobs.intake import accept
from tokencx_api.jobs.schemas import JobInfo
from tokencx_api.routes import TheService
from tokencx_api.routes.banks import BankQuery
from tokencx_api.routes.jobs import TheKeeper, accepted
from tokencx_api.service import named_by_option
from tokencx_bank_store.words import MAX_WORDS, added_words
from tokencx_core.catalog import find_model
from tokencx_core.jobs.store import Job, JobRecord

router = APIRouter(tags=["jobs"])


class NamingRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    words: list[str] = Field(
        [], max_length=MAX_WORDS, description="More names to choose from, such as `a scratch`."
    )
    again: bool = Field(False, description="Look at the exemplars' pictures anew.")


@router.post("/banks/{model}/suggestions", status_code=202, dependencies=[NEEDS_ADMIN])
async def submit_naming(
    model: str,
    query: Annotated[BankQuery, Query()],
    response: Response,
    service: TheService,
    keeper: TheKeeper,
    body: NamingRequest | None = None,
) -> JobInfo:
    """Suggest a name for each concept, as `tokencx banks name` does. People's names stay.

    It is a job, which counts classes. It needs an admin key, and the extra `siglip` on the build
    worker.
    """
    asked = body or NamingRequest()
    added_words(asked.words)
    await service.queue.models()  # fails if Redis is away

    def submit() -> Job:
        spec = find_model(service.settings.home, model)
        with named_by_option():
            bank = service.store.open(spec, query.bank)
        record = JobRecord(
            kind="naming",
            model=spec.name,
            bank=bank.name,
            options=asked.model_dump(),
            folder=None,
            created_at=time.time(),
        )
        return accept(record, service.settings, keeper.jobs)

    return accepted(await asyncio.to_thread(submit), response, service, keeper)
