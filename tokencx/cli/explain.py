"""`tokencx explain`."""

from pathlib import Path
from typing import Annotated

import typer

from tokencx.cli.terminal import Bank, Device, Home, Model, Regions, RegionsKind


def explain(
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...", help="Photos or folders.")],
    out: Annotated[
        Path | None, typer.Option(help="Write the results into this folder. A second run resumes.")
    ] = None,
    formats: Annotated[
        list[str] | None,
        typer.Option(
            "--format",
            help="Write png, label_studio, coco, labelme or cvat, or only json; may repeat.",
            show_default="png",
        ),
    ] = None,
    url: Annotated[
        str | None, typer.Option(help="Ask this server, and load no model here.")
    ] = None,
    model: Model = None,
    target: Annotated[
        list[str] | None, typer.Option(help="A class index, synset or label; may repeat.")
    ] = None,
    top_k: Annotated[int, typer.Option(help="Explain the k most likely classes.")] = 1,
    bank: Bank = None,
    method: Annotated[str, typer.Option(help="The explanation method.")] = "token_cx",
    interventions: Annotated[
        bool, typer.Option("--interventions", help="Add each concept's keep and drop.")
    ] = False,
    concepts: Annotated[
        list[str] | None, typer.Option(help="Also map this saved concept; may repeat.")
    ] = None,
    regions: Regions = RegionsKind.object,
    shape: Annotated[str, typer.Option(help="Write regions as mask, polygon or box.")] = "mask",
    threshold: Annotated[
        float | None, typer.Option(help="The least value of the map inside a region, up to 1.")
    ] = None,
    min_area: Annotated[
        float | None, typer.Option(help="Drop pieces under this fraction of the model's view.")
    ] = None,
    max_concepts: Annotated[
        int | None,
        typer.Option(
            help="Draw only this many concepts, the strongest.",
            show_default="all of a class, 8 of a bank for all photos",
        ),
    ] = None,
    image_url: Annotated[
        str | None, typer.Option(help="For label_studio: the URL of the photos' folder.")
    ] = None,
    device: Device = None,
    home: Home = None,
) -> None:
    """Explain photos. Prints one line of JSON for each."""
    import asyncio

    from tokencx.batch.exports import Output
    from tokencx.batch.run import explain_paths
    from tokencx_core.errors import InvalidOption
    from tokencx_core.schemas import ModelOptions, RegionOptions
    from tokencx_core.settings import load_settings

    options = ModelOptions.parse(
        {
            "model": model,
            "target": target,
            "top_k": top_k,
            "bank": bank,
            "method": method,
            "interventions": interventions,
            "concepts": concepts,
        }
    )
    drawing = RegionOptions.parse(
        {
            "regions": regions.value,
            "shape": shape,
            "threshold": threshold,
            "min_area": min_area,
            "max_concepts": max_concepts,
        }
    )
    if formats and not out:
        raise InvalidOption("--format writes files; give a folder with --out.")
    output = Output.of(out, formats or ["png"], drawing, image_url) if out else None
    settings = load_settings(models=model or None, device=device, home=home)
    if not asyncio.run(explain_paths(paths, options, settings, output=output, url=url)):
        raise typer.Exit(1)
