"""Puts options that are declared elsewhere into a public function's signature and docstring."""

import inspect
import re
import textwrap
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from functools import cache
from typing import Any, TypeVar, get_args

from pydantic import BaseModel

from tokencx_core.errors import InvalidOption

Method = TypeVar("Method", bound=Callable[..., Any])
Class = TypeVar("Class", bound=type)


def taking(options: type[BaseModel], *hidden: str) -> Callable[[Method], Method]:
    """Show a schema's fields in a method's signature and docstring, in place of `**options`.

    The docstring must end with its `Args`, and a field that it lists keeps that description. The
    options are declared once, so the method cannot fall behind the command and the route.
    """

    def decorate(method: Method) -> Method:
        signature = inspect.signature(method)
        *own, rest = signature.parameters.values()
        unpacked = get_args(rest.annotation)  # of `Unpack[SomeTypedDict]`
        types = unpacked[0].__annotations__ if unpacked else {}
        lines = [inspect.cleandoc(method.__doc__ or "")]
        for name, field in options.model_fields.items():
            if name in signature.parameters or name in hidden:
                continue
            default = rest.empty if field.is_required() else field.default
            kind = types.get(name, field.annotation)
            own.append(inspect.Parameter(name, rest.KEYWORD_ONLY, default=default, annotation=kind))
            if not re.search(rf"^    {name}: ", lines[0], re.MULTILINE):
                text = f"    {name}: {field.description}"
                lines += textwrap.wrap(text, 96, subsequent_indent=" " * 8, break_on_hyphens=False)
        method.__signature__ = signature.replace(parameters=own)  # type: ignore[attr-defined]
        method.__doc__ = "\n".join(lines)
        return method

    return decorate


def documented_like(model: type) -> Callable[[Class], Class]:
    """Give a class's undocumented methods the docstrings and parameters of another class's."""

    def decorate(twin: Class) -> Class:
        for name, method in vars(twin).items():
            if name[0] != "_" and not method.__doc__:
                original = getattr(model, name)
                parameters = [*inspect.signature(original).parameters.values()]
                method.__signature__ = inspect.signature(method).replace(parameters=parameters)
                method.__doc__ = original.__doc__
        return twin

    return decorate


def forwarding(*callees: Callable[..., Any]) -> Callable[[Method], Method]:
    """Show the keywords of the callees, and their `Args`, in place of a function's `**keywords`."""

    def decorate(function: Method) -> Method:
        signature = inspect.signature(function)
        own = [each for each in signature.parameters.values() if each.kind != each.VAR_KEYWORD]
        own += [each for callee in callees for each in _keywords_of(callee).values()]
        described = (inspect.cleandoc(each.__doc__ or "").partition("Args:")[2] for each in callees)
        function.__signature__ = signature.replace(parameters=own)  # type: ignore[attr-defined]
        items = re.split(r"\n(?=    \w+: )", "".join(described))[1:]
        names = [each.name for each in own]
        items.sort(key=lambda item: names.index(item.partition(":")[0].strip()))
        function.__doc__ = "\n".join([inspect.cleandoc(function.__doc__ or ""), "\nArgs:", *items])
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
