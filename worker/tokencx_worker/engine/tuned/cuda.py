"""What only CUDA has: pinned copies on a stream of their own, and graphs for small batches."""

from typing import Any

import torch
from torch import Tensor

from tokencx_worker.engine.bases import BasisSource
from tokencx_worker.engine.evidence import Evidence, compute_evidence
from tokencx_worker.engine.plain import Explanations
from tokencx_worker.engine.recipes import RECIPES
from tokencx_worker.engine.recipes.recipe import Recipe
from tokencx_worker.engine.tuned.fused import FusedEngine
from tokencx_worker.engine.vit import SplitViT

# A larger pass keeps the GPU busy for longer than the host needs to launch its kernels.
GRAPH_SIZES = (1, 2, 4, 8, 16, 32)
_WARM_UP_PASSES = 3


class CudaEngine(FusedEngine):
    """Graphs cover one target an image at `block`. Other requests launch their kernels."""

    def __init__(self, vit: SplitViT, *, batch: int, block: int) -> None:
        super().__init__(vit, batch=batch)
        self._block = block
        with torch.cuda.device(vit.device):
            self._copies = torch.cuda.Stream()
            pool = torch.cuda.graph_pool_handle()
            # Largest first, so that the smaller ones fit into its memory.
            sizes = [size for size in reversed(GRAPH_SIZES) if size <= batch]
            self._graphs = {
                (recipe, size): _Graph(vit, size, block, recipe, pool)
                for size in sizes
                for recipe in RECIPES.values()
            }

    def explain_at_once(
        self, pixels: Tensor, targets: Tensor, bank: BasisSource | None, block: int
    ) -> Explanations:
        with torch.cuda.device(self.vit.device):  # Triton launches on the thread's current device
            return super().explain_at_once(pixels, targets, bank, block)

    def evidence(self, pixels: Tensor, targets: Tensor, block: int, recipe: Recipe) -> Evidence:
        pixels, targets = self._upload(pixels), self._upload(targets)
        size = min((size for _, size in self._graphs if size >= len(pixels)), default=None)
        if size is None or block != self._block or targets.shape[1] != 1:
            return super().evidence(pixels, targets, block, recipe)
        return self._graphs[recipe, size].run(pixels, targets)

    def wait(self) -> None:
        torch.cuda.current_stream().synchronize()

    def _upload(self, tensor: Tensor) -> Tensor:
        """The copy runs while the previous pass computes."""
        compute = torch.cuda.current_stream()
        with torch.cuda.stream(self._copies):
            copied = tensor.pin_memory().to(self.vit.device, non_blocking=True)
        compute.wait_stream(self._copies)
        copied.record_stream(compute)
        return copied


class _Graph:
    """`compute_evidence`, forward and backward, recorded for one recipe and batch size."""

    def __init__(self, vit: SplitViT, size: int, block: int, recipe: Recipe, pool: Any) -> None:
        self._pixels = torch.zeros(size, *vit.size, 3, dtype=torch.uint8, device=vit.device)
        self._targets = torch.full((size, 1), -1, device=vit.device)
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(_WARM_UP_PASSES):
                compute_evidence(vit, self._pixels, self._targets, block, recipe)
        torch.cuda.current_stream().wait_stream(side)
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, pool=pool, stream=side):
            self._found = compute_evidence(vit, self._pixels, self._targets, block, recipe)

    def run(self, pixels: Tensor, targets: Tensor) -> Evidence:
        """Rows beyond the batch keep old inputs, and are ignored."""
        count = len(pixels)
        self._pixels[:count] = pixels
        self._targets[:count] = targets
        self._graph.replay()
        return Evidence(*(part[:count].clone() for part in self._found))  # the pool is shared
