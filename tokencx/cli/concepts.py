"""`tokencx concepts`: test, list and remove."""

import json
from pathlib import Path
from typing import Annotated

import typer

from tokencx.cli.terminal import Bank, Device, Home, Seed, print_table, reporting, say
from tokencx_core.errors import InvalidOption

app = typer.Typer(help="Test concepts that you name, and keep them.", no_args_is_help=True)

Model = Annotated[str, typer.Option(help="Use the model of this name.")]


@app.command()
def test(
    model: Model,
    target: Annotated[str, typer.Option(help="Test the class with this index, synset or label.")],
    images: Annotated[
        Path, typer.Option(help="This folder holds at least 10 photos of that class.")
    ],
    concept: Annotated[
        list[str],
        typer.Option(
            metavar="NAME=DIR|LABEL:ID",
            help="Test a concept of this name, with at least 10 examples in this folder; or a "
            "bank's concept of the class (LABEL:0,2 for two as one), which is cut from --images "
            "and pasted on random photos. You may repeat it, for up to 20 concepts.",
        ),
    ],
    random: Annotated[
        Path, typer.Option(help="This folder holds at least 20 varied photos without the concepts.")
    ],
    out: Annotated[Path, typer.Option(help="Write report.html and results.json into this folder.")],
    bank: Bank = None,
    save: Annotated[
        bool,
        typer.Option(
            "--save", help="Keep the concepts with the model, so that explanations can map them."
        ),
    ] = False,
    seed: Seed = 0,
    device: Device = None,
    home: Home = None,
) -> None:
    """Test whether a class relies on concepts. Photos that a test has seen cost nothing again."""
    from tokencx_bank_store.concept_refs import is_pick
    from tokencx_bank_store.saved import concept_names
    from tokencx_core.settings import load_settings

    picks = [given for given in concept if "=" not in given and is_pick(given)]
    named = [_name_and_folder(given) for given in concept if given not in picks]
    names = concept_names(name for name, _ in named) if named else []
    concepts = {name: folder for name, (_, folder) in zip(names, named, strict=True)}
    settings = load_settings(device=device, home=home)
    if out.exists() and not out.is_dir():
        raise InvalidOption(f"--out {out} is a file; name a folder.")

    from tokencx_worker.features.concept_test.report import write_report
    from tokencx_worker.features.concept_test.run import ConceptTestPlan, run_test

    with reporting() as on_progress:
        tested = run_test(
            settings,
            ConceptTestPlan(model, target, images, concepts, random, save, seed, None, picks, bank),
            on_progress,
        )
    write_report(tested, out)
    for warning in tested.results.warnings:
        say(f"warning: {warning}")
    for findings in tested.results.concepts:
        typer.echo(findings.verdict)
        for note in findings.notes:
            say(f"note: {note}")
    if save:
        saved = ", ".join(findings.name for findings in tested.results.concepts)
        say(f"Saved with {model}: {saved}. Ask for one with concepts=NAME.")
    typer.echo(out / "report.html")


@app.command("list")
def list_concepts(
    model: Annotated[str | None, typer.Option(help="Show only this model's concepts.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print every field as JSON.")] = False,
    home: Home = None,
) -> None:
    """Show the saved concepts."""
    from tokencx_bank_store.saved import SavedConcepts
    from tokencx_core.catalog import find_model, model_names
    from tokencx_core.settings import load_settings

    place = load_settings(home=home).home
    models = model_names(place) if model is None else [find_model(place, model).name]
    found = [(name, info) for name in models for info in SavedConcepts(place).of(name)]
    if as_json:
        rows = [{"model": name} | info.model_dump(mode="json") for name, info in found]
        typer.echo(json.dumps({"concepts": rows}, indent=2))
    elif found:
        print_table(
            ["MODEL", "CONCEPT", "EXAMPLES", "AUC", "TESTED FOR", "SIGNIFICANT"],
            [
                [
                    name,
                    c.name,
                    c.examples,
                    f"{c.auc:.2f}",
                    c.target,
                    "yes" if c.significant else "no",
                ]
                for name, c in found
            ],
        )
    else:
        say("No concept is saved; `tokencx concepts test --save` saves one.")


@app.command()
def remove(
    name: Annotated[str, typer.Argument(help="Delete the saved concept of this name.")],
    model: Model,
    home: Home = None,
) -> None:
    """Delete a saved concept."""
    from tokencx_bank_store.saved import SavedConcepts
    from tokencx_core.catalog import find_model
    from tokencx_core.settings import load_settings

    place = load_settings(home=home).home
    SavedConcepts(place).remove(find_model(place, model).name, name)
    typer.echo(f"Removed {name!r} from {model}.")


def _name_and_folder(given: str) -> tuple[str, Path]:
    name, _, folder = given.partition("=")
    if not folder:
        raise InvalidOption(
            f"--concept {given[:200]!r} is not NAME=DIR, as in striped=photos/stripes, "
            "nor a bank's LABEL:ID."
        )
    return name, Path(folder).expanduser()  # no shell expands a tilde after the equals sign
