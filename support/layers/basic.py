"""The small standard parts: RMSNorm, rotary positions and a gated MLP.

Shapes: T tokens, D width, H heads, C channels in a head.
"""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Activation = Callable[[Tensor], Tensor]
ACTIVATIONS: dict[str, Activation] = {"silu": F.silu, "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh")}


def linear(inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, bias=False)


class RMSNorm(nn.RMSNorm):
    """Torch's, except that it keeps to its input's dtype. CUDA's autocast would make all that follows fp32."""

    def forward(self, x: Tensor) -> Tensor:
        weight = None if self.weight is None else self.weight.to(x.dtype)
        with torch.autocast("cuda", enabled=False) if x.is_cuda else nullcontext():
            return F.rms_norm(x, self.normalized_shape, weight, self.eps)


@dataclass(frozen=True)
class Rope:
    """Rotary positions: channels c and c + C/2 turn together, by the position times a frequency that falls with c."""

    channels: int
    theta: float
    turning: float = 1.0  # Gemma 4's full layers turn only this share of the pairs, the fastest.
    stretch: tuple[float, float, float, int] | None = None  # Llama 3's factor, low and high turns, and old context

    def tables(self, positions: Tensor, dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor]:
        """(T, ...) -> cos and signed sin, each (T, 1, ..., C): one for all heads."""
        frequencies = 1 / self.theta ** (torch.arange(0, self.channels, 2, device=positions.device) / self.channels)
        frequencies[int(self.turning * self.channels // 2) :].zero_()
        if self.stretch:
            # Pairs that made few turns over the old context slow down by `factor`; those that made many are kept.
            factor, low, high, context = self.stretch
            kept = ((frequencies * context / math.tau - low) / (high - low)).clamp(0, 1)
            frequencies = torch.lerp(frequencies / factor, frequencies, kept)
        angles = positions[:, None, ..., None] * torch.cat([-frequencies, frequencies])
        return angles.cos().to(dtype), angles.sin().to(dtype)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return torch.addcmul(x * cos.to(x.dtype), x.roll(x.shape[-1] // 2, -1), sin.to(x.dtype))


class MLP(nn.Module):
    def __init__(self, width: int, inner: int, activation: str, project: Callable[[int, int], nn.Module] = linear):
        super().__init__()
        self.gate_proj = project(width, inner)
        self.up_proj = project(width, inner)
        self.down_proj = project(inner, width)
        self.activation = ACTIVATIONS[activation]

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.activation(self.gate_proj(x)) * self.up_proj(x))
