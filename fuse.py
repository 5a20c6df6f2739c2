"""Rearrange a decoder's weights for decoding, whose time goes into reading them, and into starting small operations.

Projections of the same input become one product. A CPU would also rearrange a bf16 weight for every product, so
that is done once, here. With `int8`, each row of a weight is rounded to 255 levels, which halves what a step must read.
Afterwards the model can no longer be trained or saved.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from config import InputError
from model import SpeechModel

FEW_ROWS = 4  # with more, arithmetic sets the time, and bf16 has the faster
Model = TypeVar("Model", bound=SpeechModel)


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
    if weight.is_cuda or weight.dtype != torch.bfloat16 or not torch.cpu._is_avx512_bf16_supported():
        return lambda x: F.linear(x, weight)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, 1)
    return lambda x: torch.ops.mkldnn._linear_pointwise.default(x, packed, None, "none", [], "")


def join(module: Any, int8: bool, *names: str) -> None:
    weights = [getattr(module, name).weight for name in names]
    joined, sizes = product(torch.cat(weights), int8), [len(weight) for weight in weights]
    module.project = lambda x: joined(x).split_with_sizes(sizes, 1)
    for name in names:
        delattr(module, name)


def fuse(model: Model, int8: bool = False) -> Model:
    if int8 and model.device.type != "cpu":
        raise InputError("int8 weights are for a CPU")
    layers: Any = model.decoder.layers
    for layer in layers:
        if layer.self_attn.v_proj is not None:
            join(layer.self_attn, int8, "q_proj", "k_proj", "v_proj")
        join(layer.mlp, int8, "gate_proj", "up_proj")
        for module, name in (layer.self_attn, "o_proj"), (layer.mlp, "down_proj"):
            setattr(module, name, product(module._modules.pop(name).weight, int8))
    model.decoder.project = product(model.decoder.head, int8)  # type: ignore[method-assign, assignment]
    return model
