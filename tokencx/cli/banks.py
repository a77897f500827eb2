"""`tokencx banks`: list, pull, verify, activate, export and import."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tokencx.cli.terminal import Home, print_table, say
from tokencx_core.errors import InvalidBank, InvalidOption, InvalidSetting, UnknownBank
from tokencx_core.storage.buckets import as_path

if TYPE_CHECKING:
    from tokencx_bank_store import Bank, BankStore
    from tokencx_bank_store.exporting import Imported
    from tokencx_core.catalog import ModelSpec

app = typer.Typer(help="List, fetch, check, switch, build and name banks.", no_args_is_help=True)

Model = Annotated[
    str | None,
    typer.Option(
        "--model", help="The bank belongs to this model. Name it only where that is ambiguous."
    ),
]
ExportFolder = Annotated[
    Path, typer.Argument(help="Write into this new folder, or a URL such as s3://bucket/folder.")
]
Crops = Annotated[
    bool, typer.Option("--crops", help="Include the exemplars' pictures, which show your photos.")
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
    """Make a bank its model's default. Running servers use it at once."""
    spec = owner_of(name, model, home)
    store, _ = _store_and_models(spec.name, home)
    store.activate(spec, name)
    _report(store, store.open(spec, name))


@app.command()
def export(
    name: Annotated[str, typer.Argument(help="Export the bank of this name.")],
    folder: ExportFolder,
    model: Model = None,
    crops: Crops = False,
    home: Home = None,
) -> None:
    """Copy a bank, with its concepts' names, to a folder or a bucket."""
    from tokencx_bank_store.exporting import export_bank

    spec, folder = owner_of(name, model, home), as_path(folder)
    store, _ = _store_and_models(spec.name, home)
    count = export_bank(store, spec, name, folder, crops=crops)
    _report_export(f"{spec.name}/{name}", folder, count, crops)


@app.command("import")
def import_folder(
    folder: Annotated[
        Path,
        typer.Argument(
            help="This folder or URL holds an export, a bank, or a copy of the published dataset."
        ),
    ],
    model: Model = None,
    name: Annotated[
        str | None,
        typer.Option(
            help="Store the bank under this name.", show_default="an export's own, else imported"
        ),
    ] = None,
    activate: Annotated[
        bool, typer.Option("--activate", help="Activate the bank even if another one is active.")
    ] = False,
    home: Home = None,
) -> None:
    """Copy banks from a folder or a bucket, and activate them where no bank is active."""
    from tokencx_bank_store import import_bank, models_in
    from tokencx_bank_store.export_folders import read_manifest
    from tokencx_bank_store.exporting import import_exported_bank
    from tokencx_bank_store.importing import on_disk
    from tokencx_core.settings import load_settings

    def finish(store: "BankStore", spec: "ModelSpec", bank: "Bank") -> None:
        if activate or store.active(spec.name) is None:
            store.activate(spec, bank.name)
        _report(store, bank)

    if manifest := read_manifest(folder := as_path(folder)):
        if manifest.kind == "model":
            raise InvalidOption(f"{folder} holds a model; use `tokencx models import`.")
        store, (spec,) = _store_and_models(model or manifest.model, home)
        done = import_exported_bank(store, spec, folder, manifest, name)
        finish(store, spec, done.banks[0])
        _report_kept_names(done)
        return
    with on_disk(folder, load_settings(home=home).home) as copy:
        if not (models := [model] if model else models_in(copy)):
            raise InvalidOption(
                f"{folder} does not say which model it is for; name it with --model."
            )
        for each in models:
            store, (spec,) = _store_and_models(each, home)
            finish(store, spec, import_bank(store, spec, copy, name or "imported"))


def export_model(
    name: Annotated[str, typer.Argument(help="Export the model of this name.")],
    folder: ExportFolder,
    crops: Crops = False,
    home: Home = None,
) -> None:
    """Copy a model, with its banks, names and saved concepts, to a folder or a bucket."""
    from tokencx_bank_store import exporting

    store, (spec,) = _store_and_models(name, home)
    count = exporting.export_model(store, spec, folder := as_path(folder), crops=crops)
    _report_export(name, folder, count, crops)


def import_model(
    folder: Annotated[Path, typer.Argument(help="Read the export in this folder or URL.")],
    name: Annotated[
        str | None, typer.Option(help="Store the model under this name.", show_default="its own")
    ] = None,
    home: Home = None,
) -> None:
    """Copy an exported model, with its banks, from a folder or a bucket."""
    from tokencx_bank_store import BankStore, exporting
    from tokencx_bank_store.export_folders import MANIFEST, read_manifest
    from tokencx_core.settings import load_settings

    if not (manifest := read_manifest(folder := as_path(folder))):
        raise InvalidOption(
            f"{folder} holds no {MANIFEST}; for a checkpoint, use `tokencx models add`."
        )
    store = BankStore(load_settings(home=home).home)
    done = exporting.import_model(store, folder, manifest, name)
    typer.echo(f"Imported {done.spec.name}.")
    for bank in done.banks:
        _report(store, bank)
    _report_kept_names(done)


def _report_export(what: str, folder: Path, count: int, crops: bool) -> None:
    typer.echo(f"Exported {what} to {folder} ({count} files).")
    if not crops:
        say("Exemplar pictures are cut from your photos, and were left out; --crops adds them.")


def _report_kept_names(done: "Imported") -> None:
    if done.kept_names:
        say(f"Concepts that have another name here keep it ({done.kept_names} in all).")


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
