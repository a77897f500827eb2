"""Real processes around a real Redis, for the tests and for `tests.slow.deployment`."""

import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import redis
from PIL import Image

from tests.api.support import encode, picture, wait_until
from tests.deploy.launcher import POISON_GREY, Launched

ROOT = Path(__file__).resolve().parents[2]
POISON = encode(Image.new("RGB", (90, 90), (POISON_GREY,) * 3))


def find_program(*names):
    """On the PATH, or where `make test` installs it."""
    path = os.pathsep.join([os.environ["PATH"], *map(str, ROOT.glob(".tools/*/bin"))])
    return next(filter(None, (shutil.which(name, path=path) for name in names)), None)


def compose_config(*overrides, **variables):
    """What the real `docker compose config` makes of the files."""
    alone = find_program("docker-compose")
    files = [word for name in ("compose.yaml", *overrides) for word in ("-f", name)]
    command = [*([alone] if alone else ["docker", "compose"]), "--env-file", os.devnull, *files]
    printed = subprocess.check_output(
        [*command, "config", "--format", "json"], cwd=ROOT, env=os.environ | variables, text=True
    )
    return json.loads(printed.replace("$$", "$"))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def class_photos(folder, classes, each):
    for class_id in range(classes):
        (folder / str(class_id)).mkdir(parents=True)
        for number in range(each):
            picture(class_id * each + number).save(folder / str(class_id) / f"{number}.jpg")
    return folder


def job_when(client, url, condition=lambda job: job["ended_at"]):
    seen = {}

    def holds():
        seen.update(client.get(url).json())
        return condition(seen) or time.sleep(0.04)

    wait_until(holds)
    return seen


def results(client, url, **query):
    response = client.get(f"{url}/results", params=query)
    assert response.status_code == 200, response.text
    return [json.loads(line) for line in response.content.splitlines()]


def submitted(response):
    assert response.status_code == 202, response.text
    return response.headers["location"]


class RedisServer:
    def __init__(self, folder, *flags):
        self.folder, self.port, self._flags = folder, free_port(), flags
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.client = redis.Redis.from_url(self.url)
        folder.mkdir(parents=True, exist_ok=True)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        program = find_program("redis-server", "valkey-server")
        assert program, "no redis-server; `make redis` installs one"
        flags = f"--bind 127.0.0.1 --port {self.port} --appendonly yes --logfile redis.log"
        command = [program, *flags.split(), "--save", "", *self._flags]
        self.process = subprocess.Popen(command, cwd=self.folder)
        wait_until(self._answers)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def _answers(self):
        with suppress(redis.RedisError):
            return self.client.ping()


class Cluster:
    """Starts tokencx commands, and kills what is left of them at the end."""

    def __init__(self, home, redis_url=None, **settings):
        self.home = self.logs = home
        self.processes, self._clients = [], []
        self._settings = {
            "home": home,
            "redis_url": redis_url or "",
            "models": "tiny",
            "device": "cpu",
        } | settings

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for client in self._clients:
            client.close()
        for process in self.processes:
            process.kill()
            process.wait()

    def start(self, *arguments, faults=False, **settings):
        ambient = {k: v for k, v in os.environ.items() if not k.startswith("TOKENCX_")}
        own = {f"TOKENCX_{k.upper()}": str(v) for k, v in (self._settings | settings).items()}
        log = self.logs / f"{arguments[0]}-{len(self.processes)}.log"
        with log.open("w") as errors:
            if faults:
                process = Launched(arguments, ambient | own, log)
            else:
                command = [sys.executable, "-m", "tokencx", *arguments]
                process = subprocess.Popen(command, cwd=ROOT, env=ambient | own, stderr=errors)
        process.log = log
        self.processes.append(process)
        return process

    def ready(self, process):
        def has_said_so():
            assert process.poll() is None, process.log.read_text()
            return "Ready" in process.log.read_text()

        wait_until(has_said_so)
        return process

    def api(self, command="api", **settings):
        """The process, once it listens, with a client as its `http`."""
        port = free_port()
        process = self.start(command, "--port", str(port), **settings)
        process.http = httpx.Client(
            base_url=f"http://127.0.0.1:{port}", timeout=150, trust_env=False
        )
        self._clients.append(process.http)

        def listens():
            assert process.poll() is None, process.log.read_text()
            with suppress(httpx.TransportError):
                return process.http.get("/healthz").is_success

        wait_until(listens)
        return process

    @contextmanager
    def restarted_workers(self, count):
        """Workers that come back when they die, as under a restart policy."""
        workers = [self.start("worker", faults=True) for _ in range(count)]
        done = threading.Event()

        def supervise():
            while not done.wait(0.02):
                for at, worker in enumerate(workers):
                    if worker.poll() is not None:
                        workers[at] = self.start("worker", faults=True)

        for worker in workers:
            self.ready(worker)
        supervisor = threading.Thread(target=supervise)
        supervisor.start()
        try:
            yield workers
        finally:
            done.set()
            supervisor.join()

    @contextmanager
    def holding(self, worker, at_least=1):
        """Stops the worker inside its next batch. Gives a function that waits for its ids."""
        hold, held = (self.home / f"{name}-{worker.pid}" for name in ("hold", "held"))
        held.unlink(missing_ok=True)
        hold.write_text(str(at_least))

        def caught():
            wait_until(held.exists)
            return json.loads(held.read_text())

        try:
            yield caught
        finally:
            hold.unlink()

    def batches(self):
        return [json.loads(line) for line in (self.home / "computed").read_text().splitlines()]


def ask(api, photo, request_id="none", **options):
    headers = {"X-Request-ID": request_id}
    return api.http.post("/explain", content=photo, params=options, headers=headers)


def depth(api, lane="single"):
    lines = api.http.get("/metrics").text.splitlines()
    gauge = f'tokencx_queue_depth{{lane="{lane}"}}'
    return next(float(line.split()[1]) for line in lines if line.startswith(gauge))
