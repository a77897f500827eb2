"""What `gpu.py` runs. A check raises, or returns its figures as one line."""

import copy
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module

import torch
from torch import Tensor

from benchmarks.timing import Call, report
from tokencx_worker.engine.concepts.bases import SeededBank, load_tables
from tokencx_worker.engine.concepts.evidence import compute_evidence, most_likely
from tokencx_worker.engine.concepts.recipes import RECIPES
from tokencx_worker.engine.networks import seeded_network
from tokencx_worker.engine.networks.vit import SplitViT
from tokencx_worker.engine.plain import Engine
from tokencx_worker.engine.solvers.active_set import active_set
from tokencx_worker.engine.solvers.nnls import Tables
from tokencx_worker.engine.solvers.nnls_triton import solve_fused
from tokencx_worker.engine.tuned.checked import choose_engine, compare, seeded_pixels
from tokencx_worker.engine.tuned.cuda import CudaEngine

VIT, DEIT = "vit_base_patch16_224", "deit_base_distilled_patch16_224"
HALF = (0.5, 0.5, 0.5)


class Skipped(Exception):
    pass


@dataclass(frozen=True)
class Scale:
    is_real: bool
    arguments: dict[str, int]  # of the network
    block: int
    largest_pass: int
    batches: tuple[int, ...]
    rounds: int
    photos: int  # of an audit and a repair

    def vit(self, architecture: str = VIT) -> SplitViT:
        return SplitViT(seeded_network(architecture, **self.arguments).to("cuda:0"), HALF, HALF)

    def engine(self, vit: SplitViT) -> CudaEngine:
        """Checked and warm, as a worker has it when it says that it is ready."""
        engine = choose_engine(vit, batch=self.largest_pass, block=self.block, precision="auto")
        if not isinstance(engine, CudaEngine):
            raise RuntimeError("the tuned path failed its check at start; see the log above")
        return engine

    def needs_card(self) -> None:
        if not self.is_real:
            raise Skipped("it needs a real card")


REAL = Scale(True, {}, 9, 128, (1, 8, 32, 128, 256), 31, 400)
REHEARSAL = Scale(False, {"img_size": 64, "embed_dim": 48, "depth": 3}, 1, 1, (1, 2), 2, 40)


def bank_for(vit: SplitViT, rank: int = 8) -> SeededBank:
    return SeededBank(vit.classes, vit.channels, rank, recipe="parts")


def request(vit: SplitViT, images: int, top_k: int = 1) -> tuple[Tensor, Tensor]:
    return seeded_pixels(images, vit.size), torch.tensor([most_likely(top_k)] * images)


def milliseconds(call: Call) -> float:
    started = time.perf_counter()
    call()
    return 1e3 * (time.perf_counter() - started)


def check_kernel(scale: Scale) -> str:
    """Against the active-set method in float64, which the tests hold to scipy."""
    vit, errors = scale.vit(), []
    pixels, slots = seeded_pixels(2, vit.size).to(vit.device), torch.tensor([1, 0]).to(vit.device)
    evidence = compute_evidence(vit, pixels, slots[:, None], scale.block).evidence[:, 0]
    ranks = [rank for rank in (1, 4, 8, 16, 25, 32) if 4 * rank <= vit.channels]
    for rank in ranks:
        tables = load_tables(SeededBank(2, vit.channels, rank), [0, 1])
        tables = Tables(*(part.to(vit.device) for part in tables))
        found = solve_fused(evidence, tables, slots)
        for rows, slot, ours in zip(evidence, slots, found, strict=True):
            columns = tables.columns[slot].double()
            projected = rows.double() @ columns.T
            exact = active_set(columns @ columns.T, projected, torch.zeros_like(projected))
            errors.append(float((ours.T - exact).abs().max()))
    if not all(error <= 1e-4 for error in errors):
        raise RuntimeError(f"the kernel is off by {errors} at ranks {ranks}")
    return f"{torch.cuda.get_device_name()}: off by {max(errors):.0e} at most, to rank {ranks[-1]}"


def check_two_models(scale: Scale) -> str:
    """Each must still agree with the plain path after the other was loaded, and dropped."""
    models, figures = [], []
    for architecture in (VIT, DEIT):
        before, started = _held_mb(), time.perf_counter()
        models.append((vit := scale.vit(architecture), scale.engine(vit)))
        figures.append(f"{_held_mb() - before:.0f} MB in {time.perf_counter() - started:.0f} s")
    del vit
    while models:
        for recipe in RECIPES:
            for at in range(len(models)):
                compare(models[at][1], Engine(models[at][0], batch=32), scale.block, recipe)
        del models[0]
        _held_mb()
    return f"the first, with the shared graph pool, takes {figures[0]}; the second {figures[1]}"


def check_cold(scale: Scale) -> str:
    """Every batch size once, and other ranks and targets. The second time shows what it waited."""
    engine = scale.engine(vit := scale.vit())
    bank, (pixels, targets) = bank_for(vit), request(vit, scale.batches[-1])
    engine.resident.get(bank)
    explain = partial(engine.explain, block=scale.block)
    calls = {
        f"batch {size}": partial(explain, pixels[:size], targets[:size], bank)
        for size in range(1, len(pixels) + 1)
    }
    for size in scale.batches[:-1]:
        calls[f"batch {size}, top_k=3"] = partial(explain, *request(vit, size, 3), bank)
    for rank in (1, 5, 25, 40):
        other = SeededBank(1, vit.channels, rank)
        calls[f"rank {rank}"] = partial(explain, pixels[:1], targets[:1] + 1, other)
    calls["no bank"] = partial(explain, pixels[:3], targets[:3], None)
    cold, warm = ({name: milliseconds(call) for name, call in calls.items()} for _ in range(2))
    slowest = max(cold, key=cold.__getitem__)
    waited = max(cold, key=lambda name: cold[name] - warm[name])
    figures = (
        f"slowest: {slowest}, {cold[slowest]:.0f} ms; "
        f"longest wait: {waited}, {cold[waited] - warm[waited]:.0f} ms more than warm"
    )
    if scale.is_real and cold[waited] - warm[waited] > 250:
        raise RuntimeError(figures)
    return figures


def measure_speed(scale: Scale) -> str:
    """The explanation counts its copies to and from the host. The forward pass has none."""
    engine, figures = scale.engine(scale.vit()), {}
    vit, bank = engine.network, bank_for(engine.network)
    resident = engine.resident.get(bank)
    plain = copy.deepcopy(vit.network).to(vit.dtype)  # the engine keeps its head in float32

    def waited(call: Callable[..., object], *arguments: object) -> Call:
        return lambda: (call(*arguments), engine.wait())

    for batch in scale.batches:
        pixels, targets = request(vit, batch)
        images = vit.normalise(pixels.to(vit.device)).to(vit.dtype)
        found = compute_evidence(vit, pixels.to(vit.device), targets.to(vit.device), scale.block)
        slots = resident.slot_of_class[found.targets[:, 0]]
        contenders = {
            "timm forward pass": waited(torch.no_grad()(plain), images),
            "tokencx": partial(engine.explain, pixels, targets, bank, scale.block),
            "NNLS alone": waited(solve_fused, found.evidence[:, 0], resident.tables, slots),
        }
        memory = _peak_mb if scale.is_real else lambda call: float("nan")
        times = report(f"Batch {batch}, {vit.dtype}", contenders, scale.rounds, memory)
        figures[batch] = [statistics.median(values) for values in times.values()]
    forward, ours, solver = figures[batch]
    return (
        f"batch 1: {figures[1][1]:.1f} ms; batch {batch}: {1e3 * batch / ours:.0f} explanations a "
        f"second, {ours / forward:.2f} forward passes in {vit.dtype}, NNLS {solver / ours:.1%}"
    )


def with_the_service(module: str, name: str, scale: Scale) -> str:
    """Run a check from a module that imports more than the engine does."""
    try:
        check = getattr(import_module(f"benchmarks.{module}"), name)
    except ModuleNotFoundError as error:
        raise Skipped(f"it needs the service's packages, and {error.name} is missing") from error
    return check(scale)


def check_no_waiting(scale: Scale) -> str:
    scale.needs_card()
    engine = scale.engine(vit := scale.vit())
    resident = engine.resident.get(bank_for(vit))
    for images, top_k in [(1, 1), (37, 1), (3, 5)]:
        inputs = request(vit, images, top_k)
        torch.cuda.set_sync_debug_mode("error")
        engine.queue(*inputs, resident, scale.block)
        torch.cuda.set_sync_debug_mode("default")
        engine.wait()
    return "the host waits for nothing inside a batch"


def check_out_of_memory(scale: Scale) -> str:
    scale.needs_card()
    engine = scale.engine(vit := scale.vit())
    room = 1e6 * _held_mb() + 2**28
    failures = torch.cuda.memory_stats()["num_ooms"]
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    found = engine.explain(*request(vit, 256), bank_for(vit), scale.block)
    failures = torch.cuda.memory_stats()["num_ooms"] - failures
    if not failures or len(found.logits) != 256:
        raise RuntimeError("the batch did not run out of memory, or lost images")
    return f"a batch that did not fit was halved {failures} times, and is whole"


def _held_mb() -> float:
    """Without what torch merely keeps for reuse."""
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved() / 1e6


def _peak_mb(call: Call) -> float:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return (torch.cuda.max_memory_allocated() - before) / 1e6


CHECKS: dict[str, Callable[[Scale], str]] = {
    "kernel": check_kernel,
    "speed": measure_speed,
    "cold": check_cold,
    "two-models": check_two_models,
    "worker": partial(with_the_service, "gpu_worker", "run_worker"),
    **{
        feature: partial(with_the_service, "gpu_features", f"check_{feature}")
        for feature in ("contributions", "outlines", "audit", "repair")
    },
    "no-waiting": check_no_waiting,
    "out-of-memory": check_out_of_memory,
}
