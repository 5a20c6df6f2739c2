"""Linear layers for decoding, whose time goes into reading weights and into starting small operations.

Projections of the same input become one product. A CPU's library would also rearrange a weight for every product, so
that is done once, here. With `int8`, each row of a weight is rounded to 255 levels, so that a step reads less.

Shapes: N outputs, K inputs.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from support.layers.basic import RMSNorm
from support.layers.hardware import native_dtype

Product = Callable[[Tensor], Tensor]  # x -> x @ weight.T
FEW_ROWS = 4  # with more, arithmetic sets the time, and int8's kernel is the slower
STRIP = 64  # outputs, whose running sums fit in a CPU's vector registers


def fp32_on_x86(weight: Tensor) -> bool:
    """Whether the fp32 kernels of oneDNN and FBGEMM apply. Other processors' builds of torch may lack them."""
    return weight.is_cpu and weight.dtype == torch.float32 and "AVX" in torch.backends.cpu.get_cpu_capability()


def fits_fp16(weight: Tensor) -> bool:
    """Whether fp16 changes each row by less than fp32's own rounding, as it does for weights published in bf16."""
    errors = (weight.half() - weight).norm(dim=1)  # (N,)
    return bool((errors <= torch.finfo(torch.float32).eps * weight.norm(dim=1)).all())


def product(weight: Tensor) -> Product:
    """In full precision."""
    if fp32_on_x86(weight) and fits_fp16(weight):
        # Half the bytes to read. FBGEMM widens them as it goes, so the inputs and the sums stay fp32.
        halved = torch.ops.quantized.linear_prepack_fp16(weight)
        return lambda x: torch.ops.quantized.linear_dynamic_fp16.default(x, halved)
    bf16_on_cpu = weight.is_cpu and weight.dtype == native_dtype(weight.device) == torch.bfloat16
    if fp32_on_x86(weight) or bf16_on_cpu:
        # oneDNN picks a layout for the rows that it expects. In fp32, its layout for 16 is the faster even for 1.
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, 1 if bf16_on_cpu else 16)
        return lambda x: torch.ops.mkldnn._linear_pointwise.default(x, packed, None, "none", [], "")
    return lambda x: F.linear(x, weight)


def int8_product(weight: Tensor) -> Product:
    """Only the weight is rounded. A few of a decoder's activations dwarf the rest, and 8 bits would lose the rest."""
    scales = (weight.abs().amax(1) / 127).clamp(min=1e-12)  # (N,)
    narrow = (weight.float() / scales[:, None]).round().clamp(-127, 127).to(torch.int8)  # (N, K)
    rounded = narrow * scales[:, None]
    if fp32_on_x86(weight):  # where torch's int8 matmul is not vectorised
        one_row = embedding_bag_product(narrow, scales)
        many_rows = product(rounded.half().float())
        return lambda x: one_row(x) if x.shape[0] == 1 else many_rows(x)
    wide = product(rounded)
    if weight.shape[1] % 16:  # which the int8 kernel needs
        return wide
    return lambda x: torch._weight_int8pack_mm(x.contiguous(), narrow, scales) if x.shape[0] <= FEW_ROWS else wide(x)


@cache  # layers of one shape share them
def bags(count: int, size: int) -> tuple[Tensor, Tensor]:
    """The indices and the offsets of `count` bags that take a table's rows in order."""
    indices = torch.arange(count * size, dtype=torch.int32)
    return indices, indices[::size].contiguous()


def embedding_bag_product(narrow: Tensor, scales: Tensor) -> Product:
    """For one row, x @ weight.T is a weighted sum of the weight's columns: an embedding bag, which has an 8-bit kernel.

    Each strip of outputs is a bag of its own, so that threads share the work and each reads memory in order.
    """
    N, K = narrow.shape
    strips = F.pad(narrow, (0, 0, 0, -N % STRIP)).view(-1, STRIP, K)
    columns = strips.mT.flatten(0, 1)  # (strips * K, STRIP)
    # A row of the table is unsigned bytes, then the fp32 scale and offset that turn them back into numbers.
    unsigned = (columns.short() + 128).to(torch.uint8)
    scale_and_offset = torch.tensor([1.0, -128.0]).view(torch.uint8).expand(len(columns), -1)
    table = torch.cat([unsigned, scale_and_offset], 1)
    count = len(strips)
    indices, offsets = bags(count, K)
    embedding_bag = torch.ops.quantized.embedding_bag_byte_rowwise_offsets.default

    def one_row(x: Tensor) -> Tensor:
        sums = embedding_bag(table, indices, offsets, per_sample_weights=x.expand(count, K).flatten())
        return sums.view(1, -1)[:, :N] * scales

    return one_row


class FastLinear(nn.Module):
    """One or more layers with the same input. Their outputs come side by side."""

    def __init__(self, layers: list[Any], int8: bool) -> None:
        super().__init__()
        weights = [layer.weight for layer in layers]
        weight = torch.cat(weights) if len(weights) > 1 else weights[0]
        self.product = int8_product(weight) if int8 else product(weight)
        biases = [layer.bias for layer in layers if getattr(layer, "bias", None) is not None]
        self.bias = torch.cat(biases) if biases else None

    def forward(self, x: Tensor) -> Tensor:
        return self.product(x) if self.bias is None else self.product(x) + self.bias


class FusedMLP(nn.Module):
    def __init__(self, plain: Any, int8: bool) -> None:
        super().__init__()
        self.gate_up_proj = FastLinear([plain.gate_proj, plain.up_proj], int8)
        self.down_proj = FastLinear([plain.down_proj], int8)
        self.activation = plain.activation

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_up_proj(x).chunk(2, 1)
        return self.down_proj(self.activation(gate) * up)


class FastRMSNorm(nn.Module):
    """RMSNorm in four operations. On a CPU torch's takes twice as many, and starting them is all that a few rows cost.

    x / sqrt(mean(x^2) + eps) = sqrt(K) x / sqrt(|x|^2 + K eps)
    """

    def __init__(self, plain: Any) -> None:
        super().__init__()
        [K] = plain.normalized_shape
        self.floor = torch.tensor(K * plain.eps).sqrt()
        self.gain = K**0.5 * (torch.ones(K) if plain.weight is None else plain.weight)

    def forward(self, x: Tensor) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        return x / torch.hypot(length, self.floor) * self.gain


def fuse_norms(module: nn.Module) -> None:
    """Swap every RMSNorm inside `module`."""
    for name, child in module.named_children():
        if isinstance(child, RMSNorm):
            setattr(module, name, FastRMSNorm(child))
        fuse_norms(child)
