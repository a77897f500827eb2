"""The real Dockerfile, built and run by buildah, which needs no container engine.

Each service and health check runs in its image, as the image's user, with the command, variables
and volumes that `docker compose config` gives. The containers share this machine's network, so the
API moves to a free port of 127.0.0.1. Redis is this machine's own program, with compose's command.

BASE names the base image. BUILD_FLAGS are added to `buildah build`, such as a pip.conf to mount.
"""

import json
import os
import re
import shlex
import subprocess
import time
from contextlib import ExitStack

import httpx
import psutil

from tests.api.support import encode, picture, wait_until
from tests.conftest import TINY
from tests.deploy.cluster import (
    ROOT,
    class_photos,
    compose_config,
    find_program,
    free_port,
    submitted,
)
from tests.slow.deployment.rig import install
from tokencx_core.broker.job_queue import TASKS, chunk_queue_name

USER = 10001
RQ_INFO = 'rq info --raw --serializer json --url "$TOKENCX_REDIS_URL"'
SAMPLE = ROOT / "api/tokencx_api/web/static/samples/cat.jpg"


def _buildah(*words):
    return subprocess.check_output(["buildah", *map(str, words)], text=True, cwd=ROOT).strip()


def _build(target):
    flags = f"--isolation chroot --layers --file docker/Dockerfile --target {target}"
    flags += " --build-arg TORCH=cuda"  # Buildah 1.28 picks stages without an argument's default
    flags += f" --build-arg BASE={os.environ['BASE']} {os.environ.get('BUILD_FLAGS', '')}"
    command = ["buildah", "build", *shlex.split(flags), "--tag", f"tokencx-{target}", "."]
    subprocess.run(command, check=True, cwd=ROOT)


def _start_redis(service, folder):
    (volume,) = service["volumes"]
    shared = str(folder / volume["source"])
    flags = [word.replace(volume["target"], shared) for word in service["command"][1:]]
    program = find_program("redis-server", "valkey-server")
    return subprocess.Popen([program, *flags], cwd=shared, stdout=subprocess.DEVNULL)


class Container:
    """One service of compose.yaml, in a container of its image."""

    def __init__(self, service, folder, addresses):
        self.service, self.folder, self.addresses = service, folder, addresses
        self.name = _buildah("from", "--pull-never", f"tokencx-{service['build']['target']}")

    def _moved(self, text):
        for old, new in self.addresses.items():
            text = text.replace(old, new)
        return text

    def start(self, *command, **options):
        variables = {name: value for name, value in self.service["environment"].items() if value}
        variables |= {name: value for name, value in os.environ.items() if name[:7] == "HF_HUB_"}
        flags = [f"--env={name}={self._moved(value)}" for name, value in variables.items()]
        for volume in self.service["volumes"]:
            mode = "ro" if volume.get("read_only") else "rw"
            flags.append(f"--volume={self.folder / volume['source']}:{volume['target']}:{mode}")
        flags += [f"--cap-drop={name}" for name in self.service["cap_drop"]]
        words = ["run", "--isolation=chroot", *flags, self.name, "--", *map(self._moved, command)]
        return subprocess.Popen(["buildah", *words], stdin=subprocess.DEVNULL, **options)

    def output(self, *command):
        return self.start(*command, stdout=subprocess.PIPE, text=True).communicate()[0]

    def is_healthy(self):
        check = self.service["healthcheck"]["test"][1:]
        return self.start(*check, stderr=subprocess.DEVNULL).wait() == 0 or time.sleep(5)


def _service_process(launcher):
    """Return the tokencx process that `buildah run` started."""
    descendants = psutil.Process(launcher.pid).children(recursive=True)
    return next(process for process in descendants if process.name() == "tokencx")


def _kill(launcher):
    if launcher.poll() is None:
        for process in psutil.Process(launcher.pid).children(recursive=True):
            process.kill()
        launcher.wait()


def _use(http):
    """Return whether each feature worked."""

    def finishes(route, **body):
        url = submitted(http.post(route, json={"folder": ".", **body}))
        while not (job := http.get(url).json())["ended_at"]:
            time.sleep(1)
        return job["state"] == "finished" and not job["failed"]

    worked = {"build": finishes("/banks/tiny/builds", name="own", activate=True)}
    answer = http.post("/explain?target=0", content=encode(picture())).json()
    worked["explain"] = answer["explanations"][0]["bank"]["name"] == "own"
    # The seeded model may have no evidence for its prediction, whereas rollout always has a peak.
    asked = "/explain?method=rollout&refine=sam&format=coco"
    outlined = http.post(asked, content=SAMPLE.read_bytes())
    worked["sam"] = outlined.is_success and bool(outlined.json()["annotations"])
    worked["sheet"] = http.post("/explain?format=png", content=encode(picture())).is_success
    return worked | {"job": finishes("/jobs"), "audit": finishes("/audits/tiny")}


def built_and_run(folder):
    """Both images are built and started as compose.yaml says, and each feature is used once."""
    for target in ("api", "worker"):
        _build(target)
    services = compose_config(TOKENCX_MODELS="tiny", TOKENCX_API_KEYS="admin:trial")["services"]
    install(folder / "home", TINY)
    class_photos(folder / "photos", 2, 12)
    for volume in ("weights", "redis-socket"):
        (folder / volume).mkdir()
    subprocess.run(["chown", "-R", f"{USER}:{USER}", folder], check=True)
    port = str(free_port())
    with ExitStack() as stack:
        stack.callback(stack.enter_context(_start_redis(services["redis"], folder)).kill)
        addresses = {"0.0.0.0": "127.0.0.1", "8000": port}
        containers, running, checks = {}, {}, {}
        for name in ("api", "worker", "build-worker"):
            containers[name] = container = Container(services[name], folder, addresses)
            stack.callback(_buildah, "rm", container.name)
            checks[f"{name} is unhealthy before it starts"] = not container.is_healthy()
            running[name] = container.start(*services[name]["command"])
            stack.callback(_kill, running[name])
            wait_until(container.is_healthy)
            checks[f"{name} is not root"] = _service_process(running[name]).uids().real == USER
        url = f"http://127.0.0.1:{port}"
        with httpx.Client(base_url=url, auth=("", "trial"), timeout=120, trust_env=False) as http:
            checks |= _use(http)
        listed = containers["api"].output("sh", "-c", RQ_INFO)
        checks["rq info shows both queues"] = all(
            re.search(rf"^worker .* (idle|busy) {name}\.", listed, re.MULTILINE)
            for name in (TASKS, chunk_queue_name("tiny"))
        )
        command = "tokencx explain /photos/0 --format png --out sheets && ls sheets/*.png"
        checks["the working directory is writable"] = (
            containers["worker"].start("sh", "-c", command).wait() == 0
        )
        font = ("ls", "/usr/share/fonts/truetype/dejavu/DejaVuSans.ttf")
        checks["the worker has the font"] = containers["worker"].start(*font).wait() == 0
        torch = ("python", "-c", "import importlib.util as u; assert not u.find_spec('torch')")
        checks["the API has no torch"] = containers["api"].start(*torch).wait() == 0
        for name in reversed(running):
            _service_process(running[name]).terminate()
            checks[f"{name} stops cleanly"] = running[name].wait(60) == 0
    sizes = json.loads(_buildah("images", "--json"))
    figures = {image["names"][0]: image["size"] for image in sizes if image["names"]}
    return all(checks.values()), {"failed": [k for k, ok in checks.items() if not ok]} | figures
