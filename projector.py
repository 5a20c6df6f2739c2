"""Turn encoder frames into embeddings that the decoder reads as words (Apriel Voice, 3.2).

The encoder gives 50 frames a second, and people say about three words in that time. Eight
neighbours are laid side by side, which shortens the sequence to 6.25 tokens a second and throws
nothing away. One SwiGLU layer then maps each stack into the decoder's embedding space. It is the
only new part of the model.

Shapes: S frames, A audio tokens, C encoder width, D decoder width.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def stack(chunks: list[Tensor], k: int) -> Tensor:
    """Each (S, C) becomes ceil(S / k) rows of the result, (A, k * C)."""
    C = chunks[0].shape[1]
    zeros = chunks[0].new_zeros(k, C)
    pieces = []
    for frames in chunks:
        # Pad rather than trim: the leftover frames hold the end of the last word.
        pieces += [frames, zeros[: -len(frames) % k]]
    return torch.cat(pieces).view(-1, k * C)


class Projector(nn.Module):
    def __init__(self, C: int, width: int, D: int, stack_factor: int, ln_mid: bool) -> None:
        """A checkpoint has its second norm either between the two layers (`ln_mid`) or last."""
        super().__init__()
        self.stack_factor = stack_factor
        self.ln_pre = nn.RMSNorm(stack_factor * C, eps=1e-6)
        self.linear_1 = nn.Linear(stack_factor * C, width, bias=False)
        self.ln_mid = nn.RMSNorm(width // 2, eps=1e-6) if ln_mid else nn.Identity()
        self.linear_2 = nn.Linear(width // 2, D, bias=False)
        self.ln_post = nn.Identity() if ln_mid else nn.RMSNorm(D, eps=1e-6)

    def count(self, frames: int) -> int:
        """How many audio tokens that many frames become."""
        return math.ceil(frames / self.stack_factor)

    def forward(self, chunks: list[Tensor]) -> Tensor:
        """Chunks of frames, each (S, C) -> their audio tokens end to end, (A, D)."""
        gain = self.ln_pre.weight
        dtype = gain.dtype  # a norm needs its input in its own dtype, also under autocast
        # With no audio, run on zero rows: every rank must produce the same set of gradients.
        no_rows = gain.new_zeros(0, len(gain))
        x = stack(chunks, self.stack_factor) if chunks else no_rows  # (A, k * C)
        x = self.ln_pre(x.to(dtype))
        value, gate = self.linear_1(x).chunk(2, dim=-1)
        x = value * F.silu(gate)  # (A, width / 2)
        x = self.linear_2(self.ln_mid(x.to(dtype)))  # (A, D)
        return self.ln_post(x.to(dtype))
