"""`tokencx tokens`: which discrete tokens carry a concept."""

import typer

from tokencx.cli.tokens.making import encode, from_vit, from_vq, train
from tokencx.cli.tokens.questions import bias, check, concepts, image, search, show

app = typer.Typer(
    no_args_is_help=True,
    help="Find the discrete tokens that carry a concept, in a generator or a ViT (CORTEX).",
)
for command in (from_vit, from_vq, encode, train, image, concepts, show, search, check, bias):
    app.command()(command)
