"""Release gates: the options that set them on an audit or a comparison, and their outcomes."""

from collections.abc import Collection
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field

from tokencx_core.schemas.task import Flag

Condition = Literal["shortcut", "possible", "drift", "regression"]


def _split(given: Any) -> Any:
    """Accept one text, and several conditions in one text: "shortcut,drift"."""
    texts = [given] if isinstance(given, str) else given
    if isinstance(texts, Collection) and all(isinstance(text, str) for text in texts):
        return [*dict.fromkeys(part.strip() for text in texts for part in text.split(","))]
    return given


FailOn = Annotated[tuple[Condition, ...], BeforeValidator(_split), Flag(metavar="CONDITION")]
MinGroupAccuracy = Annotated[
    float | None,
    Field(
        ge=0,
        le=1,
        description="Fail the gate if the accuracy on a class, or on a group within a class, is "
        "below this share, such as 0.7.",
    ),
]


class Gate(BaseModel):
    """The outcome of one gate. A gate that the photos cannot decide does not pass."""

    name: Condition | Literal["min_group_accuracy"]
    passed: bool
    reason: str
