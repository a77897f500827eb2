"""Concepts that users name: test them as a job, and list those that were saved."""

import asyncio
import time

from fastapi import APIRouter, Response
from pydantic import BaseModel, ConfigDict, Field

from tokencx_api.guards.keys import NEEDS_ADMIN
from tokencx_api.jobs.intake import accept
from tokencx_api.jobs.schemas import JobInfo
from tokencx_api.routes import TheService
from tokencx_api.routes.jobs import TheKeeper, accepted
from tokencx_api.service import named_by_option
from tokencx_bank_store import BankStore
from tokencx_bank_store.concept_refs import picked_for_test
from tokencx_bank_store.saved import MOST_CONCEPTS, SavedConcepts, concept_names
from tokencx_core.catalog import find_model
from tokencx_core.jobs.store import Job, JobRecord, Jobs
from tokencx_core.roots import folder_under
from tokencx_core.schemas.listings import ConceptList, ListedConcept
from tokencx_core.settings import Settings

router = APIRouter(tags=["concepts"])


class ConceptTestRequest(BaseModel):
    """Every folder lies under TOKENCX_IMAGE_ROOTS, on the server."""

    model_config = ConfigDict(extra="forbid")

    target: str | int = Field(description="The class: an index, synset or label.")
    images: str = Field(min_length=1, description="A folder of that class's photos.")
    concepts: dict[str, str] = Field(
        {}, description="Each concept's name, and its folder of examples."
    )
    bank_concepts: list[str] = Field(
        [],
        max_length=MOST_CONCEPTS,
        description="Concepts of the class in a bank, each as `LABEL:ID` or `LABEL:ID,ID`. They "
        "are cut from `images` and pasted on some of the random photos.",
    )
    bank: str | None = Field(None, description="That holds them. Default: the active one.")
    random: str = Field(min_length=1, description="A folder of photos without the concepts.")
    save: bool = Field(False, description="Keep the concepts with the model, for /explain.")
    seed: int = Field(0, ge=0, lt=2**32)


@router.get("/concepts/{model}")
def list_concepts(model: str, service: TheService) -> ConceptList:
    """The model's saved concepts, which /explain maps on request: `concepts=NAME`."""
    home = service.settings.home
    name = find_model(home, model).name
    saved = SavedConcepts(home).of(name)
    return ConceptList(
        model=name,
        concepts=[ListedConcept.model_validate(info, from_attributes=True) for info in saved],
    )


@router.post("/concepts/{model}/tests", status_code=202, dependencies=[NEEDS_ADMIN])
async def submit_concept_test(
    model: str,
    body: ConceptTestRequest,
    response: Response,
    service: TheService,
    keeper: TheKeeper,
) -> JobInfo:
    """Test whether a class relies on concepts. This needs an admin key.

    It is a job, and ends in /jobs/{id}/report.
    """
    await service.queue.models()  # fails if Redis is away
    job = await asyncio.to_thread(_accept, model, body, service.settings, keeper.jobs)
    return accepted(job, response, service, keeper)


def _accept(model: str, asked: ConceptTestRequest, settings: Settings, jobs: Jobs) -> Job:
    def located(folder: str) -> str:
        return str(folder_under(settings.image_roots, folder))

    spec = find_model(settings.home, model)
    with named_by_option():
        target = spec.classes.resolve(asked.target).class_id
        picked = picked_for_test(
            BankStore(settings.home), spec, asked.bank, target, asked.bank_concepts, asked.concepts
        )
    names = concept_names(asked.concepts) if asked.concepts or not picked else []
    folders = map(located, asked.concepts.values())
    options = asked.model_dump(exclude={"images", "bank"}) | {
        "target": target,
        "concepts": dict(zip(names, folders, strict=True)),
        "random": located(asked.random),
    }
    record = JobRecord(
        kind="concept_test",
        model=spec.name,
        bank=picked.bank.name if picked else None,
        options=options,
        folder=located(asked.images),
        created_at=time.time(),
    )
    return accept(record, settings, jobs)
