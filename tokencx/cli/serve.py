"""`tokencx serve`."""

from typing import Annotated

import typer

from tokencx.cli.terminal import Device, Home


def serve(
    host: Annotated[
        str | None, typer.Option(help="Address to listen on.", show_default="127.0.0.1")
    ] = None,
    port: Annotated[
        int | None, typer.Option(help="0 takes a free one.", show_default="8000")
    ] = None,
    models: Annotated[
        list[str] | None,
        typer.Option("--models", "--model", help="Models to serve, separated by commas."),
    ] = None,
    device: Device = None,
    home: Home = None,
) -> None:
    """Run the API and a worker on this machine."""
    from tokencx.server import serve_embedded
    from tokencx_core.settings import load_settings

    names = ",".join(models) if models else None
    serve_embedded(load_settings(host=host, port=port, models=names, device=device, home=home))
