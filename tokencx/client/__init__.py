"""Talks to a tokencx server. Nothing here loads torch."""

from tokencx.client.answers import Answer, Concept, Explanation, SavedConcept
from tokencx.client.calls import ExplainArguments, ExportArguments, RegionArguments
from tokencx.client.clients import AsyncClient, Client
from tokencx.client.inputs import ImageInput
from tokencx.client.jobs import PhotoResult, ServedAudit
from tokencx_core.schemas.jobs import JobInfo

__all__ = [
    "Answer",
    "AsyncClient",
    "Client",
    "Concept",
    "ExplainArguments",
    "Explanation",
    "ExportArguments",
    "ImageInput",
    "JobInfo",
    "PhotoResult",
    "RegionArguments",
    "SavedConcept",
    "ServedAudit",
]
