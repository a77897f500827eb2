"""Wrote `0.1.0/`: the release's surface, one example of all that it stores, and its answers.

It needs the code of commit 740e743 and a redis-server. In a checkout of that commit:

    python -m tests.released.write_examples FOLDER     # with this folder copied into its tests/

The models have seeded weights and the photos are drawn. Stored paths start with /srv/examples.
"""

# ruff: noqa: I001  (these are the import paths of that release)
import asyncio
import base64
import hashlib
import io
import json
import os
import shutil
import sys
import tempfile
import threading
from contextlib import redirect_stdout, suppress
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from tests.api.support import serving, wait_until
from tests.deploy.cluster import RedisServer, job_when, results
from tests.models.support import timm_folder
from tests.released import surface
from tokencx.cli import main
from tokencx_api.redis_queue import RedisQueue
from tokencx_core.broker import wire
from tokencx_core.catalog import find_model
from tokencx_core.errors import UnknownBank
from tokencx_core.images import model_input, read_photo
from tokencx_core.settings import Settings
from tokencx_core.tasks import Task
from tokencx_worker.building.build import BuildPlan, build_bank
from tokencx_worker.embedded import EmbeddedQueue
from tokencx_worker.redis_worker import RedisWorker

NEUTRAL = "/srv/examples"
PHOTO = "photos/shapes/disc/0.png"
ASKED = ["photos/shapes/disc/0.png", "photos/shapes/square/0.png", "photos/stripes/0.png"]
COMMANDS = [
    "models add added --from checkpoint --input-size 32 --crop 0",
    "models probe added photos/shapes --name probed",
    "banks build photos/shapes --model added --name parts --rank 2 --per-class 3 --activate",
    "banks build photos/shapes --model added --name published --rank 2 --per-class 3"
    " --recipe published --no-crops",
    "banks build photos/shapes --model added --name place --kind place --rank 2 --per-class 4"
    " --importance 2 --no-crops",
    "banks build photos/random --model added --name all --kind place --rank 2 --photos 4"
    " --importance 0",
    "banks index photos/shapes --model added --bank published",
    "concepts test --model added --target disc --images photos/shapes/disc --random photos/random"
    " --concept Rayé=photos/stripes --out tested --save",
    "evaluate photos/shapes --model added --out evaluation --photos 2 --steps 4"
    " --method token_cx --method saliency --metric sparseness --metric curves",
    "evaluate photos/shapes --model added --out place-evaluation --kind place --photos 10"
    " --rank 2 --seeds 1 --method gram --metric reconstruction",
    "tokens from-vit photos/shapes --model added --entries 12 --out shapes.safetensors",
    "tokens train shapes.safetensors --out token-run --epochs 2",
    "tokens concepts token-run --samples 2 --top 4 --keep 3",
]
FOLDER_RUN = f"explain {' '.join(ASKED[:2])} --model added --out folder-run --format coco,labelme"
PRINTED = ["models list --json", "banks list --model added --json", "concepts list --json"]
CONCEPT_TEST = {
    "target": "disc",
    "images": "shapes/disc",
    "concepts": {"stripes": "stripes"},
    "random": "random",
}


def draw_photos():
    rng = np.random.default_rng(0)
    for folder, count in (
        ("shapes/disc", 10),
        ("shapes/square", 10),
        ("stripes", 10),
        ("random", 20),
    ):
        Path("photos", folder).mkdir(parents=True)
        for number in range(count):
            paper, ink = (tuple(map(int, rng.integers(256, size=3))) for _ in range(2))
            photo = Image.new("RGB", (48, 40), paper)
            pen, (x, y) = ImageDraw.Draw(photo), map(int, rng.integers(2, 18, size=2))
            if folder == "stripes":
                for left in range(x % 8, 48, 8):
                    pen.rectangle((left, 0, left + 3, 40), ink)
            elif folder == "random":
                pen.polygon(rng.integers(40, size=6).tolist(), ink)
            else:
                (pen.ellipse if "disc" in folder else pen.rectangle)((x, y, x + 20, y + 20), ink)
            photo.save(Path("photos", folder, f"{number}.png"), optimize=True)


def command(line):
    with redirect_stdout(io.StringIO()) as printed:
        assert main(line.split()) == 0, line
    return printed.getvalue()


def answer(client, url, photo=None):
    response = client.post(url, content=Path(photo).read_bytes()) if photo else client.get(url)
    assert response.status_code == 200, response.text
    kind = response.headers["content-type"].partition(";")[0]
    if kind == "application/x-ndjson":
        return [json.loads(line) for line in response.content.splitlines()]
    is_json = kind == "application/json"
    return response.json() if is_json else hashlib.sha256(response.content).hexdigest()


def submit_jobs(client, bank):
    uploads = [("image", (f"é {n}.png", Path(path).read_bytes())) for n, path in enumerate(ASKED)]
    uploads.insert(2, ("image", ("notes.png", b"no photo")))
    build = {"folder": "shapes", "name": bank, "rank": 2, "per_class": 3}
    posts = {
        "uploads": ("/jobs?model=added&target=disc&concepts=Rayé", {"files": uploads}),
        "folder": ("/jobs", {"json": {"folder": "shapes/square", "model": "added"}}),
        "build": ("/banks/added/builds", {"json": build}),
        "concept_test": ("/concepts/added/tests", {"json": CONCEPT_TEST}),
    }
    for kind, (url, body) in posts.items():
        response = client.post(url, **body)
        assert response.status_code == 202, response.text
        yield kind, response.headers["location"]


class GatedQueue(EmbeddedQueue):
    """Answers one photo of each job, and starts no build, until `opened` is set."""

    def __init__(self, settings):
        super().__init__(settings)
        self.opened, self._seen = threading.Event(), set()

    async def explain(self, task):
        if task.request_id in self._seen:
            await asyncio.to_thread(self.opened.wait)
        self._seen.add(task.request_id)
        return await super().explain(task)

    async def offer_build(self, job_id):
        if self.opened.is_set():
            await super().offer_build(job_id)


def leave_a_draft(settings, name):
    """A build that was interrupted after its first class."""

    def interrupt(event):
        if event.label.startswith("square"):
            raise KeyboardInterrupt

    plan = BuildPlan(Path("photos/shapes").resolve(), "added", name, rank=2, per_class=3)
    with suppress(KeyboardInterrupt):
        build_bank(settings, plan, interrupt)


def redis_records(settings, folder):
    """The keys that the API leaves for one waiting task, and the messages of a worker."""
    spec = find_model(settings.home, "added")
    pixels = model_input(read_photo(Path(PHOTO), max_pixels=10**6, max_bytes=10**6), spec)
    task = Task(pixels, "added", (0,), interventions=True, concepts=("Rayé",), digest=spec.digest)

    def text(value):
        return base64.b64encode(value).decode()

    async def leave(queue, redis):
        await queue.start()
        asking = asyncio.create_task(queue.explain(task))
        await asyncio.sleep(1)
        commands = []
        for key in sorted(redis.keys()):
            kind = redis.type(key).decode()
            verb, words = {
                "string": lambda key: ("SET", [redis.get(key)]),
                "list": lambda key: ("RPUSH", redis.lrange(key, 0, -1)),
                "set": lambda key: ("SADD", sorted(redis.smembers(key))),
                "hash": lambda key: ("HSET", [w for p in redis.hgetall(key).items() for w in p]),
            }[kind](key)
            commands.append([verb, key.decode(), *map(text, words)])
        stopping = threading.Event()
        worker = threading.Thread(target=RedisWorker(on_redis, stopping).run)
        worker.start()
        outcome, statuses = await asking, []
        while [status.state for status in statuses] != ["ready"]:
            await asyncio.sleep(0.1)
            statuses = await queue.models()
        stopping.set()
        worker.join()
        await queue.close()
        messages = {"task": task, "outcome": outcome, "statuses": statuses}
        messages["error"] = UnknownBank("There is no such bank.")
        packed = {name: text(wire.pack(value)) for name, value in messages.items()}
        return {"waiting": commands, "replies": f"tokencx-1:replies:{queue._name}", **packed}

    with RedisServer(folder) as server:
        on_redis = Settings(home=settings.home, models=("added",), redis_url=server.url)
        return asyncio.run(leave(RedisQueue(on_redis), server.client))


def write_stored(work, out):
    os.chdir(work)
    os.environ.update(TOKENCX_HOME=f"{work}/home", TOKENCX_DEVICE="cpu", TOKENCX_PRECISION="exact")
    draw_photos()
    timm_folder(Path("checkpoint"), labels=["disc", "square", "étoile"], embed_dim=24)
    for line in COMMANDS:
        command(line)
    settings = Settings(models="added,probed", image_roots=f"{work}/photos", job_window=1)
    with serving(settings) as client:
        client.put("/banks/added/classes/0/concepts/1", json={"name": "bord arrondi é"})
        client.put("/banks/added/classes/-1/concepts/0?bank=all", json={"name": "corner"})
        finished = dict(submit_jobs(client, "by-job"))
        assert {job_when(client, url)["state"] for url in finished.values()} == {"finished"}
        explain = "/explain?model=added&target=disc"
        classes = "/banks/added/classes"
        questions = {
            "added model": ["/models/added", f"{explain}&method=saliency"],
            "probed model": ["/models/probed", "/explain?model=probed&method=saliency"],
            "bank, active pointer and names": [f"{classes}/0", f"{explain}&interventions=true"],
            "bank of the published recipe": [
                f"{classes}/1?bank=published",
                f"{explain}&bank=published",
            ],
            "PLACE bank": [f"{classes}/0?bank=place", f"{explain}&bank=place"],
            "PLACE bank for all": [f"{classes}/-1?bank=all", "/explain?model=added&bank=all"],
            "crops": [
                f"{classes}/{place}/exemplars{part}?{query}"
                for place, query in (
                    (0, "bank=parts"),
                    (-1, "bank=all"),
                    (1, "bank=published&source=index"),
                )
                for part in ("", "/0/1/crop", "/1/1/photo")
            ],
            "saved concept": ["/concepts/added", f"{explain}&concepts=Rayé"],
            "finished jobs": [
                *(f"{url}{part}" for url in finished.values() for part in ("", "/results")),
                f"{finished['concept_test']}/report",
                f"{finished['concept_test']}/report?format=json",
                f"{classes}/1?bank=by-job",
            ],
        }
        answers = {
            subject: {url: answer(client, url, "/explain" in url and PHOTO) for url in urls}
            for subject, urls in questions.items()
        }
    command(FOLDER_RUN)
    printed = {line: json.loads(command(line)) for line in PRINTED}
    printed[PRINTED[0]]["models"] = [m for m in printed[PRINTED[0]]["models"] if not m["built_in"]]

    leave_a_draft(settings, "resumed")
    with serving(settings, queue := GatedQueue(settings)) as client:
        wait_until(lambda: '"loading"' not in client.get("/models").text)
        unfinished = dict(submit_jobs(client, "resumed"))
        for kind in ("uploads", "folder"):
            job_when(client, unfinished[kind], lambda job: job["done"] == 1)
        # What a kill at this moment would leave, less the caches and the reports that are redrawn.
        dropped = shutil.ignore_patterns("checkpoint", "tested", "cache", "*.lock", "lock")
        shutil.copytree(work, out / "stored", ignore=dropped)
        queue.opened.set()
        assert {job_when(client, url)["state"] for url in unfinished.values()} == {"finished"}
        ends = {
            kind: {"url": url, "results": results(client, url)} for kind, url in unfinished.items()
        }
        ends["build"]["first class"] = answer(client, f"{classes}/0?bank=resumed")["diagnostics"]
    for report in (out / "stored").glob("*/*.html"):
        report.unlink()

    empty = [p for p in sorted((out / "stored").rglob("*")) if p.is_dir() and not any(p.iterdir())]
    save(
        out / "expected.json",
        {
            "empty folders": [path.relative_to(out / "stored").as_posix() for path in empty],
            "commands": {"made by": COMMANDS, "folder run": FOLDER_RUN},
            "printed": printed,
            "answers": answers,
            "unfinished jobs": ends,
        },
        depth=3,
    )
    save(out / "redis.json", redis_records(settings, work / "redis"), depth=2)
    for path in (path for path in out.rglob("*") if path.is_file()):
        path.write_bytes(path.read_bytes().replace(bytes(work), NEUTRAL.encode()))


def save(path, value, depth):
    """JSON with a line for each entry, down to `depth`."""

    def text(value, level):
        if level == depth or not isinstance(value, dict | list) or not value:
            return json.dumps(value, ensure_ascii=False)
        if isinstance(value, list):
            return "[\n" + ",\n".join(text(part, depth) for part in value) + "\n]"
        pairs = (f"{text(key, depth)}: {text(part, level + 1)}" for key, part in value.items())
        return "{\n" + ",\n".join(pairs) + "\n}"

    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text(value, 0) + "\n", "utf-8")


if __name__ == "__main__":
    out = Path(sys.argv[1]).resolve()
    for part, depth in (("routes", 3), ("commands", 2), ("variables", 1), ("names", 2)):
        save(out / "surface" / f"{part}.json", getattr(surface, part)(), depth)
    with tempfile.TemporaryDirectory(prefix="", dir="/tmp") as work:
        assert len(work) == len(NEUTRAL)  # which replaces it in files that record their lengths
        write_stored(Path(work), out)
