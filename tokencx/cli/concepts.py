"""`tokencx concepts`: test, list and remove."""

import json
from typing import TYPE_CHECKING, Annotated

import typer

from tokencx.cli.tasks import Asked, task_command
from tokencx.cli.terminal import Home, print_table, say

if TYPE_CHECKING:
    from tokencx_worker.features.concept_test.statistics.results import Results

app = typer.Typer(
    help="Test concepts that you define by examples, and save them.", no_args_is_help=True
)

Model = Annotated[str, typer.Option(help="Use the model of this name.")]


@app.command()
@task_command("concept_test")
def test(results: "Results", asked: Asked) -> None:
    """Test whether a class relies on concepts. Activations are cached for later tests."""
    for warning in results.warnings:
        say(f"warning: {warning}")
    for findings in results.concepts:
        typer.echo(findings.verdict)
        for note in findings.notes:
            say(f"note: {note}")
    if asked.options.save:
        saved = ", ".join(findings.name for findings in results.concepts)
        say(f"Saved with {asked.model}: {saved}. Ask for one with concepts=NAME.")
    typer.echo(asked.report)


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
