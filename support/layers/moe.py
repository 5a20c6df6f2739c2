"""Gemma 4's mixture of experts: a router sends each token through 8 of 128 small MLPs, and their outputs are blended.

The plain version loops over the experts. The fast one sorts the (token, expert) pairs by expert, so that each
projection of all the experts is one grouped matrix product, and the host never asks which expert got what.

Shapes: T tokens, D width, E experts, K experts for each token, I an expert's inner width.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from support.layers.architecture import DecoderConfig
from support.layers.basic import ACTIVATIONS, RMSNorm, linear


class Router(nn.Module):
    def __init__(self, config: DecoderConfig):
        super().__init__()
        self.top_k = config.top_k
        self.norm = RMSNorm(config.hidden_size, config.eps, elementwise_affine=False)
        self.scale = nn.Parameter(torch.ones(config.hidden_size))
        self.proj = linear(config.hidden_size, config.experts)
        self.per_expert_scale = nn.Parameter(torch.ones(config.experts))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """(T, D) -> each token's experts and their weights, both (T, K)."""
        scores, chosen = self.proj(self.norm(x) * self.scale * x.shape[1] ** -0.5).topk(self.top_k)
        return chosen, scores.float().softmax(-1) * self.per_expert_scale.float()[chosen]


class Permute(torch.autograd.Function):
    """`x[order]`. Autograd would scatter the gradient back with atomic adds; knowing the inverse, we can gather it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return x.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.index_select(0, *ctx.saved_tensors), None, None


class Experts(nn.Module):
    def __init__(self, config: DecoderConfig):
        super().__init__()
        E, D, inner = config.experts, config.hidden_size, config.expert_size
        self.gate_up_proj = nn.Parameter(torch.empty(E, 2 * inner, D).normal_(std=D**-0.5))
        self.down_proj = nn.Parameter(torch.empty(E, D, inner).normal_(std=inner**-0.5))
        self.activation = ACTIVATIONS[config.activation]

    def plain(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        out = torch.zeros_like(x)
        for expert, (gate_up, down) in enumerate(zip(self.gate_up_proj, self.down_proj)):
            tokens, rank = torch.where(chosen == expert)
            gate, up = F.linear(x[tokens], gate_up).chunk(2, -1)
            answer = F.linear(self.activation(gate) * up, down)
            out.index_add_(0, tokens, (answer * weights[tokens, rank, None]).to(x.dtype))
        return out

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        (T, K), (E, D, inner) = chosen.shape, self.down_proj.shape
        if D % 8 or inner % 8:  # grouped_mm needs rows that are a multiple of 16 bytes
            return self.plain(x, chosen, weights)
        device = x.device.type
        # Autocast does not know grouped_mm, so we cast for it.
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype

        experts, order = chosen.flatten().sort(stable=True)
        inverse = torch.empty_like(order).scatter_(0, order, torch.arange(T * K, device=x.device))
        # The last group ends at the last row. It has to: grouped_mm leaves any rows after it unwritten.
        ends = torch.searchsorted(experts, torch.arange(E, device=x.device), right=True, out_int32=True)

        rows = Permute.apply(x.to(dtype).repeat_interleave(K, 0), order, inverse)  # (T * K, D)
        gate, up = F.grouped_mm(rows, self.gate_up_proj.to(dtype).mT, offs=ends).chunk(2, -1)
        # Weighting before the last projection is the same sum, on rows a quarter as wide.
        rows = self.activation(gate) * up * Permute.apply(weights.to(dtype).view(-1, 1), order, inverse)
        rows = F.grouped_mm(rows, self.down_proj.to(dtype).mT, offs=ends)
        return Permute.apply(rows, inverse, order).view(T, K, D).sum(1, dtype=x.dtype)
