"""`tokencx banks`: list, pull, verify, activate and import."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tokencx.cli.terminal import Home, print_table, say
from tokencx_core.errors import InvalidBank, InvalidOption, InvalidSetting, UnknownBank

if TYPE_CHECKING:
    from tokencx_bank_store import Bank, BankStore
    from tokencx_core.catalog import ModelSpec

app = typer.Typer(help="List, fetch, check, switch, build and name banks.", no_args_is_help=True)

Model = Annotated[
    str | None,
    typer.Option(
        "--model", help="The bank belongs to this model. Name it only where that is ambiguous."
    ),
]


@app.command("list")
def list_banks(
    model: Annotated[str | None, typer.Option(help="Take only this model's banks.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print every field as JSON.")] = False,
    home: Home = None,
) -> None:
    """Show the banks, and which one is active for each model."""
    store, specs = _store_and_models(model, home)
    rows = [_describe(store, spec, name) for spec in specs for name in store.names(spec.name)]
    if as_json:
        typer.echo(json.dumps({"banks": rows}, indent=2))
    elif rows:
        _print_table(rows)
    else:
        typer.echo(
            "No banks yet; get one with `tokencx banks pull`, `import` or `build`.", err=True
        )


@app.command()
def pull(
    model: Annotated[
        str | None,
        typer.Option(help="Fetch only this model's bank, and not all that are published."),
    ] = None,
    home: Home = None,
) -> None:
    """Fetch the published banks, and activate them where no bank is active."""
    import tokencx_bank_store

    store, specs = _store_and_models(model, home)
    for spec in specs:
        if model or spec.published_id:
            _report(store, tokencx_bank_store.pull(store, spec, progress=True))


@app.command()
def verify(
    name: Annotated[str | None, typer.Argument(help="Check only the bank of this name.")] = None,
    model: Annotated[str | None, typer.Option(help="Take only this model's banks.")] = None,
    home: Home = None,
) -> None:
    """Check banks against their checksums and their model."""
    faults: list[str] = []
    store, specs = _store_and_models(model, home, say if name else faults.append)
    if name is None:
        banks = [(spec, each) for spec in specs for each in store.names(spec.name)]
    else:
        banks = [(spec, name) for spec in _owners(store, specs, name)]
    if not banks:
        raise UnknownBank("There is no bank to verify; see `tokencx banks --help` to get one.")
    for spec, each in banks:
        try:
            store.verify(spec, each)
            typer.echo(f"{spec.name}/{each}: ok")
        except InvalidBank as error:
            faults.append(error.detail)
    if faults:
        raise InvalidBank(" ".join(faults))


@app.command()
def activate(
    name: Annotated[str, typer.Argument(help="Activate the bank of this name.")],
    model: Model = None,
    home: Home = None,
) -> None:
    """Make a bank the one that answers. Running servers follow without a restart."""
    spec = owner_of(name, model, home)
    store, _ = _store_and_models(spec.name, home)
    store.activate(spec, name)
    _report(store, store.open(spec, name))


@app.command("import")
def import_folder(
    folder: Annotated[
        Path, typer.Argument(help="This folder holds a bank, or a copy of the published dataset.")
    ],
    model: Model = None,
    name: Annotated[str, typer.Option(help="Store the bank under this name.")] = "imported",
    activate: Annotated[
        bool, typer.Option("--activate", help="Activate the bank even if another one is active.")
    ] = False,
    home: Home = None,
) -> None:
    """Copy banks from a folder, and activate them where no bank is active."""
    from tokencx_bank_store import import_bank, models_in

    models = [model] if model else models_in(folder)
    if not models:
        raise InvalidOption(f"{folder} does not say which model it is for; name it with --model.")
    for each in models:
        store, (spec,) = _store_and_models(each, home)
        bank = import_bank(store, spec, folder, name)
        if activate or store.active(spec.name) is None:
            store.activate(spec, name)
        _report(store, bank)


def owner_of(bank: str, model: str | None, home: Path | None) -> "ModelSpec":
    spec, *others = owners = _owners(*_store_and_models(model, home), bank)
    if others:
        listed = " and ".join(owner.name for owner in owners)
        raise InvalidOption(f"{listed} each have a bank {bank!r}; choose one with --model.")
    return spec


def _store_and_models(
    model: str | None, home: Path | None, on_damaged: Callable[[str], None] = say
) -> tuple["BankStore", list["ModelSpec"]]:
    """The named model, or all that can be read."""
    from tokencx_bank_store import BankStore
    from tokencx_core.catalog import find_model, model_names
    from tokencx_core.settings import load_settings

    home, specs = load_settings(home=home).home, []
    for name in [model] if model else model_names(home):
        try:
            specs.append(find_model(home, name))
        except InvalidSetting as error:
            if model:
                raise
            on_damaged(error.detail)
    return BankStore(home), specs


def _owners(store: "BankStore", specs: list["ModelSpec"], name: str) -> list["ModelSpec"]:
    if owners := [spec for spec in specs if name in store.names(spec.name)]:
        return owners
    scope = f" for {specs[0].name}" if len(specs) == 1 else ""
    raise UnknownBank(f"There is no bank {name[:80]!r}{scope}; see `tokencx banks list`.")


def _describe(store: "BankStore", spec: "ModelSpec", name: str) -> dict[str, Any]:
    row = {"model": spec.name, "name": name, "active": store.active(spec.name) == name}
    try:
        bank = store.open(spec, name)
    except InvalidBank as error:
        return row | {"error": error.detail}
    facts = {"classes": len(bank.class_ids), "for_all": bank.for_all, "sha256": bank.sha256}
    return row | facts | bank.config.model_dump()


def _print_table(rows: list[dict[str, Any]]) -> None:
    columns = ("model", "name", "active", "classes", "rank", "block", "kind", "recipe")
    lines = []
    for row in rows:
        shown = {"recipe": "(unusable)"} | row | {"active": "yes" if row["active"] else "no"}
        shown |= {"classes": "all"} if row.get("for_all") else {}
        lines.append([str(shown.get(column, "-")) for column in columns])
    print_table([column.upper() for column in columns], lines)
    for row in rows:
        if "error" in row:
            typer.echo(row["error"], err=True)


def _report(store: "BankStore", bank: "Bank") -> None:
    state = "active" if store.active(bank.model) == bank.name else "not active"
    typer.echo(f"{bank.model}/{bank.name}: {coverage(bank)}, rank {bank.rank}, {state}")


def coverage(bank: "Bank") -> str:
    if bank.for_all:
        return "one bank for all photos"
    return "1 class" if len(bank.class_ids) == 1 else f"{len(bank.class_ids)} classes"
