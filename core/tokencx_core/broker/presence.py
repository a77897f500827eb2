"""Which processes are alive on one Redis, what they serve, and whether they share one home.

Every process renews one entry of a hash. Processes with two homes would each have their own jobs
and banks, so only one home may be in use: the first that had both an API and a worker, or else
the one that was seen first. A home keeps that seniority while any of its processes lives, so
neither a restart nor any number of stray newcomers stops a working service.
"""

import logging
import socket
import threading
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel
from redis import Redis, RedisError

from tokencx_core.broker import layout
from tokencx_core.errors import NotReady
from tokencx_core.jobs.heartbeat import Heartbeat
from tokencx_core.settings import Settings
from tokencx_core.tasks import ModelStatus

log = logging.getLogger(__name__)

Role = Literal["api", "worker", "build-worker"]

_CHECKS_TO_CLEAR = 3  # a restarted Redis knows nobody at first
_NEVER = 1e18


class Process(BaseModel):
    """One process's entry. Times are Redis's, in seconds since the epoch."""

    role: Role
    description: str
    home: str  # its `identity`
    seniority: tuple[float, float]  # since when the home has served, and since when it is known
    expires_at: float
    models: list[ModelStatus]


def identity(home: Path) -> str:
    """Identify a folder wherever it is mounted. A copy has the same mark, but another `ctime`."""
    mark = home / ".identity-1"
    with suppress(OSError):
        home.mkdir(parents=True, exist_ok=True)
        with mark.open("xb") as file:
            file.write(uuid.uuid4().hex.encode())
    try:
        return f"{mark.read_bytes().hex()} {mark.stat().st_ctime_ns // 1000}"
    except OSError:
        return "unmarked"


def living(entries: Mapping[bytes, bytes], clock: tuple[int, int]) -> dict[bytes, Process]:
    """Parse the hash `PROCESSES`, without the entries that have expired by Redis's `TIME`."""
    processes = {name: Process.model_validate_json(entries[name]) for name in sorted(entries)}
    now = _seconds(clock)
    return {name: process for name, process in processes.items() if process.expires_at > now}


class Presence:
    """Renews this process's entry while it is entered, and touches TOKENCX_HEARTBEAT_FILE.

    `problem` says why the process must not serve. While Redis is away, the last finding stands.
    """

    def __init__(
        self, settings: Settings, role: Role, models: Callable[[], list[ModelStatus]] = list
    ) -> None:
        self.problem: str | None = None
        self._settings, self._role, self._models = settings, role, models
        self._redis: Any = layout.connect(Redis, settings)
        self._name = uuid.uuid4().hex
        self._seniority = _NEVER, _NEVER
        self._agreed = 0
        self._is_connected = True
        self._ready: set[str] = set()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._keep_renewing, daemon=True)

    def __enter__(self) -> Self:
        self.renew()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()
        self._thread.join()
        with suppress(RedisError, OSError):
            self._redis.hdel(layout.PROCESSES, self._name)
        self._redis.close()

    def require(self) -> None:
        """Raise `NotReady` if this process has another home than the one in use."""
        if problem := self.problem:
            raise NotReady(problem)

    def renew(self) -> None:
        """Publish this process's entry, and compare its home with the others'."""
        try:
            own, processes = self._exchange()
        except (RedisError, OSError) as error:
            if self._is_connected:
                log.warning("Redis does not answer: %s", error)
            self._is_connected = False
            return
        if not self._is_connected:
            log.info("Redis answers again.")
        self._is_connected = True
        self._compare_homes(own, processes)
        ready = {status.name: status.device for status in own.models if status.state == "ready"}
        for name in ready.keys() - self._ready:
            log.info("Ready: %s on %s.", name, ready[name])
        self._ready = set(ready)
        is_working = ready or self._role == "build-worker"
        if is_working and not self.problem and self._settings.heartbeat_file:
            Heartbeat(self._settings.heartbeat_file).beat()

    def _keep_renewing(self) -> None:
        interval = min(1, self._settings.worker_lease / 4)
        while not self._stopped.wait(0.1 if self._is_loading() else interval):
            self.renew()

    def _is_loading(self) -> bool:
        return self._role == "worker" and not (self._ready or self.problem)

    def _exchange(self) -> tuple[Process, list[Process]]:
        home, clock = identity(self._settings.home), self._redis.time()
        self._seniority = self._seniority[0], min(self._seniority[1], _seconds(clock))
        own = Process(
            role=self._role,
            description=f"the {self._role} on {socket.gethostname()} ({self._settings.home})",
            home=home,
            seniority=self._seniority,
            expires_at=_seconds(clock) + self._settings.worker_lease,
            models=self._models(),
        )
        pipe = self._redis.pipeline().hset(layout.PROCESSES, self._name, own.model_dump_json())
        entries = pipe.hgetall(layout.PROCESSES).execute()[-1]
        processes = living(entries, clock)
        if dead := entries.keys() - processes.keys():
            self._redis.hdel(layout.PROCESSES, *dead)
        peers = [process for process in processes.values() if process.home == home]
        serving, known = map(min, zip(*(peer.seniority for peer in peers), strict=True))
        if {"api", "worker"} <= {peer.role for peer in peers}:
            serving = min(serving, _seconds(clock))
        if (serving, known) != self._seniority:  # a newcomer must see this before the next renewal
            own.seniority = self._seniority = serving, known
            self._redis.hset(layout.PROCESSES, self._name, own.model_dump_json())
        return own, [own, *processes.values()]

    def _compare_homes(self, own: Process, processes: list[Process]) -> None:
        senior = min(processes, key=lambda process: (process.seniority, process.home))
        self._agreed = self._agreed + 1 if own.home == senior.home else 0
        if not self._agreed:
            problem = (
                f"The home of {own.description} is not that of {senior.description}, which is on "
                "the same Redis; give both one shared folder as TOKENCX_HOME."
            )
            if problem != self.problem:
                log.error("%s", problem)
            self.problem = problem
        elif self.problem and self._agreed >= _CHECKS_TO_CLEAR:
            log.info("This process shares its home with the others now.")
            self.problem = None


def _seconds(clock: tuple[int, int]) -> float:
    return clock[0] + clock[1] / 1e6
