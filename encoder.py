"""Whisper's encoder: a spectrogram in, 50 frames a second out (Apriel Voice, 3.2).

Whisper pads every clip to 30 s. Like the paper's model we run at the true length, which for a spoken
command is a tenth of the work. The frames of all clips lie end to end: the linear layers see one tall
matrix, and attention stays inside each clip, so nothing is padded.

Shapes: F spectrogram columns, M mel bands, S frames, C encoder width.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import audio
from config import InputError


def convolve(conv: nn.Conv1d, x: Tensor) -> Tensor:
    """conv(x) with time first, as a matmul: convolution libraries plan afresh for every new length."""
    windows = F.pad(x, (0, 0, 1, 1)).unfold(0, 3, conv.stride[0])  # (S, channels, 3)
    return F.linear(windows.flatten(1), conv.weight.flatten(1), conv.bias)


class SelfAttention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.q_proj = nn.Linear(width, width)
        self.k_proj = nn.Linear(width, width, bias=False)
        self.v_proj = nn.Linear(width, width)
        self.out_proj = nn.Linear(width, width)

    def forward(self, x: Tensor, lengths: list[int]) -> Tensor:
        q, k, v = (
            project(x).view(1, len(x), self.heads, -1).transpose(1, 2).split(lengths, 2)  # (1, heads, S, C / heads)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        mixed = [F.scaled_dot_product_attention(*chunk)[0].transpose(0, 1) for chunk in zip(q, k, v)]
        return self.out_proj(torch.cat(mixed).flatten(1))


class Layer(nn.Module):
    def __init__(self, width: int, heads: int, inner: int) -> None:
        super().__init__()
        self.self_attn_layer_norm = nn.LayerNorm(width)
        self.self_attn = SelfAttention(width, heads)
        self.final_layer_norm = nn.LayerNorm(width)
        self.fc1 = nn.Linear(width, inner)
        self.fc2 = nn.Linear(inner, width)

    def forward(self, x: Tensor, lengths: list[int]) -> Tensor:
        x = x + self.self_attn(self.self_attn_layer_norm(x), lengths)
        return x + self.fc2(F.gelu(self.fc1(self.final_layer_norm(x))))


class Encoder(nn.Module):
    def __init__(self, config: dict) -> None:
        super().__init__()
        if config.get("model_type") != "whisper" or config.get("activation_function", "gelu") != "gelu":
            raise InputError(f"the encoder must be a Whisper with GELU, not {config.get('model_type')!r}")
        self.width, self.bands = config["d_model"], config["num_mel_bins"]
        self.conv1 = nn.Conv1d(self.bands, self.width, 3)
        self.conv2 = nn.Conv1d(self.width, self.width, 3, stride=2)
        self.embed_positions = nn.Embedding(config.get("max_source_positions", 1500), self.width)  # 30 s
        heads, inner = config["encoder_attention_heads"], config["encoder_ffn_dim"]
        self.layers = nn.ModuleList(Layer(self.width, heads, inner) for _ in range(config["encoder_layers"]))
        self.layer_norm = nn.LayerNorm(self.width)

    def lengths(self, samples: int) -> list[int]:
        """How many frames each 30 s chunk of a waveform becomes."""
        frames, chunk = (samples // audio.HOP + 1) // 2, self.embed_positions.num_embeddings
        return [min(chunk, frames - start) for start in range(0, frames, chunk)]

    def forward(self, waveforms: list[Tensor]) -> list[Tensor]:
        """One (S, C) for each 30 s chunk of each waveform, in order."""
        positions, chunks = self.embed_positions.weight, []
        for waveform in waveforms:
            for mel in audio.log_mel(waveform.to(positions.device), self.bands).split(2 * len(positions)):
                x = F.gelu(convolve(self.conv1, mel.to(positions.dtype)))  # (F, M) -> (F, C)
                x = F.gelu(convolve(self.conv2, x))  # -> (S, C)
                chunks.append(x + positions[: len(x)])
        if not chunks:
            return []
        x, lengths = torch.cat(chunks), [len(chunk) for chunk in chunks]
        for layer in self.layers:
            x = layer(x, lengths)
        return list(self.layer_norm(x).split(lengths))

    @torch.no_grad()
    def standardise(self, waveforms: list[Tensor]) -> None:
        """Give every output channel mean 0 and variance 1 on these waveforms (ours).

        A few of Whisper's channels dwarf the rest, and a new projector spends its first minutes undoing that.
        The correction folds into the last LayerNorm, so the architecture stays Whisper's.
        """
        std, mean = torch.std_mean(torch.cat([x for waveform in waveforms for x in self([waveform])]).float(), dim=0)
        self.layer_norm.weight.div_(std + 1e-5)
        self.layer_norm.bias.sub_(mean).div_(std + 1e-5)
