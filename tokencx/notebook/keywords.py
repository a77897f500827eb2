"""Checks the keywords that describe a model, and shows forwarded keywords in signatures."""

import inspect
import textwrap
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from functools import cache
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import numpy as np
from pydantic import Field, ValidationInfo, field_validator

from tokencx_core.catalog import Activation
from tokencx_core.datasets.class_names import listed_labels, read_labels
from tokencx_core.errors import InvalidOption
from tokencx_core.schemas.task import TaskOptions

Method = TypeVar("Method", bound=Callable[..., Any])
Resample = Literal["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"]

_Side = Annotated[int, Field(ge=8, le=2048)]


class ModelKeywords(TaskOptions):
    """The keywords of `Explainer`, whose docstring describes them."""

    labels: tuple[str, ...] | None = None
    transform: Callable[..., Any] | None = None
    input_size: tuple[_Side, _Side] | None = None
    mean: tuple[float, float, float] | None = None
    std: tuple[float, float, float] | None = None
    crop: float | None = Field(None, ge=0, le=1)
    resample: Resample | None = None
    bit_depth: int | None = Field(None, ge=8, le=16)
    preprocessed: bool | None = None
    activation: Activation | None = None
    output: Callable[..., Any] | None = None
    block: int | None = None

    @field_validator("input_size", "mean", "std", mode="before")
    @classmethod
    def _one_for_all(cls, value: Any, info: ValidationInfo) -> Any:
        if value is None:
            return None
        values = np.ravel(value.tolist() if hasattr(value, "tolist") else value).tolist()
        count = 2 if info.field_name == "input_size" else 3
        return values * count if len(values) == 1 else values

    @field_validator("mean", "std")
    @classmethod
    def _on_the_unit_scale(cls, values: Any, info: ValidationInfo) -> Any:
        if values and max(map(abs, values)) > 1:
            raise ValueError("it is for pixels from 0 to 1, so divide the mean and the std by 255")
        if values and info.field_name == "std" and min(values) <= 0:
            raise ValueError("it must be above 0")
        return values

    @field_validator("labels", mode="before")
    @classmethod
    def _listed(cls, value: Any) -> Any:
        if value is None:
            return None
        if isinstance(value, str | PathLike):
            return read_labels(Path(value).expanduser())
        try:
            return listed_labels(dict(value) if isinstance(value, Mapping) else [*map(str, value)])
        except (KeyError, TypeError):
            raise ValueError("give a list, or one label for each index from 0") from None


def taking(options: type[TaskOptions], *hidden: str) -> Callable[[Method], Method]:
    """Show a task's options in a method's signature and docstring, in place of `**options`.

    The docstring must end with its `Args`. The options are declared once, in `options`, so the
    method cannot fall behind the task's command and route.
    """

    def decorate(method: Method) -> Method:
        signature = inspect.signature(method)
        own = [each for each in signature.parameters.values() if each.kind != each.VAR_KEYWORD]
        lines = [inspect.cleandoc(method.__doc__ or "")]
        for name, field in options.model_fields.items():
            if name not in signature.parameters and name not in hidden:
                default = inspect.Parameter.empty if field.is_required() else field.default
                kind = inspect.Parameter.KEYWORD_ONLY
                own.append(
                    inspect.Parameter(name, kind, default=default, annotation=field.annotation)
                )
                text = f"    {name}: {field.description}"
                lines.append(textwrap.fill(text, 96, subsequent_indent=" " * 8))
        method.__signature__ = signature.replace(parameters=own)  # type: ignore[attr-defined]
        method.__doc__ = "\n".join(lines)
        return method

    return decorate


def forwarding(*callees: Callable[..., Any]) -> Callable[[Method], Method]:
    """Show the keywords of the callees, and their `Args`, in place of a function's `**keywords`."""

    def decorate(function: Method) -> Method:
        signature = inspect.signature(function)
        own = [each for each in signature.parameters.values() if each.kind != each.VAR_KEYWORD]
        own += [each for callee in callees for each in _keywords_of(callee).values()]
        described = (inspect.cleandoc(each.__doc__ or "").partition("Args:")[2] for each in callees)
        function.__signature__ = signature.replace(parameters=own)  # type: ignore[attr-defined]
        function.__doc__ = (
            inspect.cleandoc(function.__doc__ or "") + "\n\nArgs:" + "".join(described)
        )
        return function

    return decorate


def split_keywords(given: Mapping[str, Any], *callees: Callable[..., Any]) -> list[dict[str, Any]]:
    """Return the keywords that each callee takes. One that none takes is refused."""
    known = [name for callee in callees for name in _keywords_of(callee)]
    if unknown := next((name for name in given if name not in known), None):
        near = get_close_matches(unknown, known, n=1)
        cure = f"did you mean {near[0]!r}?" if near else f"use {', '.join(known)}."
        raise InvalidOption(f"There is no keyword {unknown!r}; {cure}")
    return [{k: v for k, v in given.items() if k in _keywords_of(callee)} for callee in callees]


@cache
def _keywords_of(callee: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(callee).parameters
    return {name: each for name, each in parameters.items() if each.kind == each.KEYWORD_ONLY}
