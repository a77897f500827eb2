"""`tokencx build-worker`: runs stored jobs one at a time. Their own RQ queue wakes it."""

import logging
import threading
from contextlib import ExitStack, suppress

from redis import Redis, RedisError
from rq import Queue
from rq.exceptions import DequeueTimeout
from rq.serializers import JSONSerializer

from tokencx_core.broker import layout
from tokencx_core.broker.homes import HomeCheck
from tokencx_core.errors import TokencxError
from tokencx_core.settings import Settings
from tokencx_worker.serving.jobs.process import JobProcess

log = logging.getLogger(__name__)


def work_on_builds(settings: Settings, stopping: threading.Event) -> None:
    """Work until `stopping` is set. A build in hand stops, and goes on with its next taker."""
    queue = layout.rq_queue(layout.BUILDS, layout.connect(Redis, settings))
    builds, is_up = JobProcess(settings), None
    with HomeCheck(settings, "build-worker") as home, ExitStack() as stack:
        stack.callback(builds.stop)
        while not stopping.is_set():
            try:
                home.require()
                builds.look()
                if builds.is_busy():
                    stopping.wait(0.2)
                else:
                    _wait_for_offer(queue)
                if settings.heartbeat_file:
                    settings.heartbeat_file.touch()
            except (RedisError, OSError, TokencxError) as error:
                if is_up is not False:
                    log.warning("Cannot take builds: %s", error)
                is_up = False
                stopping.wait(0.5)
            else:
                if not is_up:
                    log.info("Ready for builds.")
                is_up = True


def _wait_for_offer(queue: Queue) -> None:
    """The RQ job only points at the stored one, whose lock is the claim."""
    with suppress(DequeueTimeout):
        if taken := Queue.dequeue_any([queue], 1, queue.connection, serializer=JSONSerializer):
            job = taken[0]
            queue.intermediate_queue.remove(job.id)
            job.delete()
