"""The commands that make token files, and train an extractor on one."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tokencx.cli.terminal import Device, Home, Seed, say
from tokencx.cli.tokens.options import Concepts, PerClass
from tokencx.cli.tokens.runs import report, run_context

if TYPE_CHECKING:
    from tokencx_worker.features.tokens.inputs.file import TokenFile


class Extractor(StrEnum):
    convolutional = "convolutional"
    residual = "residual"
    transformer = "transformer"


class Size(StrEnum):
    small = "small"
    published = "published"


class PixelRange(StrEnum):
    signed = "signed"
    unit = "unit"


Folders = Annotated[
    Path,
    typer.Argument(help="Encode these photos, which have one folder or label for each concept."),
]
NewFile = Annotated[Path, typer.Option(help="Write the token file to this path.")]


def from_vit(
    folder: Folders,
    model: Annotated[str, typer.Option(help="Take the patch tokens of this ViT.")],
    out: NewFile,
    entries: Annotated[
        int, typer.Option(min=2, help="Give the codebook this many entries.")
    ] = 1024,
    block: Annotated[
        int | None,
        typer.Option(
            help="Read the tokens that leave this block, counted from 1.",
            show_default="the evidence block",
        ),
    ] = None,
    per_class: PerClass = None,
    seed: Seed = 0,
    device: Device = None,
    home: Home = None,
) -> None:
    """Make a token file with a k-means codebook on a ViT's patch tokens. Run it again to resume."""
    from tokencx_worker.features.tokens.inputs import encoding

    options: dict[str, Any] = {"entries": entries, "per_class": per_class, "seed": seed}
    with run_context(device, home) as context:
        file = encoding.from_vit(context, folder, out, model, block=block, **options)
    _made(file, out)


def from_vq(
    folder: Folders,
    vq: Annotated[
        str,
        typer.Option(
            help="Load the VQModel from its own or a pipeline's folder, or from "
            "OWNER/NAME/SUBFOLDER on the hub. Only safetensors weights are read."
        ),
    ],
    out: NewFile,
    size: Annotated[
        int,
        typer.Option(
            min=1, max=2048, help="Resize each photo's middle square to this many pixels a side."
        ),
    ] = 256,
    pixel_range: Annotated[
        PixelRange | None,
        typer.Option(
            help="The VQModel takes pixels from -1 to 1 (signed), or from 0 to 1 (unit).",
            show_default="signed; unit for aMUSEd",
        ),
    ] = None,
    per_class: PerClass = None,
    seed: Seed = 0,
    device: Device = None,
    home: Home = None,
) -> None:
    """Make a token file with a diffusers VQModel. Run it again to resume."""
    from tokencx_worker.features.tokens.inputs import encoding

    options: dict[str, Any] = {"size": size, "per_class": per_class, "seed": seed}
    options["pixel_range"] = pixel_range and pixel_range.value
    with run_context(device, home) as context:
        file = encoding.from_vq(context, folder, out, vq, **options)
    _made(file, out)


def encode(
    folder: Annotated[Path, typer.Argument(help="Use the photos in this folder, at any depth.")],
    like: Annotated[
        Path,
        typer.Option(help="Use the codebook of this token file, which from-vit or from-vq made."),
    ],
    out: NewFile,
    device: Device = None,
    home: Home = None,
) -> None:
    """Encode more photos, such as neutral ones, with the same codebook. Run it again to resume."""
    from tokencx_worker.features.tokens.inputs.encoding import encode_like

    with run_context(device, home) as context:
        file = encode_like(context, folder, out, like)
    _made(file, out)


def train(
    tokens: Annotated[
        Path, typer.Argument(help="Train on this token file, which must have labels.")
    ],
    out: Annotated[
        Path, typer.Option(help="Keep the run in this folder, which the other commands take.")
    ],
    extractor: Annotated[
        Extractor, typer.Option(help="Train this kind of network.")
    ] = Extractor.convolutional,
    size: Annotated[
        Size,
        typer.Option(
            help="Train a small network, or one of the published size, which needs a GPU."
        ),
    ] = Size.small,
    concept: Concepts = None,
    epochs: Annotated[
        int | None,
        typer.Option(min=1, help="Train for this many epochs.", show_default="20; published 80"),
    ] = None,
    batch: Annotated[
        int | None,
        typer.Option(
            min=2, help="Train on this many images a step.", show_default="32; published 512"
        ),
    ] = None,
    rate: Annotated[
        float | None,
        typer.Option(
            min=1e-9,
            max=1,
            help="Start from this learning rate.",
            show_default="0.01; published 0.001",
        ),
    ] = None,
    seed: Seed = 0,
    device: Device = None,
    home: Home = None,
) -> None:
    """Train the extractor, which predicts concepts from tokens. Run it again to resume."""
    from tokencx_worker.features.tokens.extractor import training
    from tokencx_worker.features.tokens.extractor.run import TrainingPlan
    from tokencx_worker.features.tokens.report import report_folder

    plan = TrainingPlan.of(
        extractor=extractor.value, size=size.value, epochs=epochs, batch=batch, rate=rate, seed=seed
    )
    with run_context(device, home) as context, report_folder("train", out):
        run = training.train(context, tokens, out, plan, concept or ())
    report("train", run, training.describe(run), None, None)


def _made(file: "TokenFile", out: Path) -> None:
    from tokencx_worker.features.tokens.report import costs

    rows, columns = file.grid
    say(f"{len(file.tokens)} images of {rows} x {columns} tokens, out of {len(file.codebook)}.")
    for line in costs(file.quantisation):
        say(line)
    typer.echo(out)
