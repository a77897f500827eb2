"""The flags that several `tokens` commands take."""

from pathlib import Path
from typing import Annotated

import typer

PerClass = Annotated[
    int | None,
    typer.Option(min=1, help="Take at most this many images of a concept.", show_default="all"),
]
RunFolder = Annotated[
    Path, typer.Argument(metavar="RUN", help="Read the run in this folder, which train wrote.")
]
Concepts = Annotated[
    list[str] | None,
    typer.Option(help="Take only this concept. You may repeat it.", show_default="all"),
]
Top = Annotated[
    int,
    typer.Option(min=1, help="Explain each image by this many of its highest-scoring positions."),
]
Keep = Annotated[int, typer.Option(min=1, help="Keep this many tokens in a concept's set.")]
Samples = Annotated[
    int, typer.Option(min=1, help="Average the gradient over this many draws of noise.")
]
Noise = Annotated[
    float,
    typer.Option(
        min=0,
        max=10,
        help="The noise's standard deviation is this fraction of the range of the "
        "image's embedding.",
    ),
]
Pairs = Annotated[
    list[str] | None,
    typer.Option(
        "--as",
        help="Write CONCEPT=CLASS where the judge has another name for a concept. You may "
        "repeat it.",
    ),
]
Photos = Annotated[
    Path | None,
    typer.Option(
        help="The token file's photos lie in this folder.", show_default="as in the token file"
    ),
]
Decoder = Annotated[
    str | None,
    typer.Option(help="Decode tokens with this VQModel.", show_default="as in the token file"),
]
ReportFolder = Annotated[
    Path | None,
    typer.Option(help="Write the JSON and the report into this folder.", show_default="RUN"),
]
