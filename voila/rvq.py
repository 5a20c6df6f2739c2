"""Residual vector quantization: a vector becomes a few codes, each describing what the ones before left over.

Voila (3.1) has four levels, the first semantic and the rest acoustic. As in Mimi, the acoustic levels do not start
from the semantic level's remainder but from the vector itself, so that meaning need not also be a good first guess at
the sound. A codebook learns by k-means, kept as running averages, and not by gradient.

Shapes: C the codec's width, D a codebook's, K entries in a codebook, L levels.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

LEVELS = 4
DECAY = 0.98


class Codebook(nn.Module):
    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        self.embed_sum = nn.Buffer(torch.zeros(size, width))
        self.cluster_usage = nn.Buffer(torch.zeros(size))

    def entries(self, codes: Tensor | slice = slice(None)) -> Tensor:
        """Each is the mean of the vectors that chose it."""
        return self.embed_sum[codes] / self.cluster_usage[codes].clamp(min=1e-5)[..., None]

    def nearest(self, x: Tensor) -> Tensor:
        entries = self.entries()
        return (entries.square().sum(1) - 2 * x @ entries.T).argmin(-1)  # |x - e|^2, less the constant |x|^2

    @torch.no_grad()
    def learn(self, x: Tensor) -> None:
        """One step of k-means on (n, D). Entries that are hardly ever chosen start again from vectors of `x`."""
        fair = len(x) / len(self.cluster_usage)
        dead = self.cluster_usage < 0.1 * fair
        self.embed_sum[dead] = fair * x[torch.randint(len(x), (int(dead.sum()),))]
        self.cluster_usage[dead] = fair
        codes = self.nearest(x)
        self.embed_sum.mul_(DECAY).index_add_(0, codes, x, alpha=1 - DECAY)
        self.cluster_usage.mul_(DECAY).index_add_(0, codes, torch.ones_like(x[:, 0]), alpha=1 - DECAY)


class Quantizer(nn.Module):
    def __init__(self, C: int, D: int, K: int, levels: int) -> None:
        super().__init__()
        self.input_proj, self.output_proj = nn.Conv1d(C, D, 1, bias=False), nn.Conv1d(D, C, 1, bias=False)
        self.codebooks = [Codebook(K, D) for _ in range(levels)]
        self.layers = nn.ModuleList(nn.ModuleDict({"codebook": codebook}) for codebook in self.codebooks)

    def forward(self, latents: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """(..., C) -> the nearest latents that codes can express, those codes (..., L), and the commitment loss."""
        x = F.linear(latents, self.input_proj.weight[..., 0])
        residual, codes = x.detach(), []
        for codebook in self.codebooks:
            if self.training:
                codebook.learn(residual.flatten(0, -2))
            codes.append(codebook.nearest(residual))
            residual = residual - codebook.entries(codes[-1])
        quantized = x - residual  # the residual is a constant, so the gradient passes straight through
        commitment = F.mse_loss(x, quantized.detach())  # which keeps the encoder near the entries
        return F.linear(quantized, self.output_proj.weight[..., 0]), torch.stack(codes, -1), commitment

    def decode(self, codes: Tensor) -> Tensor:
        entries = [codebook.entries(level) for codebook, level in zip(self.codebooks, codes.unbind(-1))]
        return F.linear(torch.stack(entries).sum(0), self.output_proj.weight[..., 0])


class SplitQuantizer(nn.Module):
    def __init__(self, C: int, D: int, K: int) -> None:
        super().__init__()
        self.semantic_residual_vector_quantizer = Quantizer(C, D, K, 1)
        self.acoustic_residual_vector_quantizer = Quantizer(C, D, K, LEVELS - 1)
        self.parts = self.semantic_residual_vector_quantizer, self.acoustic_residual_vector_quantizer

    def encode(self, latents: Tensor) -> Tensor:
        return torch.cat([part(latents)[1] for part in self.parts], -1)

    def decode(self, codes: Tensor) -> Tensor:
        semantic, acoustic = self.parts
        return semantic.decode(codes[..., :1]) + acoustic.decode(codes[..., 1:])

    def entries(self) -> Tensor:
        """(L, K, D)."""
        return torch.stack([codebook.entries() for part in self.parts for codebook in part.codebooks])
