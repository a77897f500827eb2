"""Whether the processes on one Redis share one home. With two, each has its own jobs and banks.

Each process says in Redis which home it sees. The right one is that of the oldest living worker,
or with no worker that of the oldest process, so a stray newcomer never stops the others.
"""

import json
import logging
import socket
import threading
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, Self

from redis import Redis, RedisError

from tokencx_core.broker import layout
from tokencx_core.errors import NotReady
from tokencx_core.settings import Settings

log = logging.getLogger(__name__)

PROCESSES = f"{layout.PREFIX}:processes"  # a hash of what each one says
_LEASE_SECONDS = 10
_CHECKS_TO_CLEAR = 3  # a restarted Redis knows nobody at first


def identity(home: Path) -> str:
    """The same wherever the folder is mounted. A copy has the mark too, but not its `ctime`."""
    mark = home / ".identity-1"
    with suppress(OSError):
        home.mkdir(parents=True, exist_ok=True)
        with mark.open("xb") as file:
            file.write(uuid.uuid4().hex.encode())
    try:
        return f"{mark.read_bytes().hex()} {mark.stat().st_ctime_ns // 1000}"
    except OSError:
        return "unmarked"


class HomeCheck:
    """Checks every second while it is entered. While Redis is away, the last finding stands."""

    def __init__(self, settings: Settings, role: Literal["api", "worker", "build-worker"]) -> None:
        self.problem: str | None = None
        self._home, self._role = settings.home, role
        self._redis: Any = layout.connect(Redis, settings)
        self._name = uuid.uuid4().hex
        self._since: float | None = None
        self._agreed = 0
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._keep_checking, daemon=True)

    def __enter__(self) -> Self:
        self.check()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()
        self._thread.join()
        with suppress(RedisError, OSError):
            self._redis.hdel(PROCESSES, self._name)
        self._redis.close()

    def require(self) -> None:
        if problem := self.problem:
            raise NotReady(problem)

    def check(self) -> None:
        try:
            own, first = self._exchange()
        except (RedisError, OSError):
            return
        self._agreed = self._agreed + 1 if own["home"] == first["home"] else 0
        if not self._agreed:
            problem = (
                f"The home of {own['who']} is not that of {first['who']}, which is on the same "
                "Redis; give both one shared folder as TOKENCX_HOME."
            )
            if problem != self.problem:
                log.error("%s", problem)
            self.problem = problem
        elif self.problem and self._agreed >= _CHECKS_TO_CLEAR:
            log.info("This process shares its home with the others now.")
            self.problem = None

    def _keep_checking(self) -> None:
        while not self._stopped.wait(1):
            self.check()

    def _exchange(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """What this process says, and what the one says whose home counts."""
        seconds, microseconds = self._redis.time()
        self._since = self._since or seconds + microseconds / 1e6
        own = {
            "home": identity(self._home),
            "who": f"the {self._role} on {socket.gethostname()} ({self._home})",
            "order": [self._role != "worker", self._since, self._name],
            "until": seconds + _LEASE_SECONDS,
        }
        pipe = self._redis.pipeline().hset(PROCESSES, self._name, json.dumps(own))
        found = pipe.expire(PROCESSES, _LEASE_SECONDS).hgetall(PROCESSES).execute()[-1]
        said = {name: json.loads(text) for name, text in found.items()}
        if dead := [name for name, entry in said.items() if entry["until"] < seconds]:
            self._redis.hdel(PROCESSES, *dead)
        living = (entry for name, entry in said.items() if name not in dead)
        return own, min(living, key=lambda entry: entry["order"])
