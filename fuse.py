"""Rearrange a decoder's weights for decoding, whose time goes into reading them, and into starting small operations.

Projections of the same input become one product. A CPU would also rearrange a bf16 weight for every product, so
that is done once, here. Afterwards the model can no longer be trained or saved.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from model import SpeechModel

Model = TypeVar("Model", bound=SpeechModel)


def product(weight: Tensor) -> Callable[[Tensor], Tensor]:
    """x -> x @ weight.T"""
    if weight.is_cuda or weight.dtype != torch.bfloat16 or not torch.cpu._is_avx512_bf16_supported():
        return lambda x: F.linear(x, weight)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, 1)
    return lambda x: torch.ops.mkldnn._linear_pointwise.default(x, packed, None, "none", [], "")


def join(module: Any, *names: str) -> None:
    weights = [getattr(module, name).weight for name in names]
    joined, sizes = product(torch.cat(weights)), [len(weight) for weight in weights]
    module.project = lambda x: joined(x).split_with_sizes(sizes, 1)
    for name in names:
        delattr(module, name)


def fuse(model: Model) -> Model:
    layers: Any = model.decoder.layers
    for layer in layers:
        if layer.self_attn.v_proj is not None:
            join(layer.self_attn, "q_proj", "k_proj", "v_proj")
        join(layer.mlp, "gate_proj", "up_proj")
        for module, name in (layer.self_attn, "o_proj"), (layer.mlp, "down_proj"):
            setattr(module, name, product(module._modules.pop(name).weight))
    model.decoder.project = product(model.decoder.head)  # type: ignore[method-assign, assignment]
    return model
