"""Runs the API and the embedded worker in one process, or the API alone on Redis."""

import asyncio
import errno
import logging
import math
import signal
import socket
from collections.abc import Callable
from functools import partial

import uvicorn

from tokencx_api.app import create_app
from tokencx_api.guards.connections import BoundedConnection
from tokencx_api.guards.sites import is_loopback
from tokencx_core.catalog import find_model
from tokencx_core.errors import InvalidSetting, NotReady
from tokencx_core.settings import Settings
from tokencx_core.tasks import Queue

log = logging.getLogger(__name__)


def serve_embedded(settings: Settings) -> None:
    # Mistakes in the settings show before the seconds that torch takes to import.
    for name in settings.models:
        find_model(settings.home, name)
    if settings.redis_url:
        raise InvalidSetting(
            "`tokencx serve` does not use Redis; unset TOKENCX_REDIS_URL, or run `tokencx api` "
            "and `tokencx worker`."
        )
    _check_exposure(settings)
    with _listen(settings.host, settings.port) as listener:
        from tokencx_worker.serving.embedded import EmbeddedQueue

        queue = EmbeddedQueue(settings)
        _run(server_config(settings, queue), listener, queue, is_alone=True)


def serve_on_redis(settings: Settings) -> None:
    from tokencx_api.redis_queue import RedisQueue
    from tokencx_core.broker.presence import Presence

    _check_exposure(settings)
    with _listen(settings.host, settings.port) as listener, Presence(settings, "api") as own:
        queue = RedisQueue(settings, own.require)
        _run(server_config(settings, queue, own.require), listener, queue, is_alone=False)


def server_config(
    settings: Settings, queue: Queue, check_home: Callable[[], None] = lambda: None
) -> uvicorn.Config:
    return uvicorn.Config(
        create_app(settings, queue, check_home),
        http=partial(BoundedConnection, settings.request_timeout),  # type: ignore[arg-type]
        ws="none",
        log_config=None,
        log_level="warning",
        access_log=False,
        timeout_graceful_shutdown=math.ceil(settings.request_timeout),
    )


def _run(config: uvicorn.Config, listener: socket.socket, queue: Queue, *, is_alone: bool) -> None:
    server = uvicorn.Server(config)
    # uvicorn raises the signal again once it has drained, which would make that a failure.
    before = signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
    try:
        with asyncio.Runner(loop_factory=config.get_loop_factory()) as runner:
            runner.run(_serve(server, listener, queue, is_alone))
    finally:
        signal.signal(signal.SIGTERM, before)


def _check_exposure(settings: Settings) -> None:
    """With no keys every caller is an admin, so only this machine may be able to call."""
    address = settings.published_on or settings.host
    if not settings.api_keys and not is_loopback(address):
        raise InvalidSetting(
            f"Anyone who reaches {address or 'this machine'} could use and change this server, "
            "since it has no keys; set TOKENCX_API_KEYS first. In a container whose port is "
            "published on loopback alone, set TOKENCX_PUBLISHED_ON=127.0.0.1 instead."
        )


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


async def _serve(
    server: uvicorn.Server, listener: socket.socket, queue: Queue, is_alone: bool
) -> None:
    host, port = listener.getsockname()[:2]
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    log.info("Listening on %s (API reference: %s/docs)", url, url)
    watching = asyncio.create_task(_announce(server, queue, url, is_alone))
    await server.serve([listener])
    if watching.done():
        watching.result()
    watching.cancel()


async def _announce(server: uvicorn.Server, queue: Queue, url: str, is_alone: bool) -> None:
    """Say when the first model is ready. Stop a lone server if none will be."""
    while True:
        await asyncio.sleep(0.05 if is_alone else 0.5)
        if not server.started:
            continue
        try:
            statuses = await queue.models()
        except NotReady:
            continue
        if ready := next((status for status in statuses if status.state == "ready"), None):
            example = f"curl -F image=@photo.jpg {url}/explain"
            log.info("Ready: %s on %s. Try: %s", ready.name, ready.device, example)
            return
        if is_alone and all(status.state == "failed" for status in statuses):
            server.should_exit = True
            reasons = " ".join(f"{status.name}: {status.reason}" for status in statuses)
            raise NotReady(f"No model could be loaded. {reasons}")
