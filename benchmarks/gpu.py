"""The GPU checks and benchmark: `python benchmarks/gpu.py`.

It needs only torch, timm, triton and safetensors: no install, no network and no weights.
With `--rehearse` it runs on a CPU, with a small model and Triton's interpreter. That shows that
the script works, and measures nothing.
"""

import argparse
import os
import sys
from functools import partial
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "worker")]
if "--rehearse" in sys.argv:
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported

import torch  # noqa: E402

from benchmarks.timing import Call, report  # noqa: E402
from tokencx_worker.engine.bases import SeededBank, load_tables  # noqa: E402
from tokencx_worker.engine.evidence import compute_evidence  # noqa: E402
from tokencx_worker.engine.networks import seeded_network  # noqa: E402
from tokencx_worker.engine.plain import Engine  # noqa: E402
from tokencx_worker.engine.recipes import RECIPES  # noqa: E402
from tokencx_worker.engine.solvers.active_set import active_set  # noqa: E402
from tokencx_worker.engine.solvers.nnls import Tables  # noqa: E402
from tokencx_worker.engine.solvers.nnls_triton import solve_fused  # noqa: E402
from tokencx_worker.engine.tuned.checked import compare, cuda_engine, seeded_pixels  # noqa: E402
from tokencx_worker.engine.tuned.fused import FusedEngine  # noqa: E402
from tokencx_worker.engine.vit import SplitViT  # noqa: E402

ARCHITECTURES = ("deit_base_distilled_patch16_224", "vit_base_patch16_224")
HALF = (0.5, 0.5, 0.5)


def check_kernel(vit: SplitViT, block: int) -> None:
    """Against the active-set method in float64, which the tests hold to scipy."""
    pixels, slots = seeded_pixels(2, vit.size).to(vit.device), torch.tensor([1, 0]).to(vit.device)
    evidence = compute_evidence(vit, pixels, slots[:, None], block).evidence[:, 0]
    for rank in (rank for rank in (1, 4, 8, 25, 128) if 4 * rank <= vit.channels):
        tables = load_tables(SeededBank(2, vit.channels, rank), [0, 1])
        tables = Tables(*(part.to(vit.device) for part in tables))
        for rows, slot, ours in zip(
            evidence, slots, solve_fused(evidence, tables, slots), strict=True
        ):
            columns = tables.columns[slot].double()
            projected = rows.double() @ columns.T
            exact = active_set(columns @ columns.T, projected, torch.zeros_like(projected))
            torch.testing.assert_close(ours.T.double(), exact, atol=1e-4, rtol=0)
        print(f"ok: the kernel is exact at rank {rank}")


def check_no_waiting(tuned: FusedEngine, bank: SeededBank, block: int) -> None:
    resident = tuned.resident.get(bank)
    for images, targets in [(1, 1), (64, 1), (4, 5)]:
        inputs = seeded_pixels(images, tuned.vit.size), torch.full((images, targets), -1)
        tuned.explain(*inputs, bank, block)
        torch.cuda.set_sync_debug_mode("error")
        tuned.queue(*inputs, resident, block)
        torch.cuda.set_sync_debug_mode("default")
        tuned.wait()
    print("ok: no host synchronisation inside a batch")


def check_out_of_memory(tuned: FusedEngine, bank: SeededBank, block: int) -> None:
    inputs = seeded_pixels(256, tuned.vit.size), torch.full((256, 1), -1)
    torch.cuda.empty_cache()
    failures = torch.cuda.memory_stats()["num_ooms"]
    room = torch.cuda.memory_reserved() + 2**28
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    found = tuned.explain(*inputs, bank, block)
    torch.cuda.set_per_process_memory_fraction(1.0)
    if torch.cuda.memory_stats()["num_ooms"] == failures or len(found.logits) != 256:
        raise SystemExit("The batch did not run out of memory, or lost images.")
    print("ok: a batch that does not fit is halved")


def device_peak_mb(call: Call) -> float:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return (torch.cuda.max_memory_allocated() - before) / 1e6


def measure(tuned: FusedEngine, bank: SeededBank, block: int, batch: int, rounds: int) -> None:
    """The explanation counts its copies to and from the host. The forward pass has none."""
    vit = tuned.vit
    pixels, targets = seeded_pixels(batch, vit.size), torch.full((batch, 1), -1)
    images = vit.normalise(pixels.to(vit.device)).to(vit.dtype)
    found = compute_evidence(vit, pixels.to(vit.device), targets.to(vit.device), block)
    resident = tuned.resident.get(bank)
    slots = resident.slot_of_class[found.targets[:, 0]]

    def waited(call: Call) -> Call:
        return lambda: (call(), tuned.wait())

    contenders = {
        "timm forward pass": waited(partial(torch.inference_mode()(vit.network), images)),
        "tokencx": partial(tuned.explain, pixels, targets, bank, block),
        "NNLS alone": waited(partial(solve_fused, found.evidence[:, 0], resident.tables, slots)),
    }
    memory = device_peak_mb if vit.device.type == "cuda" else lambda call: float("nan")
    times = report(f"Batch {batch}, {vit.dtype}", contenders, rounds, memory)
    _, ours, solver = (sorted(values)[rounds // 2] for values in times.values())
    print(f"  {1e3 * batch / ours:.0f} explanations a second; NNLS takes {solver / ours:.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true")
    real = not parser.parse_args().rehearse
    if real and not torch.cuda.is_available():
        raise SystemExit("torch sees no CUDA device; --rehearse runs without one.")
    print(torch.cuda.get_device_name() if real else "A rehearsal", f"torch {torch.__version__}")
    small = {} if real else {"img_size": 64, "embed_dim": 48, "depth": 4, "num_heads": 3}
    block = 9 if real else 2
    for architecture in ARCHITECTURES:
        network = seeded_network(architecture, **small).to("cuda:0" if real else "cpu")
        vit = SplitViT(network, HALF, HALF)
        check_kernel(vit, block)
        tuned = cuda_engine(vit, 128, block) if real else FusedEngine(vit, batch=2)
        for recipe in RECIPES:
            compare(tuned, Engine(vit, batch=32), block, recipe)
        print(f"ok: the tuned path agrees with the plain one on {architecture}")
    bank = SeededBank(vit.classes, vit.channels, rank=8)
    for batch in (1, 8, 32, 128, 256) if real else (3,):
        measure(tuned, bank, block, batch, rounds=31 if real else 3)
    if real:
        check_no_waiting(tuned, bank, block)
        check_out_of_memory(tuned, bank, block)


if __name__ == "__main__":
    main()
