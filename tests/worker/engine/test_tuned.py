"""The tuned engines. Without a GPU the kernel runs in Triton's interpreter."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.problems import assert_optimal, problem, seeds
from tokencx_worker.engine.concepts.bases import SeededBank, TableCache, load_tables, size_in_bytes
from tokencx_worker.engine.concepts.evidence import compute_evidence
from tokencx_worker.engine.concepts.scores import concept_maps
from tokencx_worker.engine.concepts.versus import RUNNER_UP, rivals
from tokencx_worker.engine.networks import seeded_network
from tokencx_worker.engine.networks.heads import ranked
from tokencx_worker.engine.networks.vit import SplitViT
from tokencx_worker.engine.plain import Engine
from tokencx_worker.engine.solvers.nnls import Tables, prepare
from tokencx_worker.engine.tuned import checked

pytest.importorskip("triton", reason="Triton is built for Linux only")

from tokencx_worker.engine.solvers.nnls_triton import solve_fused
from tokencx_worker.engine.tuned.fused import FusedEngine

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
GPU_SCRIPT = Path(__file__).parents[3] / "benchmarks" / "gpu.py"
on_the_host = pytest.mark.skipif(DEVICE == "cuda", reason="benchmarks/gpu.py covers this on a GPU")


def small_vit(device="cpu", dtype=torch.float32):
    network = seeded_network("vit_tiny_patch16_224", img_size=64, embed_dim=48, depth=4)
    return SplitViT(network.to(device, dtype), (0.5,) * 3, (0.5,) * 3)


def assert_kernel_is_optimal(problems, slots, unique=True):
    tables = prepare(torch.from_numpy(np.stack([basis for _, basis in problems])))
    assert tables.regular.all()
    evidence = torch.from_numpy(np.stack([problems[slot][0] for slot in slots])).to(DEVICE)
    tables = Tables(*(part.to(DEVICE) for part in tables))
    found = solve_fused(evidence, tables, torch.tensor(slots, device=DEVICE)).cpu()
    for activations, slot in zip(found, slots, strict=True):
        assert_optimal(activations.T, *problems[slot], unique=unique)


@pytest.mark.slow
@settings(max_examples=15)
@given(seeds, st.integers(1, 25), st.integers(2, 40))
def test_the_kernel_matches_scipy_with_a_basis_for_each_image(seed, rank, patches):
    problems = [problem(seed + i, rank, channels=150, patches=patches) for i in range(2)]
    assert_kernel_is_optimal(problems, [1, 0, 1])


def test_the_kernel_matches_scipy_at_the_highest_rank():
    assert_kernel_is_optimal([problem(0, 128, channels=768, power=12)], [0])


def test_the_kernel_takes_equal_and_zero_columns():
    evidence, basis = problem(0, 6)
    basis[:, 1], basis[:, 4] = 0, basis[:, 2]
    assert_kernel_is_optimal([(evidence, basis)], [0], unique=False)


COMPILE = """
import triton
from triton.backends.compiler import GPUTarget
from tokencx_worker.engine.solvers.nnls_triton import KERNEL_RANKS, kernel_sizes, nnls_kernel

sizes = kernel_sizes(196, 768, KERNEL_RANKS[-1])
del sizes["RANK"]
types = dict.fromkeys(nnls_kernel.arg_names, "*fp32")
types |= {"slots": "*i64", "steps": "*i32", "RANK": "i32"}
source = triton.compiler.ASTSource(nnls_kernel, types | dict.fromkeys(sizes, "constexpr"), sizes)
for capability in (75, 90):
    kernel = triton.compile(source, target=GPUTarget("cuda", capability, 32))
    assert kernel.asm["cubin"] and "tf32" not in kernel.asm["ptx"]
    assert kernel.metadata.shared <= 64 * 1024
"""


@pytest.mark.slow
def test_the_largest_kernel_compiles_for_a_t4_and_an_h100_without_tf32(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", COMPILE], env=environment, check=True)


@on_the_host
@pytest.mark.parametrize("resident_classes", [0, 2, 50])
def test_the_fused_engine_matches_the_plain_one_whatever_is_resident(resident_classes):
    vit, bank = small_vit(), SeededBank(8, 48, rank=3)
    bank.bases[1, :, 2] = bank.bases[1, :, 0] + 1e-2 * bank.bases[1, :, 2]  # nearly parallel
    budget = 2 * (resident_classes + 1) * size_in_bytes(load_tables(bank, [0]))
    fused, pixels = (
        FusedEngine(vit, batch=2, cache_bytes=budget),
        checked.seeded_pixels(3, vit.size),
    )
    for targets in ([[0, 1], [7, 500], [-1, 6]], [[7, 6], [5, 0], [4, 7]], [[6, 7]] * 3):
        inputs = pixels, torch.tensor(targets), bank, 2
        torch.testing.assert_close(
            fused.explain(*inputs), Engine(vit).explain(*inputs), atol=1e-4, rtol=0
        )
        assert fused.resident.used <= budget
    solved = fused.queue(
        pixels[:1], torch.tensor([[7, 500, 1]]), fused.resident.get(bank), 2
    ).solved
    assert solved.tolist() == [resident_classes > 0, False, False]


def test_both_caches_stay_within_their_budget_over_many_banks():
    host, device = TableCache(5000), FusedEngine(small_vit(), batch=1, cache_bytes=5000).resident
    for seed in range(6):
        bank = SeededBank(8, 48, rank=3, seed=seed)
        for class_id in bank.class_ids:
            assert torch.equal(
                host.get(bank, class_id).energy_form, load_tables(bank, [class_id]).energy_form
            )
        device.get(bank)
        assert 0 < host.used <= 5000
        assert 0 < device.used <= 5000


def test_a_bfloat16_pass_reads_no_value_and_gives_float32_evidence():
    """A meta tensor has no values, so whatever would make the host wait raises here."""
    vit = small_vit("meta", torch.bfloat16)
    pixels = torch.empty(2, 64, 64, 3, dtype=torch.uint8, device="meta")
    found = compute_evidence(vit, pixels, torch.full((2, 3), -1, device="meta"), 2)
    activations, gram = torch.empty(6, 4, 16, device="meta"), torch.empty(6, 4, 4, device="meta")
    maps = concept_maps(activations, gram, found.evidence.flatten(0, 1))
    assert {part.dtype for part in (found.logits, found.evidence, *maps)} == {torch.float32}


@pytest.mark.parametrize("pooling", ["token", "avg", "map"])
def test_in_bfloat16_the_head_tells_apart_classes_that_differ_by_less_than_its_step(pooling):
    network = seeded_network(
        "vit_tiny_patch16_224", img_size=64, embed_dim=48, depth=4, global_pool=pooling
    )
    network.head.weight[:2] = network.head.weight[0].clone()
    network.head.bias[:2] = torch.tensor([40, 40.01])
    half = checked.in_half_precision(SplitViT(network, (0.5,) * 3, (0.5,) * 3), torch.bfloat16)
    found = Engine(half).explain(
        checked.seeded_pixels(2, half.size), torch.full((2, 1), -1), None, 2
    )
    assert half.dtype == torch.bfloat16 and found.targets.tolist() == [[1], [1]]
    assert found.logits[:, :2].diff().flatten().tolist() == pytest.approx([0.01] * 2, abs=1e-4)


def test_tied_logits_rank_alike_for_the_target_the_rival_and_the_predictions():
    logits = torch.randint(3, (200, 1000), generator=torch.Generator().manual_seed(0)).float()
    expected = torch.from_numpy(np.argsort(-logits.numpy(), kind="stable"))
    for count in (1, 2, 5):
        assert torch.equal(ranked(logits, "softmax", count), expected[:, :count])
    runner_up = rivals(logits, expected[:, :1], torch.full((200,), RUNNER_UP))
    assert torch.equal(runner_up, expected[:, 1:2])


@on_the_host
def test_bfloat16_passes_the_check_at_start():
    tuned = FusedEngine(checked.in_half_precision(small_vit(), torch.bfloat16), batch=8)
    assert checked.tuned_or_plain(lambda: tuned, Engine(small_vit()), 2) is tuned


@on_the_host
@pytest.mark.parametrize(
    "fault", [lambda a: a.flip(0), lambda a: a.flip(2), lambda a: 2 * a, lambda a: a * torch.nan]
)
def test_a_wrong_kernel_is_reported_loudly_and_not_used(monkeypatch, caplog, fault):
    wrong = "tokencx_worker.engine.tuned.fused.solve_fused"
    monkeypatch.setattr(wrong, lambda *inputs: fault(solve_fused(*inputs)))
    plain = Engine(small_vit())
    assert checked.tuned_or_plain(lambda: FusedEngine(plain.network, batch=8), plain, 2) is plain
    assert [record.levelname for record in caplog.records] == ["ERROR"]
    assert "Mismatch" in caplog.text


def test_out_of_memory_halves_the_batch_and_fails_only_what_does_not_fit_alone(monkeypatch):
    vit, bank, trunk = small_vit(), SeededBank(1000, 48, rank=3), SplitViT.trunk
    inputs = checked.seeded_pixels(7, vit.size), torch.full((7, 1), -1), bank, 2
    expected, tried = Engine(vit).explain(*inputs), []

    def cramped(self, images, block):
        tried.append(len(images))
        if len(images) > room:
            raise torch.OutOfMemoryError
        return trunk(self, images, block)

    monkeypatch.setattr(SplitViT, "trunk", cramped)
    room = 2
    torch.testing.assert_close(Engine(vit, batch=8).explain(*inputs), expected, atol=1e-4, rtol=0)
    assert tried == [7, 3, 1, 2, 4, 2, 2]
    room = 0
    with pytest.raises(torch.OutOfMemoryError):
        Engine(vit).explain(*inputs)


BARE_HOST = """
import runpy, sys
for name in ["fastapi", "pydantic", "pyarrow", "scipy", "sklearn", "redis", "tokencx_core"]:
    sys.modules[name] = None
sys.argv = sys.argv[1:]
script = runpy.run_path(sys.argv[0])
script["CHECKS"]["kernel"] = lambda scale: __import__("os").abort()
script["main"]()
"""


def table_of(*command):
    mode = [] if DEVICE == "cuda" else ["--rehearse"]
    done = subprocess.run([sys.executable, *command, *mode], stdout=subprocess.PIPE, text=True)
    rows = done.stdout.rpartition(" figures\n")[2].splitlines()
    return done.returncode, dict(row.split()[:2] for row in rows)


@pytest.mark.slow
def test_the_gpu_script_passes():
    code, table = table_of(GPU_SCRIPT)
    assert code == 0
    assert {name for name, state in table.items() if state != "ok"} <= {
        "no-waiting",
        "out-of-memory",
    }
    assert {"kernel", "worker", "contributions", "outlines", "audit", "repair"} <= table.keys()


@pytest.mark.slow
def test_the_gpu_script_goes_on_after_a_crash_and_needs_none_of_the_services_packages():
    found = table_of("-c", BARE_HOST, GPU_SCRIPT, "kernel", "speed", "worker")
    assert found == (1, {"kernel": "FAILED", "speed": "ok", "worker": "skipped"})
