"""Talks to a tokencx server. Nothing here loads torch."""

from tokencx.client.answers import Answer, Concept, Explanation, SavedConcept
from tokencx.client.audits import AuditArguments, ServedAudit
from tokencx.client.calls import ExplainArguments, ExportArguments, RegionArguments
from tokencx.client.clients import AsyncClient, Client
from tokencx.client.inputs import ImageInput

__all__ = [
    "Answer",
    "AsyncClient",
    "AuditArguments",
    "Client",
    "Concept",
    "ExplainArguments",
    "Explanation",
    "ExportArguments",
    "ImageInput",
    "RegionArguments",
    "SavedConcept",
    "ServedAudit",
]
