"""The services of `compose.yaml` with no container engine.

Each image's lock file goes into a clean environment, and each service and health check runs with
the command and the variables that `docker compose config` gives. Only what a container would
isolate is changed: paths go under one folder, and addresses to free ports of 127.0.0.1.
"""

import os
import re
import subprocess
import sys
from contextlib import ExitStack

import httpx

from tests.api.support import encode, picture, wait_until
from tests.conftest import TINY
from tests.deploy.cluster import (
    ROOT,
    class_photos,
    compose_config,
    find_program,
    free_port,
    job_when,
    submitted,
)
from tests.slow.deployment.rig import install


def _environment(folder, lock, project):
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    pip = [folder / "bin/pip", "install", "--quiet", "--no-deps", "--no-compile"]
    subprocess.run([*pip, "-r", ROOT / "requirements" / lock], check=True)
    subprocess.run([*pip, ROOT / project], check=True)
    return folder / "bin"


def clean_environments(folder):
    given = {"TOKENCX_MODELS": "tiny", "TOKENCX_API_KEYS": "admin:trial"}
    services, ports = compose_config(**given)["services"], (free_port(), free_port())
    images = {
        "api": _environment(folder / "api", "api.lock", "packaging/slim"),
        "worker": _environment(folder / "worker", "runtime.lock", "."),
        None: os.path.dirname(find_program("redis-server")),  # noqa: PTH120
    }
    install(folder / "var/lib/tokencx", TINY)
    class_photos(folder / "photos", 2, 4)

    def moved(text, name):
        text = re.sub(r"^/tmp/", f"{folder}/{name}/", text)
        text = re.sub(r"^/(var|photos)\b", rf"{folder}/\1", text).replace("0.0.0.0", "127.0.0.1")
        return text.replace("redis:6379", f"127.0.0.1:{ports[0]}").replace("8000", str(ports[1]))

    def launch(name, command, **options):
        service = services[name]
        variables = {k: moved(v, name) for k, v in service.get("environment", {}).items() if v}
        variables["PATH"] = f"{images[service.get('build', {}).get('target')]}:/usr/bin:/bin"
        words = [moved(word, name) for word in command]
        if name == "redis":
            place = ["--port", str(ports[0]), "--bind", "127.0.0.1"]
            words[1:1] = place if words[0] == "redis-server" else ["-p", str(ports[0])]
        (folder / name).mkdir(exist_ok=True)
        return subprocess.Popen(words, env=variables, cwd=folder / name, **options)

    def is_healthy(name):
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        return launch(name, services[name]["healthcheck"]["test"][1:], **quiet).wait() == 0

    with ExitStack() as stack:
        sick_at_first, running = not any(map(is_healthy, services)), {}
        for name in ("redis", "api", "worker", "build-worker"):
            running[name] = launch(name, services[name]["command"], stdout=subprocess.DEVNULL)
            stack.callback(running[name].kill)
            wait_until(lambda name=name: is_healthy(name))
        url = f"http://127.0.0.1:{ports[1]}"
        http = stack.enter_context(httpx.Client(base_url=url, auth=("", "trial"), timeout=120))
        body = {"folder": ".", "name": "own", "activate": True}
        build = job_when(http, submitted(http.post("/banks/tiny/builds", json=body)))["state"]
        job = job_when(http, submitted(http.post("/jobs", json={"folder": "."})))
        answer = http.post("/explain?target=0", content=encode(picture())).json()
        formats = ("png", "coco", "cvat", "labelme", "label_studio")
        statuses = {
            http.post(f"/explain?format={f}", content=encode(picture())).status_code
            for f in formats
        }
        codes = {
            name: running[name].terminate() or running[name].wait(60) for name in reversed(running)
        }
    has_torch = bool(list(folder.glob("api/lib/*/site-packages/torch")))
    seen = build, job["done"] - job["failed"], answer["explanations"][0]["bank"]["name"], statuses
    met = seen == ("finished", 8, "own", {200}) and not (has_torch or any(codes.values()))
    return met and sick_at_first, {"build": build, "torch_in_api": has_torch, "exit_codes": codes}
