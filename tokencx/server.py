"""Runs the API and the embedded worker in one process."""

import asyncio
import errno
import socket

import uvicorn

from tokencx.cli.terminal import say
from tokencx_api.app import create_app
from tokencx_core.catalog import find_model
from tokencx_core.errors import InvalidSetting, NotReady
from tokencx_core.settings import Settings
from tokencx_core.tasks import Queue


def serve_embedded(settings: Settings) -> None:
    # Mistakes in the settings show before the seconds that torch takes to import.
    for name in settings.models:
        find_model(settings.home, name)
    with _listen(settings.host, settings.port) as listener:
        from tokencx_worker.embedded import EmbeddedQueue

        queue = EmbeddedQueue(settings)
        config = uvicorn.Config(create_app(settings, queue), log_level="warning")
        with asyncio.Runner(loop_factory=config.get_loop_factory()) as runner:
            runner.run(_serve(uvicorn.Server(config), listener, queue))


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:  # TypeError: a host name that cannot be encoded
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise InvalidSetting(f"Port {port} is in use; choose another with --port.") from None
        cause = getattr(error, "strerror", None) or error
        raise InvalidSetting(f"Cannot listen: {cause}; check --host and --port.") from None
    # asyncio leaves Nagle's algorithm on for a socket made here, which delays answers by 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


async def _serve(server: uvicorn.Server, listener: socket.socket, queue: Queue) -> None:
    host, port = listener.getsockname()[:2]
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    say(f"Listening on {url} (API reference: {url}/docs)")
    watching = asyncio.create_task(_announce(server, queue, url))
    await server.serve([listener])
    if watching.done():
        watching.result()
    watching.cancel()


async def _announce(server: uvicorn.Server, queue: Queue, url: str) -> None:
    """Say when the first model is ready. If none will be, stop the server."""
    while True:
        await asyncio.sleep(0.05)
        if not server.started:
            continue
        statuses = await queue.models()
        if ready := next((status for status in statuses if status.state == "ready"), None):
            example = f"curl -F image=@photo.jpg {url}/explain"
            say(f"Ready: {ready.name} on {ready.device}. Try: {example}")
            return
        if all(status.state == "failed" for status in statuses):
            server.should_exit = True
            reasons = " ".join(f"{status.name}: {status.reason}" for status in statuses)
            raise NotReady(f"No model could be loaded. {reasons}")
