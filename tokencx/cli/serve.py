"""The commands that run a service: `serve`, or `api`, `worker` and `build-worker` on Redis."""

import signal
import threading
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tokencx.cli.slim import require_torch
from tokencx.cli.terminal import Device, Home

if TYPE_CHECKING:
    from tokencx_core.settings import Settings

Host = Annotated[str | None, typer.Option(help="Listen on this address.", show_default="127.0.0.1")]
Port = Annotated[
    int | None,
    typer.Option(help="Listen on this port. With 0, a free one is taken.", show_default="8000"),
]
Models = Annotated[
    list[str] | None,
    typer.Option("--models", "--model", help="Serve these models, separated by commas."),
]


def serve(
    host: Host = None,
    port: Port = None,
    models: Models = None,
    device: Device = None,
    home: Home = None,
) -> None:
    """Run the API and a worker on this machine."""
    require_torch()
    from tokencx.server import serve_embedded

    names = ",".join(models) if models else None
    serve_embedded(_start("text", host=host, port=port, models=names, device=device, home=home))


def api(host: Host = None, port: Port = None, home: Home = None) -> None:
    """Run only the API, which queues its work in Redis at TOKENCX_REDIS_URL."""
    from tokencx.server import serve_on_redis

    serve_on_redis(_start("json", host=host, port=port, home=home))


def worker(models: Models = None, device: Device = None, home: Home = None) -> None:
    """Explain the photos that the API queues in Redis at TOKENCX_REDIS_URL."""
    require_torch()
    from redis import Redis

    from tokencx_core.broker.layout import connect

    settings = _start("json", models=",".join(models) if models else None, device=device, home=home)
    stopping = _stop_on_signals()
    connect(Redis, settings)  # a mistake shows before the seconds that torch takes to import
    from tokencx_worker.serving.redis_worker import RedisWorker

    RedisWorker(settings, stopping).run()


def build_worker(device: Device = None, home: Home = None) -> None:
    """Run the builds, audits and other long tasks that are queued on TOKENCX_REDIS_URL."""
    require_torch()
    from tokencx_worker.serving.build_worker import work_on_builds

    work_on_builds(_start("json", device=device, home=home), _stop_on_signals())


def _start(log_format: str, **flags: Any) -> "Settings":
    from tokencx_core.logs import start_logging
    from tokencx_core.settings import load_settings

    settings = load_settings(**flags)
    settings = settings.model_copy(update={"log_format": settings.log_format or log_format})
    start_logging(settings.log_format)
    return settings


def _stop_on_signals() -> threading.Event:
    """The first signal asks for a drain, and a second one ends the process."""
    stopping = threading.Event()

    def stop(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        threading.Thread(target=stopping.set).start()  # this thread may hold the event's lock

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, stop)
    return stopping
