"""The options of the task that suggests names for a bank's concepts."""

from pydantic import Field

from tokencx_core.schemas.task import TaskOptions


class NamingOptions(TaskOptions):
    bank: str | None = Field(None, description="Use this bank instead of the model's active one.")
    words: list[str] | None = Field(
        None,
        description="Offer these names too, such as `a scratch`. By default, earlier ones stay.",
    )
    again: bool = Field(False, description="Look at the exemplars' pictures anew.")
