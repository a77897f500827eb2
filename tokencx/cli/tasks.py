"""Makes a long task's command from its entry in the table of kinds."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import typer

from tokencx.cli.precision import Precision
from tokencx.cli.terminal import Device, Home, reporting
from tokencx_core.errors import InvalidOption, TokencxError, error_with, spell
from tokencx_core.jobs.kinds import KINDS, REPORT_FILE, TaskKind
from tokencx_core.outputs import output_folder
from tokencx_core.schemas.gates import Gate
from tokencx_core.schemas.task import TaskOptions
from tokencx_core.storage.buckets import as_path
from tokencx_core.text import one_line

GATE_FAILED = 3  # the exit code of a task that ran well, and whose result fails a gate
_REQUIRED = inspect.Parameter.empty


@dataclass(frozen=True)
class Asked:
    """What the command was given."""

    model: str
    options: Any  # of the kind's own class
    out: Path | None

    @property
    def report(self) -> str:
        """The path of the report in the output folder."""
        return str((self.out or Path()) / REPORT_FILE)


# Prints a task's result. It may return an exit code, such as `GATE_FAILED`.
Show = Callable[[Any, Asked], int | None]


def conclude(lines: Sequence[str], gates: Sequence[Gate], asked: Asked) -> int | None:
    """Print a result, its gates and the report's path, and return the exit code."""
    outcomes = (f"Gate {g.name}: {'passed' if g.passed else 'FAILED'}. {g.reason}" for g in gates)
    for line in (*lines, *[""] * bool(gates), *outcomes, "", asked.report):
        typer.echo(one_line(line))
    return None if all(gate.passed for gate in gates) else GATE_FAILED


def task_command(name: str) -> Callable[[Show], Callable[..., None]]:
    """Turn the function that prints a task's result into the task's whole command.

    The function's name and docstring become those of the command.
    """
    kind = KINDS[name]
    defaults = dict(_defaults(kind))
    flags = {name: flag for name in kind.options.model_fields if (flag := _own_flag(kind, name))}

    def decorate(show: Show) -> Callable[..., None]:
        def command(**given: Any) -> None:
            try:
                code = _run(kind, given, defaults, show)
            except TokencxError as error:
                raise error_with(error.code, spell(error.message, "cli", flags)) from error
            if code:
                raise typer.Exit(code)

        command.__name__, command.__doc__ = show.__name__, show.__doc__
        parameters = list(_parameters(kind, defaults))
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {each.name: each.annotation for each in parameters}
        return command

    return decorate


def _run(
    kind: TaskKind, given: dict[str, Any], defaults: Mapping[str, Any], show: Show
) -> int | None:
    from tokencx_core.settings import load_settings

    settings = load_settings(**{name: given[name] for name in ("precision", "device", "home")})
    chosen = {name: given[name] for name in defaults if given[name] != defaults[name]}
    model, out, photos = given["model"], given.get("out"), given["source"]
    if kind.second_model:
        if len(model) != 2:
            raise InvalidOption("Give --model twice, once for each model.")
        model, chosen[kind.second_model] = model
    options = kind.options.parse(chosen)

    from tokencx_worker.serving.jobs.launch import Launch, launch

    guard = output_folder(out, kind.name, kind.files) if out else nullcontext()
    with guard, reporting() as progress:
        sources = list(map(as_path, photos if isinstance(photos, list) else [photos]))
        result = launch(kind, Launch(settings, model, sources, out, progress), options)
    return show(result, Asked(model, options, out))


def _defaults(kind: TaskKind) -> Iterator[tuple[str, Any]]:
    """Yield the name and the default of each option that has a flag."""
    for name, field in kind.options.model_fields.items():
        if field.is_required() and name != kind.second_model:
            yield name, _REQUIRED
        elif not kind.options.flag_of(name).hidden and name != kind.second_model:
            default = field.get_default(call_default_factory=True)
            yield name, None if default in ([], (), {}) else default


def _parameters(kind: TaskKind, defaults: Mapping[str, Any]) -> Iterator[inspect.Parameter]:
    def parameter(name: str, annotation: Any, default: Any = _REQUIRED) -> inspect.Parameter:
        return inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, annotation=annotation, default=default
        )

    if kind.photos_field == "folder":
        text = f"{kind.photos_help} Several folders or tables make one dataset."
        photos: Any = Annotated[list[Path], typer.Argument(metavar="PHOTOS", help=text)]
    else:
        photos = Annotated[Path, typer.Option(f"--{kind.photos_field}", help=kind.photos_help)]
    yield parameter("source", photos)
    models = list[str] if kind.second_model else str
    yield parameter("model", Annotated[models, typer.Option(help=kind.model_help)])
    if kind.files:
        text = f"Write {kind.files[1]} and {kind.files[0]} into this folder."
        out = Annotated[Path | None, typer.Option(help=text)]
        yield parameter("out", out, _REQUIRED if kind.needs_out else None)
    for name, default in sorted(defaults.items(), key=lambda item: item[1] is not _REQUIRED):
        yield parameter(name, _annotation(kind.options, name, default), default)
    for name, annotation in (("precision", Precision), ("device", Device), ("home", Home)):
        yield parameter(name, annotation, None)


def _own_flag(kind: TaskKind, name: str) -> str | None:
    return "--model" if name == kind.second_model else kind.options.flag_of(name).name


def _annotation(options: type[TaskOptions], name: str, default: Any) -> Any:
    field, flag = options.model_fields[name], options.flag_of(name)
    parsed, dashed = flag.type or _parsed_type(field.annotation), name.replace("_", "-")
    has_negation = parsed is bool and default is not False
    first = flag.name or (f"--{dashed}/--no-{dashed}" if has_negation else f"--{dashed}")
    shown = typer.Option(
        first,
        *filter(None, [flag.alias]),
        help=flag.help or field.description,
        metavar=flag.metavar,
        show_default=default not in (None, _REQUIRED) and default is not False,
    )
    return Annotated[parsed | None, shown]


def _parsed_type(annotation: Any) -> Any:
    """Return the type that the command line parses for a field of this type."""
    origin, inner = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType):
        choices = [choice for choice in inner if choice is not NoneType]
        return _parsed_type(choices[0]) if len(choices) == 1 else str
    if origin in (list, tuple):  # typer takes no list of literals, so the options check those
        return list[str if get_origin(inner[0]) is Literal else inner[0]]  # type: ignore[misc]
    return _parsed_type(inner[0]) if origin is Annotated else annotation
