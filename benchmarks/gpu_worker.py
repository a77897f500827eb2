"""The worker's own loading and batching loop, on two seeded models in a scratch home."""

import asyncio
import statistics
import tempfile
import time
from pathlib import Path

from safetensors.torch import save_file

from benchmarks.gpu_checks import VIT, Scale
from tokencx_bank_store import BankConfig, BankStore
from tokencx_core.catalog import ModelSpec, model_folder
from tokencx_core.settings import Settings
from tokencx_core.tasks import Task
from tokencx_worker.engine.concepts.bases import SeededBank
from tokencx_worker.engine.networks import seeded_network
from tokencx_worker.engine.tuned.checked import seeded_pixels
from tokencx_worker.serving.embedded import EmbeddedQueue


def add_model(home: Path, name: str, classes: int, scale: Scale) -> ModelSpec:
    arguments = scale.arguments | {"num_classes": classes}
    network = seeded_network(VIT, **arguments)
    spec = ModelSpec(
        name=name,
        architecture=VIT,
        architecture_args=arguments,
        input_size=network.patch_embed.img_size[0],
        patch_size=16,
        channels=network.embed_dim,
        block=scale.block,
        labels=tuple(f"class {number}" for number in range(classes)),
    )
    (folder := model_folder(home, name)).mkdir(parents=True)
    (folder / "model.json").write_text(spec.model_dump_json())
    save_file(network.state_dict(), folder / "model.safetensors")
    store = BankStore(home)
    config = BankConfig(model=name, rank=8, recipe="parts", block=spec.block, fingerprint=None)
    with store.draft(spec, "seeded", config) as draft:
        for class_id, basis in enumerate(SeededBank(classes, spec.channels, 8).bases):
            draft.add_class(class_id, basis, [], {})
        draft.finish()
    store.activate(spec, "seeded")
    return spec


async def drive(queue: EmbeddedQueue, side: int, scale: Scale) -> str:
    await queue.start()
    while any(status.state == "loading" for status in await queue.models()):  # noqa: ASYNC110
        await asyncio.sleep(0.05)
    pixels = seeded_pixels(1, (side, side))[0].numpy()
    both = await queue.explain(Task(pixels, "two", top_k=3))
    if len(both.explanations) != 2:
        raise RuntimeError("top_k=3 did not give both classes of a model that has two")
    alone = []
    for _ in range(scale.rounds):
        started = time.perf_counter()
        await queue.explain(Task(pixels, "many"))
        alone.append(1e3 * (time.perf_counter() - started))
    tasks = [Task(pixels, "many")] * (scale.batches[-1] * scale.rounds)
    started = time.perf_counter()
    outcomes = await asyncio.gather(*map(queue.explain, tasks))
    rate = len(tasks) / (time.perf_counter() - started)
    await queue.close()
    return (
        f"a lone request: {statistics.median(alone):.1f} ms; {rate:.0f} explanations a second, "
        f"in batches of {statistics.mean(outcome.batch_size for outcome in outcomes):.0f}"
    )


def run_worker(scale: Scale) -> str:
    with tempfile.TemporaryDirectory() as folder:
        spec = add_model(Path(folder), "many", 1000 if scale.is_real else 10, scale)
        add_model(Path(folder), "two", 2, scale)
        settings = Settings(
            home=Path(folder),
            models=("many", "two"),
            device="cuda",
            max_batch=scale.batches[-1],
            max_queue=scale.batches[-1] * scale.rounds,
        )
        return asyncio.run(drive(EmbeddedQueue(settings, takes_jobs=False), spec.photo_side, scale))
