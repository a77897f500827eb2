"""Label Studio's ML backend protocol."""

import asyncio
import logging
from typing import Annotated, Any, Literal

import httpx
from fastapi import APIRouter, Depends, Request
from pydantic import BaseModel, Field

from tokencx_api.label_studio.fetching import Fetcher
from tokencx_api.label_studio.project import Project
from tokencx_api.label_studio.settings import LabelStudioSettings, load_settings
from tokencx_api.routes import TheService, while_connected
from tokencx_core.errors import DeadlinePassed, TokencxError
from tokencx_core.exports.label_studio import Entry

router = APIRouter(prefix="/label-studio", tags=["label studio"])
logger = logging.getLogger(__name__)

TheSettings = Annotated[LabelStudioSettings, Depends(load_settings)]
_IN_FLIGHT = 8
_MOST_ITEMS = 100_000


class LabelStudioStatus(BaseModel):
    status: Literal["UP"] = "UP"


class SetupRequest(BaseModel):
    """The `hostname` and `access_token` that Label Studio also sends are never used."""

    label_config: str = Field(alias="schema")


class SetupAnswer(BaseModel):
    model_version: str


class LabelingTask(BaseModel):
    id: int = 0
    data: dict[str, Any] = {}


class DrawnRegions(BaseModel):
    result: list[Entry] = Field([], max_length=_MOST_ITEMS, fail_fast=True)


class PredictParams(BaseModel):
    context: DrawnRegions | None = None


class PredictRequest(BaseModel):
    tasks: list[LabelingTask] = Field(max_length=_MOST_ITEMS, fail_fast=True)
    label_config: str
    params: PredictParams | None = None


class TaskFailure(BaseModel):
    task: int
    code: str
    detail: str


class PredictAnswer(BaseModel):
    results: list[Entry | list[Entry]] = Field(
        description="One for each task. An empty list leaves the task to be asked for again."
    )
    errors: list[TaskFailure]


@router.get("/health")
async def label_studio_health() -> LabelStudioStatus:
    """Label Studio asks this before every other call."""
    return LabelStudioStatus()


@router.post("/webhook")
async def label_studio_webhook() -> LabelStudioStatus:
    """Accepts and ignores events: tokencx does not train."""
    return LabelStudioStatus()


@router.post("/setup")
async def label_studio_setup(
    body: SetupRequest, service: TheService, _: TheSettings
) -> SetupAnswer:
    """Checks a project's labeling config, and gives the version of its predictions."""
    try:
        project = await Project.open(body.label_config, service)
        project.check_labels()
    except TokencxError as error:  # Label Studio shows only the status
        logger.warning("Label Studio cannot connect: %s", error.detail)
        raise
    return SetupAnswer(model_version=project.version)


@router.post("/predict")
async def label_studio_predict(
    request: Request, body: PredictRequest, service: TheService, settings: TheSettings
) -> PredictAnswer:
    """Fills the config's controls for each task. A task that fails does not spoil the others."""
    deadline = asyncio.get_running_loop().time() + settings.timeout
    project = await Project.open(body.label_config, service)
    drawn = body.params.context.result if body.params and body.params.context else []
    late = DeadlinePassed(f"Not reached within {settings.timeout:g} s; ask for predictions again.")
    outcomes: list[Entry | TokencxError] = [late] * len(body.tasks)
    waiting = enumerate(body.tasks)

    async def work(fetcher: Fetcher) -> None:
        for index, task in waiting:
            try:
                outcomes[index] = await project.predict(task.id, task.data, drawn, fetcher)
            except TokencxError as error:
                outcomes[index] = type(error)(error.detail)  # its traceback holds the photo
                logger.warning("Label Studio task %d: %s", task.id, error.detail)
            except Exception:
                outcomes[index] = TokencxError("The server failed; its log has the cause.")
                logger.exception("Label Studio task %d failed", task.id)

    async with httpx.AsyncClient(timeout=30) as http:
        fetcher = Fetcher(settings, http, service.settings.max_image_bytes)
        try:
            async with while_connected(request), asyncio.timeout_at(deadline):
                await asyncio.gather(*(work(fetcher) for _ in range(_IN_FLIGHT)))
        except TimeoutError:
            logger.warning("%d Label Studio tasks: %s", outcomes.count(late), late.detail)
    return PredictAnswer(
        results=[[] if isinstance(outcome, TokencxError) else outcome for outcome in outcomes],
        errors=[
            TaskFailure(task=task.id, code=outcome.code, detail=outcome.detail)
            for task, outcome in zip(body.tasks, outcomes, strict=True)
            if isinstance(outcome, TokencxError)
        ],
    )
