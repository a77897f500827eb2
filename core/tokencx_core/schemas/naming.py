"""The options of the task that suggests names for a bank's concepts."""

from pydantic import Field

from tokencx_core.schemas.task import TaskOptions


class NamingOptions(TaskOptions):
    bank: str | None = Field(None, description="Use this bank instead of the model's active one.")
    words: list[str] | None = Field(
        None,
        description="Also offer these candidate names, such as `a scratch`. By default, those "
        "of the previous run are kept.",
    )
    again: bool = Field(False, description="Embed the exemplars' pictures again.")
