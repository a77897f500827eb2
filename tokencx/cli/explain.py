"""`tokencx explain`."""

from pathlib import Path
from typing import Annotated

import typer

from tokencx.cli.terminal import Device, Home


def explain(
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...", help="Photos or folders.")],
    out: Annotated[
        Path | None, typer.Option(help="Write each photo's JSON and PNG sheet into this folder.")
    ] = None,
    url: Annotated[
        str | None, typer.Option(help="Ask this server, and load no model here.")
    ] = None,
    model: Annotated[str | None, typer.Option(help="Default: the first that loads.")] = None,
    target: Annotated[
        list[str] | None, typer.Option(help="A class index, synset or label; may repeat.")
    ] = None,
    top_k: Annotated[int, typer.Option(help="Explain the k most likely classes.")] = 1,
    bank: Annotated[str | None, typer.Option(help="Default: the model's active bank.")] = None,
    method: Annotated[str, typer.Option(help="The explanation method.")] = "token_cx",
    interventions: Annotated[
        bool, typer.Option("--interventions", help="Add each concept's keep and drop.")
    ] = False,
    device: Device = None,
    home: Home = None,
) -> None:
    """Explain photos. Prints one line of JSON for each."""
    import asyncio

    from tokencx.batch.run import explain_paths
    from tokencx_core.schemas import ExplainOptions
    from tokencx_core.settings import load_settings

    options = ExplainOptions.parse(
        {
            "model": model,
            "target": target,
            "top_k": top_k,
            "bank": bank,
            "method": method,
            "interventions": interventions,
        }
    )
    settings = load_settings(models=model or None, device=device, home=home)
    if not asyncio.run(explain_paths(paths, options, settings, out=out, url=url)):
        raise typer.Exit(1)
