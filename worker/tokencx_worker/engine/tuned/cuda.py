"""What only CUDA has: pinned copies on a stream of their own, and graphs for small batches."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from tokencx_worker.engine.concepts.bases import BasisSource
from tokencx_worker.engine.concepts.evidence import Evidence, compute_evidence
from tokencx_worker.engine.concepts.recipes import RECIPES
from tokencx_worker.engine.concepts.recipes.recipe import Recipe
from tokencx_worker.engine.concepts.versus import NO_CLASS
from tokencx_worker.engine.networks.vit import SplitViT
from tokencx_worker.engine.plain import Engine, Explanations
from tokencx_worker.engine.tuned.fused import FusedEngine

# A larger pass keeps the GPU busy for longer than the host needs to launch its kernels.
GRAPH_SIZES = (1, 2, 4, 8, 16, 32)
_LAUNCHED_STEP = 8  # larger passes are padded to a multiple of this
_WARM_UP_PASSES = 3


class CudaEngine(FusedEngine):
    """Graphs cover uint8 pixels with one target an image, at `block`.

    Other requests launch their kernels. Every pass is padded to one of `sizes`, so that few shapes
    occur and all can be warm.
    """

    def __init__(
        self, vit: SplitViT, *, batch: int, block: int, fallback: Engine | None = None
    ) -> None:
        super().__init__(vit, batch=batch, fallback=fallback)
        launched = range(GRAPH_SIZES[-1] + _LAUNCHED_STEP, batch, _LAUNCHED_STEP)
        self.sizes = (*(size for size in (*GRAPH_SIZES, *launched) if size < batch), batch)
        self._block = block
        recorded = [size for size in self.sizes if size <= GRAPH_SIZES[-1]]
        with torch.cuda.device(vit.device):
            self._card = _card(vit.device)
            # All graphs read and write these, so that each holds no memory of its own.
            self._pixels = torch.zeros(
                recorded[-1], *vit.size, 3, dtype=torch.uint8, device=vit.device
            )
            self._targets = torch.full((recorded[-1], 1), -1, device=vit.device)
            self._versus = torch.full((recorded[-1],), NO_CLASS, device=vit.device)
            self._found = compute_evidence(vit, self._pixels, self._targets, block)
            # Largest first, so that the smaller ones fit into its memory.
            self._graphs = {
                (recipe, size): self._record(recipe, size)
                for size in reversed(recorded)
                for recipe in RECIPES.values()
            }

    def explain_at_once(
        self,
        pixels: Tensor,
        targets: Tensor,
        bank: BasisSource | None,
        block: int,
        versus: Tensor | None = None,
    ) -> Explanations:
        # Triton launches on the thread's current device.
        with torch.cuda.device(self.network.device):
            return super().explain_at_once(pixels, targets, bank, block, versus)

    def evidence(
        self,
        pixels: Tensor,
        targets: Tensor,
        block: int,
        recipe: Recipe,
        versus: Tensor | None = None,
    ) -> Evidence:
        count = len(pixels)
        size = min(size for size in self.sizes if size >= count)
        pixels, targets = self._upload(pixels), self._upload(targets)
        others = None if versus is None else self._upload(versus)
        graph = self._graphs.get((recipe, size)) if pixels.dtype == self._pixels.dtype else None
        if graph is None or block != self._block or targets.shape[1] != 1:
            pixels, targets = _padded(pixels, size), _padded(targets, size)
            others = None if others is None else _padded(others, size)
            found = super().evidence(pixels, targets, block, recipe, others)
            return Evidence(*(part[:count] for part in found))
        # Rows beyond the batch keep old inputs, and are ignored.
        self._pixels[:count], self._targets[:count] = pixels, targets
        self._versus[:count] = NO_CLASS if others is None else others
        graph.replay()
        return Evidence(*(part[:count].clone() for part in self._found))

    def wait(self) -> None:
        torch.cuda.current_stream(self.network.device).synchronize()

    def _record(self, recipe: Recipe, size: int) -> torch.cuda.CUDAGraph:
        def run() -> None:
            pixels, targets, versus = self._pixels[:size], self._targets[:size], self._versus[:size]
            found = compute_evidence(self.network, pixels, targets, self._block, recipe, versus)
            for kept, part in zip(self._found, found, strict=True):
                kept[:size] = part

        return self._card.record(run)

    def _upload(self, tensor: Tensor) -> Tensor:
        """The copy runs while the previous pass computes."""
        compute = torch.cuda.current_stream(self.network.device)
        with torch.cuda.stream(self._card.copies):
            copied = tensor.pin_memory().to(self.network.device, non_blocking=True)
        compute.wait_stream(self._card.copies)
        copied.record_stream(compute)
        return copied


class _Card:
    """The streams and the graphs' memory, which all models on a device share.

    torch reuses a pool's memory only within one stream, and hands out its 32 streams in a ring.
    Graphs that share a pool must not run at once, so one thread at a time may use a device.
    """

    def __init__(self, device: torch.device) -> None:
        self.copies = torch.cuda.Stream(device)
        self._recording = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()
        # No graph is ever dropped, not even a failed one: that would free the cuBLAS workspace
        # which the others use (pytorch issue 193402).
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def record(self, run: Callable[[], None]) -> torch.cuda.CUDAGraph:
        self._graphs.append(graph := torch.cuda.CUDAGraph())
        self._recording.wait_stream(torch.cuda.current_stream())
        # This outer block restores the stream, which `torch.cuda.graph` does not if it fails.
        with torch.cuda.stream(self._recording):
            for _ in range(_WARM_UP_PASSES):
                run()
            # In torch's default mode, a CUDA allocation in any other thread would fail meanwhile.
            with torch.cuda.graph(
                graph, pool=self._pool, stream=self._recording, capture_error_mode="thread_local"
            ):
                run()
        torch.cuda.current_stream().wait_stream(self._recording)
        return graph


_card = cache(_Card)


def _padded(rows: Tensor, size: int) -> Tensor:
    if len(rows) == size:
        return rows
    return torch.cat([rows, rows.new_zeros(size - len(rows), *rows.shape[1:])])
