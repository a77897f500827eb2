"""The base of a long task's options.

Each field is a flag of the task's command, a field of its route's body, and a keyword of its client
call. Its description is the help text of all three, so write it in whole sentences. A field that
holds a `Path` names an input, which a server reads only under its image roots.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator

from tokencx_core.errors import InvalidOption, option
from tokencx_core.storage.buckets import as_path, local_path

Seed = Annotated[int, Field(ge=0, le=2**32 - 1, description="Use this random seed.")]


@dataclass(frozen=True)
class Flag:
    """Says how a field appears on the command line, where its name and type do not.

    Attributes:
        name: The flag, such as `--concept`.
        alias: Another flag that means the same.
        metavar: What `--help` shows in place of the value.
        help: A help text that replaces the field's description.
        type: The type that the command line parses, if the field's validator converts it.
        hidden: The field has no flag of its own.
        local: The field exists only on the command line and in Python, as an output path does.
    """

    name: str | None = None
    alias: str | None = None
    metavar: str | None = None
    help: str | None = None
    type: Any = None
    hidden: bool = False
    local: bool = False


class TaskOptions(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> Self:
        """Validate what a user gave, and raise `InvalidOption` for the first fault."""
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            first = error.errors()[0]
        cause = first["msg"].removeprefix("Value error, ")
        if not first["loc"]:
            raise InvalidOption(cause)
        name = str(first["loc"][0])[:80]
        if first["type"] == "extra_forbidden":
            near = get_close_matches(name, cls.model_fields, n=1)
            known = ", ".join(map(option, near or cls.model_fields))
            advice = f"did you mean {known}?" if near else f"use {known}."
            raise InvalidOption(f"There is no option {option(name)}; {advice}")
        if first["type"] == "missing":
            raise InvalidOption(f"The option {option(name)} is required.")
        if first["type"].startswith(("greater", "less")) and (limits := cls.limits_of(name)):
            raise InvalidOption(f"The option {option(name)} is {first['input']!r}; use {limits}.")
        raise InvalidOption(f"The option {option(name)} is not valid: {cause}.")

    @classmethod
    def flag_of(cls, name: str) -> Flag:
        marks = cls.model_fields[name].metadata
        return next((mark for mark in marks if isinstance(mark, Flag)), Flag())

    @classmethod
    def local_fields(cls) -> set[str]:
        """Return the names of the fields that a server does not take."""
        return {name for name in cls.model_fields if cls.flag_of(name).local}

    @classmethod
    def limits_of(cls, name: str) -> str:
        """Return a number's limits in words, such as "1 to 128"."""
        limits = {
            key: getattr(mark, key)
            for mark in cls.model_fields[name].metadata
            for key in ("ge", "gt", "le", "lt")
            if hasattr(mark, key)
        }
        if limits.keys() == {"ge", "le"}:
            return f"{limits['ge']} to {limits['le']}"
        words = {"ge": "{} or more", "gt": "more than {}", "le": "{} or less", "lt": "less than {}"}
        return ", and ".join(words[key].format(value) for key, value in limits.items())

    def with_paths(self, convert: Callable[[Path], Path]) -> Self:
        """Return a copy in which every path, also in a list or a mapping, has been converted."""
        return self.model_copy(update={name: _converted(value, convert) for name, value in self})

    @field_validator("*", mode="wrap")
    @classmethod
    def _check_paths(cls, given: Any, validate: Callable[[Any], Any], info: ValidationInfo) -> Any:
        """An input may be a URL, and an output may not.

        An empty text would stand for the current folder, or for a whole image root.
        """
        value = validate(given)
        if isinstance(value, Path) and given == "":
            raise ValueError("the path is empty")
        name = info.field_name or ""
        return _converted(value, partial(local_path, name) if cls.flag_of(name).local else as_path)


def _converted(value: Any, convert: Callable[[Path], Path]) -> Any:
    if isinstance(value, dict):
        return {key: _converted(item, convert) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_converted(item, convert) for item in value)
    return convert(value) if isinstance(value, Path) else value
