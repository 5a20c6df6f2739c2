"""Gemma 4's vision tower and its bridge into the decoder. Apriel Voice keeps both frozen (4.2, 4.3).

An image is scaled, at its own aspect ratio, to fill a budget of tokens. A transformer reads its patches, each 3 x 3 of
them are averaged into one token, and the bridge projects that to the decoder's width.

Shapes: P patches, W tower width, H query heads, G key and value heads, C channels in a head, D decoder width.
"""

import math
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from support.layers.architecture import refuse_options, require
from support.layers.basic import ACTIVATIONS, MLP, RMSNorm, Rope, linear, rotate


@dataclass(frozen=True)
class VisionConfig:
    """Under config.json's names, with the defaults that it may leave out."""

    hidden_size: int = 768
    intermediate_size: int = 3072
    num_hidden_layers: int = 16
    num_attention_heads: int = 12
    num_key_value_heads: int = 12
    head_dim: int = 64
    hidden_activation: str = "gelu_pytorch_tanh"
    rms_norm_eps: float = 1e-6
    rope_theta: float = 100.0
    patch_size: int = 16
    pooling_kernel_size: int = 3
    position_embedding_size: int = 10240
    standardize: bool = False

    @classmethod
    def from_hf(cls, hf: dict[str, Any]) -> Self:
        hf = hf | (hf.get("rope_parameters") or {})
        require("model_type", hf.get("model_type"), "gemma4_vision")
        require("rope_type", hf.get("rope_type", "default"), "default", "axial")
        require("hidden_activation", hf.get("hidden_activation", cls.hidden_activation), *ACTIVATIONS)
        refuse_options(hf)
        return cls(**{field.name: hf[field.name] for field in fields(cls) if field.name in hf})


class Projection(nn.Module):
    """A linear layer, one name deeper: the smaller Gemmas keep clipping bounds beside it."""

    def __init__(self, inputs: int, outputs: int):
        super().__init__()
        self.linear = linear(inputs, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.linear(x)


class PatchAttention(nn.Module):
    def __init__(self, config: VisionConfig):
        super().__init__()
        W, H, G, C = config.hidden_size, config.num_attention_heads, config.num_key_value_heads, config.head_dim
        self.head_dim = C
        self.q_proj, self.k_proj, self.v_proj = Projection(W, H * C), Projection(W, G * C), Projection(W, G * C)
        self.o_proj = Projection(H * C, W)
        self.q_norm, self.k_norm = RMSNorm(C, config.rms_norm_eps), RMSNorm(C, config.rms_norm_eps)
        self.v_norm = RMSNorm(C, config.rms_norm_eps, elementwise_affine=False)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        q, k, v = (project(x).view(len(x), -1, self.head_dim) for project in (self.q_proj, self.k_proj, self.v_proj))
        # Half of a head turns with the patch's column, and half with its row.
        q, k = (rotate(y.unflatten(2, (2, -1)), cos, sin).flatten(2) for y in (self.q_norm(q), self.k_norm(k)))
        q, k, v = (y.transpose(0, 1)[None] for y in (q, k, self.v_norm(v)))
        out = F.scaled_dot_product_attention(q, k, v, scale=1.0, enable_gqa=True)
        return self.o_proj(out[0].transpose(0, 1).flatten(1))


class PatchLayer(nn.Module):
    def __init__(self, config: VisionConfig):
        super().__init__()
        W, eps = config.hidden_size, config.rms_norm_eps
        self.self_attn = PatchAttention(config)
        self.mlp = MLP(W, config.intermediate_size, config.hidden_activation, Projection)
        self.input_layernorm, self.post_attention_layernorm = RMSNorm(W, eps), RMSNorm(W, eps)
        self.pre_feedforward_layernorm, self.post_feedforward_layernorm = RMSNorm(W, eps), RMSNorm(W, eps)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        x = x + self.post_attention_layernorm(self.self_attn(self.input_layernorm(x), cos, sin))
        return x + self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x)))


class PatchEmbedder(nn.Module):
    def __init__(self, config: VisionConfig):
        super().__init__()
        self.input_proj = linear(3 * config.patch_size**2, config.hidden_size)
        self.position_embedding_table = nn.Parameter(torch.zeros(2, config.position_embedding_size, config.hidden_size))

    def forward(self, patches: Tensor, places: Tensor) -> Tensor:
        columns, rows = self.position_embedding_table
        return self.input_proj((2 * patches - 1).to(rows.dtype)) + (columns[places[:, 0]] + rows[places[:, 1]])


class Tower(nn.Module):
    def __init__(self, config: VisionConfig):
        super().__init__()
        self.config = config
        self.patch_embedder = PatchEmbedder(config)
        self.encoder = nn.ModuleDict(
            {"layers": nn.ModuleList(PatchLayer(config) for _ in range(config.num_hidden_layers))}
        )
        if config.standardize:
            self.std_bias = nn.Buffer(torch.zeros(config.hidden_size))
            self.std_scale = nn.Buffer(torch.ones(config.hidden_size))

    def forward(self, pixels: Tensor) -> Tensor:
        """(height, width, 3) in 0..1 -> (tokens, W), row by row."""
        config, side, pool = self.config, self.config.patch_size, self.config.pooling_kernel_size
        rows, columns = pixels.shape[0] // side, pixels.shape[1] // side
        patches = pixels.view(rows, side, columns, side, 3).transpose(1, 2).reshape(rows * columns, -1)
        index = torch.arange(rows * columns, device=pixels.device)
        places = torch.stack([index % columns, index // columns], 1)  # (P, 2)
        cos, sin = Rope(config.head_dim // 2, config.rope_theta).tables(places)
        x = self.patch_embedder(patches, places)
        for layer in self.encoder["layers"].children():
            x = layer(x, cos, sin)
        # In fp32, because the bias cancels most of a large value.
        tokens = x.float().view(rows // pool, pool, columns // pool, pool, -1).mean((1, 3)).flatten(0, 1)
        tokens = tokens * config.hidden_size**0.5
        if config.standardize:
            tokens = (tokens - self.std_bias) * self.std_scale
        return tokens.to(x.dtype)


class Vision(nn.Module):
    def __init__(self, config_json: dict[str, Any]):
        super().__init__()
        self.config = config = VisionConfig.from_hf(config_json["vision_config"])
        self.budget: int = config_json.get("vision_soft_tokens_per_image", 280)
        self.vision_tower = Tower(config)
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps, elementwise_affine=False)
        bridge = linear(config.hidden_size, config_json["text_config"]["hidden_size"])
        self.embed_vision = nn.ModuleDict({"embedding_projection": bridge})
        self.token_px = config.patch_size * config.pooling_kernel_size

    def grid(self, image: Image.Image) -> tuple[int, int]:
        """Columns and rows of tokens: as many as the budget allows, and at least one of each."""
        zoom = math.sqrt(self.budget * self.token_px**2 / (image.width * image.height))
        columns, rows = (min(max(int(zoom * side / self.token_px), 1), self.budget) for side in image.size)
        return columns, rows

    def count(self, image: Image.Image) -> int:
        return math.prod(self.grid(image))

    def pixels(self, image: Image.Image) -> Tensor:
        """(height, width, 3) bytes, resized to whole tokens."""
        size = [self.token_px * count for count in self.grid(image)]
        return torch.tensor(np.array(image.convert("RGB").resize(size, Image.Resampling.BICUBIC)))

    def forward(self, images: list[Tensor]) -> Tensor:
        """Each image's `pixels` -> (the sum of their counts, D). Each goes through alone, so none is padded."""
        tokens = torch.cat([self.vision_tower(pixels / 255) for pixels in images])
        return self.embed_vision["embedding_projection"](self.norm(tokens))
