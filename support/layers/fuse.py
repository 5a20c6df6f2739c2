"""Linear layers for decoding, whose time goes into reading weights and into starting small operations.

Projections of the same input become one product. A CPU would also rearrange a bf16 weight for every product, so
that is done once, here. With `int8`, each row of a weight is rounded to 255 levels, which halves what a step must read.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from support.layers.hardware import native_dtype

FEW_ROWS = 4  # with more, arithmetic sets the time, and int8's kernel is the slower


def product(weight: Tensor, int8: bool = False) -> Callable[[Tensor], Tensor]:
    """x -> x @ weight.T"""
    if int8:
        scales = (weight.abs().amax(1) / 127).clamp(min=1e-12)
        narrow = (weight.float() / scales[:, None]).round().clamp(-127, 127).to(torch.int8)
        wide = product(narrow * scales[:, None])
        if weight.shape[1] % 16:  # which the int8 kernel needs
            return wide
        return lambda x: (
            torch._weight_int8pack_mm(x.contiguous(), narrow, scales) if x.shape[0] <= FEW_ROWS else wide(x)
        )
    if weight.is_cuda or weight.dtype != torch.bfloat16 or native_dtype(weight.device) != torch.bfloat16:
        return lambda x: F.linear(x, weight)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, 1)
    return lambda x: torch.ops.mkldnn._linear_pointwise.default(x, packed, None, "none", [], "")


class FastLinear(nn.Module):
    """One or more layers with the same input. Their outputs come side by side."""

    def __init__(self, layers: list[Any], int8: bool) -> None:
        super().__init__()
        weights = [layer.weight for layer in layers]
        self.product = product(torch.cat(weights) if len(weights) > 1 else weights[0], int8)

    def forward(self, x: Tensor) -> Tensor:
        return self.product(x)


class FusedMLP(nn.Module):
    def __init__(self, plain: Any, int8: bool) -> None:
        super().__init__()
        self.gate_up_proj = FastLinear([plain.gate_proj, plain.up_proj], int8)
        self.down_proj = FastLinear([plain.down_proj], int8)
        self.activation = plain.activation

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up_proj(x).chunk(2, 1)
        return self.down_proj(self.activation(gate) * up)
