"""All that a program can be written against, as data: routes, commands, settings and names.

`write_examples.py` stored it for the release, and `test_surface.py` compares today's with that.
"""

import dataclasses
import dis
import enum
import importlib
import importlib.util
import inspect
import json
import pkgutil
import symtable
import sys
import typing
from pathlib import Path
from unittest import mock

import typer
from pydantic import BaseModel
from pydantic_settings import BaseSettings

import tokencx.cli
from tokencx_api.openapi import document

MODULES = [
    "tokencx",
    "tokencx.client",
    "tokencx.adapters.*",
    "tokencx_bank_store",
    "tokencx_core.errors",
    "tokencx_core.catalog",
    "tokencx_core.settings",
    "tokencx_core.images",
    "tokencx_core.regions",
    "tokencx_core.tasks",
    "tokencx_core.methods",
    "tokencx_core.recipes",
    "tokencx_core.jobs",
    "tokencx_worker.engine.*",
    "tokencx_api.formats.*",
    "tokencx_api.openapi",
    "tokencx_api.label_studio",
]
SINGLE_NAMES = {"tokencx_worker.building.job": ["run"]}
LIMITS = {
    "minimum": min,
    "exclusiveMinimum": min,
    "minLength": min,
    "minItems": min,
    "maximum": max,
    "exclusiveMaximum": max,
    "maxLength": max,
    "maxItems": max,
}


def routes():
    """For each route, what it takes and what it gives: a flat table of fields."""
    described = json.loads(document())

    def fields(table, place, schema, required, within=()):
        entry = table.setdefault(place, {"types": []} | ({"required": True} if required else {}))
        if (name := schema.get("$ref", "").rpartition("/")[2]) and name not in within:
            target = described["components"]["schemas"][name]
            fields(table, place, target, required, (*within, name))
        entry |= {key: schema[key] for key in ("default", *LIMITS) if key in schema}
        if "type" in schema:
            entry["types"] = sorted({*entry["types"], schema["type"]})
        if values := schema.get("enum", [schema["const"]] if "const" in schema else []):
            entry["values"] = entry.get("values", []) + values
        for choice in (*schema.get("anyOf", ()), *schema.get("oneOf", ())):
            fields(table, place, choice, required, within)
        for key, mark in (("items", "[]"), ("additionalProperties", "{}")):
            if schema.get(key) and isinstance(schema[key], dict):
                fields(table, place + mark, schema[key], False, within)
        for name, part in schema.get("properties", {}).items():
            fields(table, f"{place}.{name}", part, name in schema.get("required", ()), within)

    found = {}
    for path, methods in described["paths"].items():
        for method, route in methods.items():
            takes, gives = {}, {}
            for each in route.get("parameters", ()):
                fields(takes, f"{each['in']} {each['name']}", each["schema"], each.get("required"))
            body = route.get("requestBody", {})
            for kind, content in body.get("content", {}).items():
                fields(takes, f"{kind} ", content.get("schema", {}), body.get("required"))
            for status, response in route["responses"].items():
                gives[status] = {"types": []}
                for kind, content in response.get("content", {}).items():
                    fields(gives, f"{status} {kind} ", content.get("schema", {}), False)
            found[f"{method.upper()} {path}"] = {"takes": takes, "gives": gives}
    return found


def commands(command=None, name="tokencx"):
    """For each command, its arguments by position and its flags by each spelling."""
    command = command or typer.main.get_command(tokencx.cli.app)
    takes, position = {}, 0
    for each in command.params:
        entry = {"required": True} if each.required else {"default": _shown(each.default)}
        entry |= {"switch": getattr(each, "is_flag", False), "repeats": each.multiple}
        entry |= {"words": each.nargs, "values": _choices(each.type_descriptor.annotation)}
        for key, bound in (("minimum", "min"), ("maximum", "max")):
            entry[key] = getattr(each, bound, None)
        spellings = [*each.opts, *each.secondary_opts]
        if each.param_type_name == "argument":
            position += 1
            spellings = [f"argument {position}"]
        kept = {k: v for k, v in entry.items() if v is not None and v is not False and v != []}
        takes |= dict.fromkeys(spellings, kept)
    found = {name: takes}
    for word, below in getattr(command, "commands", {}).items():
        found |= commands(below, f"{name} {word}")
    return found


def _choices(kind):
    if isinstance(kind, enum.EnumType):
        return [each.value for each in kind]
    parts = typing.get_args(kind)
    is_literal = typing.get_origin(kind) is typing.Literal
    return list(parts) if is_literal else [word for part in parts for word in _choices(part)]


def variables():
    """The environment variables of every class of settings that the API loads."""

    def below(kind):
        return [each for child in kind.__subclasses__() for each in (child, *below(child))]

    return sorted(
        {
            f"{kind.model_config['env_prefix']}{field}".upper()
            for kind in below(BaseSettings)
            if kind.__module__.startswith("tokencx")
            for field in kind.model_fields
        }
    )


def names():
    """For each module, what its `__all__` offers, or else the public names that it defines."""
    offered = dict(SINGLE_NAMES)
    for pattern in MODULES:
        top = load(pattern.removesuffix(".*"))
        below = pkgutil.walk_packages(top.__path__, pattern[:-1]) if "*" in pattern else ()
        for module in (top, *(load(each.name) for each in below)):
            symbols = symtable.symtable(Path(module.__file__).read_text("utf-8"), "", "exec")
            own = [each.get_name() for each in symbols.get_symbols() if each.is_assigned()]
            offered[module.__name__] = getattr(module, "__all__", own)
    return {
        module: {
            name: describe(getattr(load(module), name))
            for name in listed
            if not name.startswith("_")
        }
        for module, listed in offered.items()
    }


def load(module):
    if module != "tokencx.adapters.fiftyone":
        return importlib.import_module(module)
    # FiftyOne is too large for the usual tests, and a signature needs nothing of it.
    spec = importlib.util.find_spec(module)
    loaded, before = importlib.util.module_from_spec(spec), sys.modules.get("fiftyone")
    sys.modules["fiftyone"] = mock.MagicMock()
    try:
        spec.loader.exec_module(loaded)
    finally:
        del sys.modules["fiftyone"]
        sys.modules.update({"fiftyone": before} if before else {})
    return loaded


def describe(value):
    """A function's arguments, a class's members, a table's keys or a `Literal`'s words."""
    if typing.get_origin(value) is typing.Literal:
        return {"values": list(typing.get_args(value))}
    if isinstance(value, dict):
        return {"values": [key for key in value if isinstance(key, str)]}
    if typing.is_typeddict(value):
        return {"values": list(value.__annotations__)}
    if inspect.isclass(value) and not typing.get_origin(value):
        return _class(value) if value.__module__.startswith("tokencx") else {}
    return _function(value) if inspect.isroutine(value) and callable(value) else {}


def _class(kind):
    members, own = {}, [base for base in kind.__mro__ if base.__module__.startswith("tokencx")]
    for base in own:
        if inspect.isfunction(start := vars(base).get("__init__")):
            stores = (step for step in dis.get_instructions(start) if step.opname == "STORE_ATTR")
            members |= {step.argval: {} for step in stores}
        members |= {name: {} for name in inspect.get_annotations(base)}
    for name in {name for base in own for name in vars(base)}:
        value = getattr(kind, name, None)
        members[name] = _function(value) if inspect.isroutine(value) and callable(value) else {}
        if issubclass(kind, Exception) and name in ("code", "status"):
            members[name] = {"values": [value]}
    special = ("call", "enter", "exit", "aenter", "aexit", "iter", "len", "getitem", "contains")
    public = {
        name: members[name]
        for name in sorted(members)
        if not name.startswith(("_", "model_config", "model_post_init"))
        or name in [f"__{word}__" for word in special]
    }
    found = {"members": public}
    if issubclass(kind, Exception):
        found["values"] = [base.__name__ for base in own]  # what catches it
    if issubclass(kind, BaseModel):
        found["arguments"] = [
            f"keyword {name}" + ("" if field.is_required() else f"={_shown(field.default)}")
            for name, field in kind.model_fields.items()
        ]
    elif not getattr(kind, "_is_protocol", False) and any(
        "__init__" in vars(base) or "__new__" in vars(base) for base in own
    ):
        found |= _function(kind)
    return found


def _function(function):
    """Each argument as its kind, its name and its default: "either seed=0"."""
    kinds = "position", "either", "positions", "keyword", "keywords"
    arguments = []
    for each in inspect.signature(function).parameters.values():
        default = "" if each.default is each.empty else f"={_shown(each.default)}"
        if typing.get_origin(each.annotation) is typing.Unpack:
            keys = typing.get_args(each.annotation)[0].__annotations__
            arguments += [f"keyword {key}=" for key in keys]
        name = "" if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) else each.name
        arguments.append(f"{kinds[each.kind]} {name}{default}".strip())
    is_async = inspect.iscoroutinefunction(function)
    return {"arguments": arguments} | ({"awaited": True} if is_async else {})


def _shown(value):
    """A default, as text that is the same on every machine."""
    value = getattr(value, "value", value)
    if value is None or isinstance(value, bool | int | float | str | tuple | list | dict):
        return repr(value)
    return "..." if callable(value) or dataclasses.is_dataclass(value) else type(value).__name__
