"""Turn encoder frames into embeddings that the decoder reads as if they were words (Apriel Voice, 3.2).

The encoder gives 50 frames a second, and people say about three words in that time. Eight neighbours are
laid side by side, which shortens the sequence to 6.25 tokens a second and throws nothing away. One SwiGLU
layer then maps each stack into the decoder's embedding space. It is the only new part of the model.

Shapes: S frames, T tokens, C encoder width, D decoder width.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def stack(frames: Tensor, k: int) -> Tensor:
    """(S, C) -> (ceil(S / k), k * C). The last stack is filled with zeros, since it holds the end of a word."""
    return F.pad(frames, (0, 0, 0, -len(frames) % k)).reshape(-1, k * frames.shape[1])


class Projector(nn.Module):
    def __init__(self, encoder_width: int, width: int, decoder_width: int, stack_factor: int, ln_mid: bool) -> None:
        super().__init__()
        self.stack_factor = stack_factor
        self.ln_pre = nn.RMSNorm(stack_factor * encoder_width, eps=1e-6)
        self.linear_1 = nn.Linear(stack_factor * encoder_width, width, bias=False)
        self.ln_mid = nn.RMSNorm(width // 2, eps=1e-6) if ln_mid else nn.Identity()
        self.linear_2 = nn.Linear(width // 2, decoder_width, bias=False)
        self.ln_post = nn.Identity() if ln_mid else nn.RMSNorm(decoder_width, eps=1e-6)

    def count(self, frames: int) -> int:
        return -(-frames // self.stack_factor)

    def forward(self, chunks: list[Tensor]) -> Tensor:
        """Chunks of frames, each (S, C) -> their tokens end to end, (T, D)."""
        gain = self.ln_pre.weight
        # With no audio this still runs, on zero rows: every rank must produce the same set of gradients.
        x = torch.cat([gain.new_zeros(0, len(gain)), *(stack(frames, self.stack_factor) for frames in chunks)])
        value, gate = self.linear_1(self.ln_pre(x.to(gain.dtype))).chunk(2, dim=-1)
        x = self.linear_2(self.ln_mid((value * F.silu(gate)).to(gain.dtype)))
        return self.ln_post(x.to(gain.dtype))
