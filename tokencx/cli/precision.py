"""The flag that stands for `TOKENCX_PRECISION`."""

from typing import Annotated, Literal

import typer

Precision = Annotated[
    Literal["auto", "exact", "fast"] | None,
    typer.Option(
        help="Choose the numeric precision. With exact, the network runs in float32. "
        "With fast, it runs in int8 or half precision.",
        show_default="auto",
    ),
]
