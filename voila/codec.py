"""The voice tokenizer: sound <-> four codes every 80 ms (Voila, 3.1, with the architecture of Mimi, arXiv:2410.00037).

    24 kHz -> strided convolutions -> transformer -> 12.5 Hz -> quantizer -> codes, and the mirror image back

Nothing looks ahead, so it streams. Every layer takes a `past`, a dict in which it leaves what it needs of this call
for the next. A whole clip is just a stream that comes in one piece. Voila's own codec is not causal; Mimi's is our
choice, and the modules keep the names of `kyutai/mimi`.

The quantizer is residual: each code describes what the ones before it left over. The first level is semantic and the
rest are acoustic. As in Mimi, the acoustic levels start from the vector itself and not from the semantic level's
remainder, so that meaning need not also be a good first guess at the sound. A codebook learns by k-means.

Shapes: B clips, N samples, T steps, C channels (last, so that a convolution is one matmul), L levels, K entries in a
codebook, D their width.
"""

import functools
import zlib
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from support.formats import weights
from support.formats.config import InputError
from support.layers.basic import Rope, linear, rotate

MIMI = "kyutai/mimi"
RATE = 24_000
STRIDES = (4, 5, 6, 8)
FRAME = 4 * 5 * 6 * 8 * 2  # samples: the strides, and one more halving after the transformer
FRAME_SECONDS = FRAME / RATE
LEVELS = 4
DECAY = 0.98  # of the running averages that a codebook learns by
PIECE = 16  # frames of a clip that are computed at once: few enough to stay in a CPU's cache
Past = dict[nn.Module, Any]


@dataclass
class CodecConfig:
    """The keys of Mimi's config.json that may vary, with its values."""

    num_filters: int = 64
    hidden_size: int = 512
    intermediate_size: int = 2048
    num_hidden_layers: int = 8
    head_dim: int = 64
    sliding_window: int = 250
    codebook_size: int = 2048
    codebook_dim: int = 256


def with_past(layer: nn.Module, x: Tensor, steps: int, past: Past, replicate: bool = False) -> Tensor:
    """`x` with the `steps` before it in front. Before the first call there are zeros, or copies of the first step."""
    if not steps:
        return x
    before = past[layer] if layer in past else (x[:, :1] * replicate).expand(-1, steps, -1)
    x = torch.cat([before, x], 1)
    past[layer] = x[:, -steps:].clone()
    return x


def windows(x: Tensor, kernel: int, stride: int) -> Tensor:
    """(B, T, C) -> (B, windows, kernel * C)."""
    return x.unfold(1, kernel, stride).transpose(2, 3).flatten(2).contiguous()


class Conv(nn.Module):
    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int = 1, bias: bool = True) -> None:
        super().__init__()
        self.conv = nn.Conv1d(inputs, outputs, kernel, stride, bias=bias)
        # Store the weight in the order of `windows`' rows, so that forward need not copy it.
        self.conv.weight.data = self.conv.weight.data.mT.contiguous().mT

    def forward(self, x: Tensor, past: Past, replicate: bool = False) -> Tensor:
        (kernel,), (stride,) = self.conv.kernel_size, self.conv.stride
        x = with_past(self, x, kernel - stride, past, replicate)
        return F.linear(windows(x, kernel, stride), self.conv.weight.mT.flatten(1), self.conv.bias)


class ConvTranspose(nn.Module):
    """A transposed convolution: each step writes 2 * stride steps, and the later half overlaps the next one's."""

    def __init__(self, inputs: int, outputs: int, stride: int, depthwise: bool = False) -> None:
        super().__init__()
        groups = inputs if depthwise else 1
        self.conv = nn.ConvTranspose1d(inputs, outputs, 2 * stride, stride, groups=groups, bias=not depthwise)
        self.conv.weight.data = self.conv.weight.data.permute(2, 1, 0).contiguous().permute(2, 1, 0)

    def forward(self, x: Tensor, past: Past) -> Tensor:
        weight = self.conv.weight.permute(2, 1, 0)  # (kernel, outputs or 1, inputs)
        if self.conv.groups > 1:
            written = (x[:, :, None] * weight[:, 0]).flatten(2)
        else:
            written = F.linear(x, weight.flatten(0, 1))
        early, late = written.chunk(2, -1)
        y = (early + with_past(self, late, 1, past)[:, :-1]).view(len(x), -1, self.conv.out_channels)
        return y if self.conv.bias is None else y + self.conv.bias


class Chain(nn.Module):
    """Layers one after another. Where there is a None, an ELU."""

    def __init__(self, *layers: nn.Module | None) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layer or nn.ELU() for layer in layers)

    def forward(self, x: Tensor, past: Past) -> Tensor:
        return through(self.layers, x, past)


def through(layers: nn.ModuleList, x: Tensor, past: Past) -> Tensor:
    for layer in layers:
        x = layer(x) if isinstance(layer, nn.ELU) else layer(x, past)
    return x


class Residual(nn.Module):
    def __init__(self, C: int) -> None:
        super().__init__()
        self.block = nn.ModuleList([nn.ELU(), Conv(C, C // 2, 3), nn.ELU(), Conv(C // 2, C, 1)])

    def forward(self, x: Tensor, past: Past) -> Tensor:
        return x + through(self.block, x, past)


class Block(nn.Module):
    """A transformer layer that sees the last `sliding_window` steps, and starts out close to doing nothing."""

    def __init__(self, config: CodecConfig) -> None:
        super().__init__()
        C, inner, self.config = config.hidden_size, config.intermediate_size, config
        self.input_layernorm, self.post_attention_layernorm = nn.LayerNorm(C), nn.LayerNorm(C)
        self.self_attn = nn.ModuleDict({f"{name}_proj": linear(C, C) for name in "qkvo"})
        self.mlp = nn.ModuleDict({"fc1": linear(C, inner), "fc2": linear(inner, C)})
        self.self_attn_layer_scale = nn.ParameterDict({"scale": torch.full((C,), 0.01)})
        self.mlp_layer_scale = nn.ParameterDict({"scale": torch.full((C,), 0.01)})

    def forward(self, x: Tensor, past: Past) -> Tensor:
        x = x + self.self_attn_layer_scale["scale"] * self.attend(self.input_layernorm(x), past)
        update = self.mlp["fc2"](F.gelu(self.mlp["fc1"](self.post_attention_layernorm(x))))
        return x + self.mlp_layer_scale["scale"] * update

    def attend(self, x: Tensor, past: Past) -> Tensor:
        head_dim, window, T = self.config.head_dim, self.config.sliding_window, x.shape[1]
        q, k, v = (self.self_attn[f"{name}_proj"](x).unflatten(2, (-1, head_dim)) for name in "qkv")
        start, before = past.get(self, (0, None))
        positions = torch.arange(start, start + T, device=x.device)
        tables = Rope(head_dim, 10_000.0).tables(positions)
        pairs = torch.stack([rotate(k, *tables), v]).transpose(2, 3)  # (2, B, heads, T, head_dim)
        pairs = pairs if before is None else torch.cat([before, pairs], 3)
        past[self] = start + T, pairs[:, :, :, 1 - window :]
        key_positions = torch.arange(start + T - pairs.shape[3], start + T, device=x.device)
        age = positions[:, None] - key_positions
        seen = (age >= 0) & (age < window)
        q = rotate(q, *tables).transpose(1, 2)
        out = F.scaled_dot_product_attention(q, pairs[0], pairs[1], seen)
        return self.self_attn["o_proj"](out.transpose(1, 2).flatten(2))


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
        distances = entries.square().sum(1) - 2 * x @ entries.T  # |x - e|^2 - |x|^2
        return distances.argmin(-1)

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
        self.input_proj = nn.Conv1d(C, D, 1, bias=False)
        self.output_proj = nn.Conv1d(D, C, 1, bias=False)
        self.codebooks = [Codebook(K, D) for _ in range(levels)]
        self.layers = nn.ModuleList(nn.ModuleDict({"codebook": book}) for book in self.codebooks)

    def forward(self, latents: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """(..., C) -> the nearest latents that codes can express, those codes (..., L), and the commitment loss."""
        x = F.linear(latents, self.input_proj.weight[..., 0])
        residual, codes = x.detach(), []
        for codebook in self.codebooks:
            if self.training:
                codebook.learn(residual.flatten(0, -2))
            codes.append(codebook.nearest(residual))
            residual = residual - codebook.entries(codes[-1])
        quantized = x - residual  # the residual is constant, so gradients pass straight through
        commitment = F.mse_loss(x, quantized.detach())  # keeps the encoder near the entries
        latents = F.linear(quantized, self.output_proj.weight[..., 0])
        return latents, torch.stack(codes, -1), commitment

    def decode(self, codes: Tensor) -> Tensor:
        entries = [book.entries(level) for book, level in zip(self.codebooks, codes.unbind(-1))]
        return F.linear(torch.stack(entries).sum(0), self.output_proj.weight[..., 0])


class SplitQuantizer(nn.Module):
    def __init__(self, C: int, D: int, K: int) -> None:
        super().__init__()
        self.parts = Quantizer(C, D, K, 1), Quantizer(C, D, K, LEVELS - 1)
        self.semantic_residual_vector_quantizer = self.parts[0]
        self.acoustic_residual_vector_quantizer = self.parts[1]

    def encode(self, latents: Tensor) -> Tensor:
        return torch.cat([part(latents)[1] for part in self.parts], -1)

    def decode(self, codes: Tensor) -> Tensor:
        semantic, acoustic = self.parts
        return semantic.decode(codes[..., :1]) + acoustic.decode(codes[..., 1:])

    def entries(self) -> Tensor:
        """(L, K, D)."""
        return torch.stack([book.entries() for part in self.parts for book in part.codebooks])


class Codec(nn.Module):
    def __init__(self, config: CodecConfig) -> None:
        super().__init__()
        self.config, C, D = config, config.num_filters, config.hidden_size
        down: list[nn.Module | None] = [Conv(1, C, 7)]
        up: list[nn.Module | None] = [None, Conv(C, 1, 3)]
        for stride in STRIDES:
            down += [Residual(C), None, Conv(C, 2 * C, 2 * stride, stride)]
            up = [None, ConvTranspose(2 * C, C, stride), Residual(C), *up]
            C *= 2
        self.encoder = Chain(*down, None, Conv(C, D, 3))
        self.encoder_transformer = Chain(*(Block(config) for _ in range(config.num_hidden_layers)))
        self.downsample = Conv(D, D, 4, 2, bias=False)
        self.quantizer = SplitQuantizer(D, config.codebook_dim, config.codebook_size)
        self.upsample = ConvTranspose(D, D, 2, depthwise=True)
        self.decoder_transformer = Chain(*(Block(config) for _ in range(config.num_hidden_layers)))
        self.decoder = Chain(Conv(D, C, 7), *up)

    @functools.cached_property
    def stamp(self) -> int:
        """A checksum of the first codebook, so that codes of one codec are never taken for another's."""
        return zlib.crc32(self.quantizer.parts[0].codebooks[0].embed_sum.cpu().numpy().tobytes())

    def analyse(self, waveform: Tensor, past: Past) -> Tensor:
        """(B, T * FRAME) -> (B, T, C)."""
        x = self.encoder(waveform[..., None].to(self.downsample.conv.weight), past)
        return self.downsample(self.encoder_transformer(x, past), past, replicate=True).float()

    def synthesise(self, latents: Tensor, past: Past) -> Tensor:
        """(B, T, C) -> (B, T * FRAME)."""
        x = self.upsample(latents.to(self.downsample.conv.weight), past)
        return self.decoder(self.decoder_transformer(x, past), past)[..., 0].float()

    @torch.inference_mode()
    def encode(self, waveform: np.ndarray, past: Past | None = None) -> Tensor:
        """(N,) -> codes (T, L). Silence fills the last frame, so the pieces of a stream must be whole frames."""
        past = {} if past is None else past
        padded = F.pad(torch.tensor(waveform), (0, -len(waveform) % FRAME))
        latents = (self.analyse(piece, past) for piece in padded[None].split(PIECE * FRAME, 1))
        return torch.cat([self.quantizer.encode(piece)[0] for piece in latents]).cpu()

    @torch.inference_mode()
    def decode(self, codes: Tensor, past: Past | None = None) -> np.ndarray:
        """Codes (T, L) -> (T * FRAME,)."""
        if not len(codes):
            return np.zeros(0, np.float32)
        past = {} if past is None else past
        pieces = codes.to(self.downsample.conv.weight.device)[None].split(PIECE, 1)
        sounds = [self.synthesise(self.quantizer.decode(piece), past)[0] for piece in pieces]
        return torch.cat(sounds).cpu().numpy()


def load(name: str | Path = MIMI, device: torch.device | str = "cpu", dtype: torch.dtype = torch.float32) -> Codec:
    """Mimi, or the result of `nanovoice train_codec`. The quantizer stays in float32, to tell near ties apart."""
    folder = weights.fetch(name)
    config = weights.read_config(folder)
    if config.get("model_type") != "mimi" or config.get("upsampling_ratios") != [*STRIDES[::-1]]:
        raise InputError(f"{name} is not a codec with Mimi's architecture")
    with torch.device("meta"):
        codec = Codec(CodecConfig(**{f.name: config[f.name] for f in fields(CodecConfig)}))
    codec.to(dtype).quantizer.float()
    weights.fill(codec.to_empty(device=device).state_dict().items(), weights.open_tensors(folder))
    return codec.requires_grad_(False).eval()
