"""Answers with known maps, servers that follow a script, and a rasteriser that is not ours."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
from pycocotools import mask as coco_mask

from tests.conftest import TINY
from tokencx_bank_store import BankStore
from tokencx_core.classes import imagenet_classes
from tokencx_core.jobs.chunks import Chunk, store
from tokencx_core.jobs.store import Jobs
from tokencx_core.preparing import task_maker
from tokencx_core.regions import Labeled, find_regions
from tokencx_core.regions.refined import encode_outline
from tokencx_core.schemas.answer import ExplainAnswer, Outline
from tokencx_core.schemas.options import ModelOptions, RegionOptions
from tokencx_core.settings import Settings
from tokencx_core.tasks import BankRef, Concepts, Explained, ModelStatus, Outcome, OutlineMap
from tokencx_worker.serving.photos.files import ChunkFiles


def blob(x, y, radius, side=14):
    rows, columns = (np.indices((side, side)) + 0.5) / side
    values = np.exp(-((columns - x) ** 2 + (rows - y) ** 2) / (2 * radius**2))
    return values / values.max()


def answer_with(size=(300, 170), class_id=0, saliency=None, concepts=True):
    """By default the object has two pieces, one of them in a corner of the photo."""
    info = imagenet_classes()[class_id]
    named = {"class_id": class_id, "synset": info.synset, "label": info.label, "probability": 0.9}
    side = 14 if concepts else 224
    maps = blob(0.3, 0.4, 0.13, side), blob(0.95, 0.95, 0.1, side)
    parts = [
        {
            "id": k,
            "name": name,
            "score": 1.0 + k,
            "share": 0.5,
            "heatmap": maps[k].tolist(),
            "peak": {"patch_id": 0, "x": 0, "y": 0},
            "exemplars_url": None,
        }
        for k, name in [(1, "fins"), (0, None)]
    ]
    explanation = {
        **named,
        "logit": 9,
        "concept_source": "bank" if concepts else None,
        "bank": {"name": "first", "sha256": "0", "rank": 2, "block": 2} if concepts else None,
        "explained_variance": 0.5 if concepts else None,
        "saliency": (np.maximum(*maps) if saliency is None else saliency).tolist(),
        "concepts": parts if concepts else [],
    }
    return ExplainAnswer(
        model="tiny",
        method="token_cx" if concepts else "gradient",
        image={"width": size[0], "height": size[1]},
        grid={"rows": 14, "columns": 14},
        predictions=[named],
        explanations=[explanation],
        warnings=[],
        timings_ms={"decode": 0, "queue": 0, "compute": 0},
    )


def outlined(answer, pixels):
    outline = Outline(method="edges", png=encode_outline(pixels.astype(np.uint8) * 255))
    found = answer.explanations[0].model_copy(update={"outline": outline})
    return answer.model_copy(update={"explanations": [found]})


def fill(polygons, width, height):
    flat = [np.ravel(polygon).tolist() for polygon in polygons]
    return coco_mask.decode(coco_mask.merge(coco_mask.frPyObjects(flat, height, width))) > 0


def overlap(first, second):
    return (first & second).sum() / (first | second).sum()


def labeled(answer, name="a.jpg", **options):
    return Labeled(name, answer, find_regions(answer, RegionOptions(**options)))


@contextmanager
def scripted(respond):
    """A server's URL and the requests it got. `respond` gives status, headers and body, or None
    to drop the connection."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            self.body = self.rfile.read(int(self.headers.get("content-length", 0)))
            seen.append(self)
            if reply := respond(self):
                status, headers, body = reply
                self.send_response(status)
                for name, value in {**headers, "Content-Length": len(body)}.items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body)

        do_GET = do_POST = answer

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", seen
        finally:
            server.shutdown()
            thread.join()


class KnownQueue:
    """A worker that sees a goldfish at 60 %, a tench at 30 % and a hen at 1 %, always in the
    same place: the maps of `answer_with`."""

    predictions = ((1, 0.6), (0, 0.3), (8, 0.01), (9, 0.01), (10, 0.01))

    def __init__(self, home, outline=None):
        self.home, self.asked, self.outline = home, [], outline

    async def start(self):
        pass

    async def close(self):
        pass

    async def models(self):
        return [ModelStatus("tiny", "ready", "cpu")]

    def spec_of(self, model):
        return TINY

    async def has_build_worker(self):
        return False

    async def withdraw_job(self, job_id, model):
        pass

    async def submit_job(self, job_id):
        """A job of photos is done at once, as one chunk. Any other kind is left waiting."""
        job, settings = Jobs(self.home).get(job_id), Settings(home=self.home)
        if (record := job.read()).is_task:
            return
        spec, chunk = self.spec_of(record.model), Chunk(job_id, record.model, 0, record.total)
        files = ChunkFiles(settings, settings.decode_memory_bytes, job.folder / "-", chunk, record)
        tasks = files.read(spec, task_maker(spec, ModelOptions(**record.options, bank=record.bank)))
        written = files.write([await self.explain(task) for task in tasks])
        store(job, chunk, written, settings.max_result_bytes)

    async def explain(self, task):
        self.asked.append(task)
        maps = np.float32([blob(0.3, 0.4, 0.13), blob(0.95, 0.95, 0.1)])
        bank = BankStore(self.home).open(TINY, task.bank)
        used = BankRef(bank.name, bank.sha256, bank.rank, TINY.block)
        found = Concepts(np.float32([1, 2]), np.float32([0.5, 0.5]), maps, 0.5, used)
        likely = dict(self.predictions)
        outline = (
            OutlineMap(task.refine, self.outline)
            if task.refine and self.outline is not None
            else None
        )
        explained = [
            Explained(
                class_id, likely.get(class_id, 0), 9, maps.max(axis=0), found, outline=outline
            )
            for class_id in task.targets or [*likely][: task.top_k]
        ]
        return Outcome(self.predictions, tuple(explained), (), 1, 1)
