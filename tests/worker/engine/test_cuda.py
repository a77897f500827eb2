"""The CUDA engine on a pretended card, and the choice of a card."""

import pytest
import torch

from tokencx_worker.engine import cuda as cards
from tokencx_worker.engine.concepts.bases import SeededBank
from tokencx_worker.engine.concepts.recipes import RECIPES
from tokencx_worker.engine.maps import correlation
from tokencx_worker.engine.networks import seeded_network
from tokencx_worker.engine.networks.vit import SplitViT
from tokencx_worker.engine.plain import Engine
from tokencx_worker.engine.tuned.checked import choose_engine, cuda_engine, seeded_pixels

pytest.importorskip("triton", reason="Triton is built for Linux only")
if torch.cuda.is_available():
    pytest.skip("benchmarks/gpu.py covers this on a GPU", allow_module_level=True)

from tests.pretend_cuda import CARD, MixedDevices, pretend_cuda
from tokencx_worker.engine.tuned import cuda
from tokencx_worker.engine.tuned.cuda import CudaEngine


def small_vit(device="cpu", seed=0):
    sizes = {"img_size": 64, "embed_dim": 96, "depth": 3, "num_classes": 6}
    network = seeded_network("vit_tiny_patch16_224", seed, **sizes)
    return SplitViT(network.to(device), (0.5,) * 3, (0.5,) * 3)


def request(images, targets=(-1,), rank=3, seed=0):
    bank = SeededBank(6, 96, rank, seed, recipe="parts")
    return seeded_pixels(images + seed, (64, 64))[seed:], torch.tensor([targets] * images), bank, 1


@pytest.fixture
def few_graphs(monkeypatch):
    monkeypatch.setattr(cuda, "GRAPH_SIZES", (1, 2))
    monkeypatch.setattr(cuda, "_LAUNCHED_STEP", 3)


@pytest.mark.parametrize(
    "fault",
    [
        lambda here, there: here + there,
        lambda here, there: here[there.long()],
        lambda here, there: torch.cat([there[1:].view(1), here]),
        lambda here, there: there.numpy(),
        lambda here, there: torch.rand(2, device=CARD, generator=torch.Generator()),
    ],
)
def test_the_pretended_card_refuses_what_a_real_one_does(fault):
    with pytest.raises(MixedDevices), pretend_cuda():
        fault(torch.ones(2), torch.ones(2).to(CARD))


@pytest.mark.slow
def test_two_models_share_one_stream_and_pool_and_answer_as_the_plain_engine(few_graphs):
    asked = [request(1), request(2, seed=1), request(3), request(1, (4, -1)), request(7, rank=40)]
    expected = [[Engine(small_vit(seed=seed)).explain(*each) for each in asked] for seed in (0, 1)]
    with pretend_cuda() as card:
        engines = [CudaEngine(small_vit(CARD, seed), batch=6, block=1) for seed in (0, 1)]
        for turn, each in enumerate(asked):
            for engine, right in zip(engines, expected, strict=True):
                torch.testing.assert_close(engine.explain(*each), right[turn], atol=1e-3, rtol=0)
    assert len(card.recordings) == 4 * len(RECIPES) and len(set(card.recordings)) == 1
    assert card.replays == 6


def test_normalised_floats_do_not_pass_through_the_graphs_of_pixels(few_graphs):
    pixels, *rest = request(1)
    expected = Engine(host := small_vit()).explain(pixels, *rest)
    with pretend_cuda():
        found = CudaEngine(small_vit(CARD), batch=1, block=1).explain(host.normalise(pixels), *rest)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


@pytest.mark.slow
def test_no_request_brings_a_new_shape_or_kernel(few_graphs):
    with pretend_cuda() as card:
        engine = choose_engine(small_vit(CARD), batch=6, block=1, precision="auto")
        warm = set(card.kernels), set(card.shapes)
        for images, rank in zip(range(1, 9), (1, 5, 16, 17, 32, 33, 48, 8), strict=True):
            engine.explain(*request(images, (-1, -2, -3)[: 1 + images % 3], rank))
        assert (card.kernels, card.shapes) == warm
    assert isinstance(engine, CudaEngine) and len(card.kernels) == 2


@pytest.mark.parametrize("targets", [(6,), (-2,), (-1, -2, -3, -4, -5, -6, -7)])
def test_a_target_out_of_bounds_never_reaches_the_card(targets):
    with pretend_cuda() as card, pytest.raises(ValueError, match="targets must lie"):
        Engine(small_vit(CARD)).explain(*request(1, targets))
    assert not card.is_ruined


def test_a_failed_recording_restores_the_stream_and_the_plain_engine_runs(monkeypatch, caplog):
    compute = cuda.compute_evidence

    def failing(*arguments):
        if card.recording:
            raise RuntimeError("operation not permitted when stream is capturing")
        return compute(*arguments)

    monkeypatch.setattr(cuda, "compute_evidence", failing)
    with pretend_cuda() as card:
        before = card.stream
        engine = choose_engine(small_vit(CARD), batch=2, block=1, precision="auto")
        assert card.stream is before
    assert type(engine) is Engine and "not permitted" in caplog.text
    assert (torch.float32, 1, 3, 17, 32) in card.shapes


def test_a_card_without_bfloat16_gets_float16_and_float32_where_that_overflows():
    asked = request(1)
    for scale in (1e-3, 1e6):  # tiny gradients, then logits beyond float16
        host = small_vit()
        host.network.head.weight.mul_(scale)
        expected = Engine(host).explain(*asked)
        with pretend_cuda(capability=(7, 5)):
            engine = cuda_engine(SplitViT(host.network.to(CARD), host.mean, host.std), 1, 1)
            found = engine.explain(*asked)
        assert engine.network.dtype == torch.float16
        torch.testing.assert_close(found.logits, expected.logits, rtol=1e-2, atol=1e-3)
        assert correlation(found.maps.saliency, expected.maps.saliency) > 0.99


def test_an_old_driver_is_named(monkeypatch):
    def init():
        raise RuntimeError(
            "The NVIDIA driver on your system is too old (found version 12040). Please update..."
        )

    monkeypatch.setattr(torch.cuda, "init", init)
    with pytest.raises(cards.UnusableCard, match=r"too old \(found version 12040\)\); update"):
        cards.check_card(0)


def test_a_card_that_the_build_predates_is_named(monkeypatch):
    def ones(*sizes, device):
        raise torch.AcceleratorError("CUDA error: no kernel image is available\nSearch for...")

    with pretend_cuda(capability=(7, 0)):
        cards.check_card(0)
        monkeypatch.setattr(torch, "ones", ones)
        with pytest.raises(cards.UnusableCard, match=r"pretended card .* an sm_70"):
            cards.check_card(0)


def test_no_card_is_no_fault():
    with pytest.raises(cards.NoCard):
        cards.check_card(0)
