"""The large products in narrow numbers, through oneDNN. All else stays float32.

The trunk and the gradient run in int8. Attention and the tail's forward pass, which decides between
close classes, run in bfloat16 where the processor has instructions for it. Elsewhere the tail runs
in int8 too. GELU stays a step of its own: it must follow each token's scale, which oneDNN's
fused form cannot apply, and that form is no faster.
"""

from functools import cache

import torch
from torch import Tensor, nn

from tokencx_worker.engine.networks.matmul import (
    Multiply,
    OneDnnProducts,
    attend_in_steps,
    packed_product,
)

# Added to a float32, this rounds it to a whole number, which then stands in its lowest byte.
_ROUNDER = 1.5 * 2**23


class Int8Matrix:
    """Weights have a scale for each output, and inputs a range for each token.

    Tokens need their own ranges, since a few of a ViT's are a hundred times larger than the rest.
    It also keeps an image's answer independent of its batch.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, levels: int) -> None:
        """weight: [outputs, inputs], rounded to whole numbers from -`levels` to `levels`."""
        self._scales = weight.abs().amax(dim=1).clamp_min(1e-12) / levels
        whole = (weight / self._scales[:, None]).round_()
        self._packed = torch.ops.onednn.qlinear_prepack(whole.to(torch.int8).contiguous(), None)
        self._zeros = torch.zeros(len(whole), dtype=torch.int64)
        self._sums = whole.sum(dim=1) * self._scales
        self._bias = bias

    def __call__(self, rows: Tensor) -> Tensor:
        """[rows, inputs] -> [rows, outputs]."""
        low = rows.amin(dim=1, keepdim=True).clamp_max_(0)
        high = rows.amax(dim=1, keepdim=True).clamp_min_(0)
        # 254 steps, so that rounding both the zero and the values cannot pass 255.
        step = ((high - low) / 254).clamp_min_(1e-30)
        zero = (-low / step).ceil_()
        levels = (rows * step.reciprocal()).add_(zero + _ROUNDER).view(torch.int32).to(torch.uint8)
        product: Tensor = torch.ops.onednn.qlinear_pointwise(
            levels, 1.0, 0, self._packed, self._scales, self._zeros,
            None, 1.0, 0, torch.float32, "none", [], "",
        )  # fmt: skip
        product.addcmul_(zero, self._sums, value=-1)
        if self._bias is None:
            return product.mul_(step)
        return torch.addcmul(self._bias, product, step, out=product)


class Int8Linear(Int8Matrix):
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__(layer.weight, layer.bias, weight_levels())


class Int8Products(OneDnnProducts):
    """`blocks` are the trunk's."""

    def __init__(self, blocks: nn.Module) -> None:
        super().__init__()
        self._trunk = set(blocks.modules())

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        if not has_bfloat16():
            return super().attend(queries, keys, values)
        # On a CPU, torch's fused kernel is no faster in bfloat16 than in float32.
        narrow = (
            part.to(torch.bfloat16, memory_format=torch.contiguous_format)
            for part in (queries, keys, values)
        )
        return attend_in_steps(*narrow).float()

    def forward_product(self, layer: nn.Linear) -> Multiply:
        if layer in self._trunk or not has_bfloat16():
            return Int8Linear(layer)
        return packed_product(layer.weight, layer.bias, torch.bfloat16)

    def backward_product(self, layer: nn.Linear) -> Multiply:
        return Int8Matrix(layer.weight.t(), None, weight_levels())


@cache
def weight_levels() -> int:
    """127 with VNNI. Without it, x86 adds two products in 16 bits, where 2 * 255 * 64 just fits.

    The largest product is tried, since `ONEDNN_MAX_CPU_ISA` can forbid what the flags promise.
    """
    ones = torch.ones(16, 64)
    return 127 if torch.allclose(Int8Matrix(ones, None, 127)(ones), ones @ ones.T) else 64


@cache
def has_bfloat16() -> bool:
    """Whether oneDNN multiplies bfloat16 natively. Emulated, it is slower than float32."""
    flags = torch.cpu.get_capabilities()
    native = flags.get("avx512_bf16") or flags.get("amx_bf16")
    return bool(native and torch.ops.mkldnn._is_mkldnn_bf16_supported())
