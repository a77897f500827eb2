"""The trunk's four large products in int8, through oneDNN. All else stays float32."""

import torch
from torch import Tensor, nn

from tokencx_worker.engine.products import OneDnnProducts

# Without VNNI, x86 adds two uint8 x int8 products in 16 bits: 2 * 255 * 64 is the most that fits.
_WEIGHT_LEVELS = 64


class Int8Linear:
    """Weights have a scale for each output, and inputs a range for each token.

    Tokens need their own ranges, since a few of a ViT's are a hundred times larger than the rest.
    It also keeps an image's answer independent of its batch.
    """

    def __init__(self, layer: nn.Linear) -> None:
        self._scales = layer.weight.abs().amax(dim=1).clamp_min(1e-12) / _WEIGHT_LEVELS
        levels = (layer.weight / self._scales[:, None]).round()
        self._packed = torch.ops.onednn.qlinear_prepack(levels.to(torch.int8), None)
        self._zeros = torch.zeros(len(levels), dtype=torch.int64)
        self._sums = levels.sum(dim=1) * self._scales
        self._bias = layer.bias

    def __call__(self, rows: Tensor) -> Tensor:
        """[rows, inputs] -> [rows, outputs]. Overwrites `rows`."""
        low, high = rows.amin(dim=1, keepdim=True), rows.amax(dim=1, keepdim=True)
        step = ((high - low) / 255).clamp_min(1e-12)
        levels = rows.sub_(low - step / 2).div_(step).to(torch.uint8)
        product: Tensor = torch.ops.onednn.qlinear_pointwise(
            levels, 1.0, 0, self._packed, self._scales, self._zeros,
            None, 1.0, 0, torch.float32, "none", [], "",
        )  # fmt: skip
        return torch.addcmul(self._bias, product, step, out=product).addcmul_(low, self._sums)


class Int8Products(OneDnnProducts):
    def __init__(self, blocks: nn.Module) -> None:
        super().__init__()
        layers = (module for module in blocks.modules() if isinstance(module, nn.Linear))
        self._int8 = {layer: Int8Linear(layer) for layer in layers}

    def __call__(self, layer: nn.Linear, rows: Tensor) -> Tensor:
        if layer in self._int8 and not rows.requires_grad:
            return self._int8[layer](rows)
        return super().__call__(layer, rows)
