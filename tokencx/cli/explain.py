"""`tokencx explain`."""

from pathlib import Path
from typing import Annotated

import typer

from tokencx.cli.terminal import Bank, Device, Home, Model, Regions, RegionsKind


def explain(
    paths: Annotated[
        list[Path],
        typer.Argument(metavar="PATH...", help="Explain these photos, folders or lists of photos."),
    ],
    out: Annotated[
        Path | None, typer.Option(help="Write the results into this folder. A second run resumes.")
    ] = None,
    formats: Annotated[
        list[str] | None,
        typer.Option(
            "--format",
            help="Write png, label_studio, coco, labelme or cvat files into --out, or only json. "
            "You may repeat it.",
            show_default="png",
        ),
    ] = None,
    url: Annotated[
        str | None,
        typer.Option(
            help="Send the photos to this server as jobs, with the key in TOKENCX_API_KEY, and "
            "load no model here."
        ),
    ] = None,
    model: Model = None,
    target: Annotated[
        list[str] | None,
        typer.Option(
            help="Explain the class with this index, synset or label, instead of the prediction. "
            "You may repeat it."
        ),
    ] = None,
    top_k: Annotated[
        int, typer.Option(help="Explain this many of the most likely classes, up to 10.")
    ] = 1,
    bank: Bank = None,
    method: Annotated[
        str, typer.Option(help="Explain with this method. Only token_cx gives concepts.")
    ] = "token_cx",
    interventions: Annotated[
        bool,
        typer.Option(
            "--interventions",
            help="Measure the logit with only each concept's region (keep), and without it (drop).",
        ),
    ] = False,
    contributions: Annotated[
        bool,
        typer.Option(
            "--contributions",
            help="Measure how much each concept mattered, at about 12 forward passes a class.",
        ),
    ] = False,
    versus: Annotated[
        str | None,
        typer.Option(
            help="Explain the difference between the class's logit and that of this class. "
            "Give an index, a synset, a label or runner-up."
        ),
    ] = None,
    concepts: Annotated[
        list[str] | None, typer.Option(help="Also map this saved concept. You may repeat it.")
    ] = None,
    regions: Regions = RegionsKind.object,
    shape: Annotated[
        str, typer.Option(help="Write each region as a mask, a polygon or a box.")
    ] = "mask",
    refine: Annotated[
        str | None,
        typer.Option(
            help="Choose how regions are outlined. With edges, the map is snapped to the "
            "photo's edges. With sam, Segment Anything draws them, which needs the "
            "extra `sam`. With none, the map is only upsampled.",
            show_default="edges for a labeling tool's format",
        ),
    ] = None,
    threshold: Annotated[
        float | None,
        typer.Option(
            help="A region holds the pixels where the map reaches this value. The default is "
            "0.5, or with --refine none 0.1 for an object and 0.6 for a concept."
        ),
    ] = None,
    min_area: Annotated[
        float | None,
        typer.Option(
            help="Drop a region's pieces under this fraction of the model's view. The default is "
            "0.0005, or with --refine none 0.005 for an object and 0.001 for a concept."
        ),
    ] = None,
    classes: Annotated[
        list[str] | None,
        typer.Option(
            "--classes",
            help="Draw regions only for this one of the explained classes. You may repeat it.",
            show_default="all but those such as good, normal or no defect",
        ),
    ] = None,
    min_probability: Annotated[
        float | None,
        typer.Option(
            help="Draw no regions for a less likely class. The default is 0 for the top prediction "
            "and 0.05 for other classes, or 0.5 with a sigmoid."
        ),
    ] = None,
    max_concepts: Annotated[
        int | None,
        typer.Option(
            help="Draw only this many concepts, the strongest.",
            show_default="all of a class, 8 of a bank for all photos",
        ),
    ] = None,
    image_url: Annotated[
        str | None, typer.Option(help="Label Studio's tasks find the photos' folder at this URL.")
    ] = None,
    device: Device = None,
    home: Home = None,
) -> None:
    """Explain photos, and print one line of JSON for each."""
    import asyncio

    from tokencx.batch.exports import OutputFolder
    from tokencx.batch.run import explain_paths
    from tokencx_core.errors import InvalidOption
    from tokencx_core.schemas.options import ModelOptions, RegionOptions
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
            "contributions": contributions or None,
            "versus": versus,
            "refine": refine,
        }
    )
    drawing = RegionOptions.parse(
        {
            "regions": regions.value,
            "shape": shape,
            "threshold": threshold,
            "min_area": min_area,
            "classes": classes,
            "min_probability": min_probability,
            "max_concepts": max_concepts,
            "refine": refine,
        }
    )
    if formats and not out:
        raise InvalidOption("--format writes files; give a folder with --out.")
    output = OutputFolder.of(out, formats or ["png"], drawing, image_url) if out else None
    if output and output.has_regions:
        options = options.for_regions()
    settings = load_settings(models=model or None, device=device, home=home)
    if not asyncio.run(explain_paths(paths, options, settings, output=output, url=url)):
        raise typer.Exit(1)
