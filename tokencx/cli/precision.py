"""The flag that stands for `TOKENCX_PRECISION`."""

from typing import Annotated, Literal

import typer

Precision = Annotated[
    Literal["auto", "exact", "fast"] | None,
    typer.Option(
        help="With fast, the network runs in int8 or half precision, two to three times as fast.",
        show_default="auto",
    ),
]
