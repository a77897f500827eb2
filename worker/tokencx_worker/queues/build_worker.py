"""`tokencx build-worker`: takes builds from their own RQ queue, one at a time."""

import logging
import threading
from contextlib import suppress

from redis import Redis, RedisError
from rq import Queue
from rq.exceptions import DequeueTimeout
from rq.serializers import JSONSerializer

from tokencx_core.broker import layout
from tokencx_core.errors import TokencxError
from tokencx_core.settings import Settings
from tokencx_worker.jobs.process import JobProcess

log = logging.getLogger(__name__)


def work_on_builds(settings: Settings, stopping: threading.Event) -> None:
    """Work until `stopping` is set. A build in hand stops, and goes on with its next taker."""
    queue = layout.rq_queue(layout.BUILDS, layout.connect(Redis, settings))
    builds, is_up = JobProcess(settings), None
    try:
        while not stopping.is_set():
            try:
                if builds.is_busy():
                    stopping.wait(0.2)
                elif job_id := _take(queue):
                    builds.offer(job_id)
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
    finally:
        builds.stop()


def _take(queue: Queue) -> str | None:
    """The RQ job only points at the stored one, whose lock is the claim."""
    with suppress(DequeueTimeout):
        if taken := Queue.dequeue_any([queue], 1, queue.connection, serializer=JSONSerializer):
            job = taken[0]
            queue.intermediate_queue.remove(job.id)
            job.delete()
            return job.id
    return None
