"""The language model: one decoder for Llama, Qwen3 and Gemma 4, under the checkpoints' own parameter names.

It takes embeddings rather than tokens, so that audio and images can stand among the words, and it stops before the
head, because few rows ever need logits. A view from attention.py says which tokens see each other.

Shapes: T tokens, D width, V vocabulary, H query heads, G key and value heads, C channels in a head.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from architecture import DecoderConfig, LayerConfig
from attention import Attend, Packed, Sight, View
from layers import MLP, RMSNorm, linear, rotate
from moe import Experts, Router


class Attention(nn.Module):
    def __init__(self, config: DecoderConfig, layer: LayerConfig):
        super().__init__()
        D, H, G, C = config.hidden_size, config.heads, layer.kv_heads, layer.head_dim
        self.head_dim = C
        self.q_proj = linear(D, H * C)
        self.k_proj = linear(D, G * C)
        self.v_proj = None if layer.keys_are_values else linear(D, G * C)
        self.o_proj = linear(H * C, D)
        self.q_norm = RMSNorm(C, config.eps) if config.qk_norm else nn.Identity()
        self.k_norm = RMSNorm(C, config.eps) if config.qk_norm else nn.Identity()
        self.v_norm = RMSNorm(C, config.eps, elementwise_affine=False) if config.sandwich else nn.Identity()

    def project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        k = self.k_proj(x)
        return self.q_proj(x), k, k if self.v_proj is None else self.v_proj(x)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, attend: Attend) -> Tensor:
        q, k, v = (rows.view(x.shape[0], -1, self.head_dim) for rows in self.project(x))
        q, k = rotate(self.q_norm(q), cos, sin), rotate(self.k_norm(k), cos, sin)
        return self.o_proj(attend(q, k, self.v_norm(v)).flatten(1))


class Layer(nn.Module):
    """Llama's and Qwen3's: attention, then an MLP, each reading a normed copy of the residual stream."""

    def __init__(self, config: DecoderConfig, layer: LayerConfig):
        super().__init__()
        self.input_layernorm = RMSNorm(config.hidden_size, config.eps)
        self.self_attn = Attention(config, layer)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.eps)
        self.mlp = MLP(config.hidden_size, config.intermediate_size, config.activation)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, attend: Attend) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), cos, sin, attend)
        return x + self.mlp(self.post_attention_layernorm(x))


class SandwichLayer(Layer):
    """Gemma 4's: what a block writes is normed as well as what it reads, and experts may work beside the MLP."""

    def __init__(self, config: DecoderConfig, layer: LayerConfig):
        super().__init__(config, layer)
        self.pre_feedforward_layernorm = RMSNorm(config.hidden_size, config.eps)
        self.post_feedforward_layernorm = RMSNorm(config.hidden_size, config.eps)
        self.layer_scalar = nn.Buffer(torch.ones(1))
        self.sparse = config.experts > 0
        if self.sparse:
            self.router = Router(config)
            self.experts = Experts(config)
            self.pre_feedforward_layernorm_2 = RMSNorm(config.hidden_size, config.eps)
            self.post_feedforward_layernorm_1 = RMSNorm(config.hidden_size, config.eps)
            self.post_feedforward_layernorm_2 = RMSNorm(config.hidden_size, config.eps)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, attend: Attend) -> Tensor:
        x = x + self.post_attention_layernorm(self.self_attn(self.input_layernorm(x), cos, sin, attend))
        update = self.mlp(self.pre_feedforward_layernorm(x))
        if self.sparse:
            routed = self.experts(self.pre_feedforward_layernorm_2(x), *self.router(x))
            update = self.post_feedforward_layernorm_1(update) + self.post_feedforward_layernorm_2(routed)
        return (x + self.post_feedforward_layernorm(update)) * self.layer_scalar.to(x.dtype)


class Decoder(nn.Module):
    def __init__(self, config: DecoderConfig):
        super().__init__()
        self.config = config
        self.pack_tokens = 0  # see compile_layers
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        nn.init.normal_(self.embed_tokens.weight, std=0.02)  # at torch's 1.0, a tied head would start far too sure
        kind = SandwichLayer if config.sandwich else Layer
        self.layers = nn.ModuleList(kind(config, layer) for layer in config.layers)
        self.norm = RMSNorm(config.hidden_size, config.eps)
        if not config.tied:
            self.lm_head = linear(config.hidden_size, config.vocab_size)
        self.sights = [
            Sight(
                head_dim=layer.head_dim,
                group=config.heads // layer.kv_heads,
                scale=1.0 if config.sandwich else layer.head_dim**-0.5,
                window=layer.window,
                two_way_images=config.two_way_images and layer.window is not None,
            )
            for layer in config.layers
        ]

    @property
    def head(self) -> Tensor:
        """(V, D): the logits are `hidden @ head.T`, before any softcap."""
        return (self.embed_tokens if self.config.tied else self.lm_head).weight

    def project(self, hidden: Tensor) -> Tensor:
        return F.linear(hidden, self.head)

    def logits(self, hidden: Tensor) -> Tensor:
        logits, softcap = self.project(hidden).float(), self.config.softcap
        return softcap * torch.tanh(logits / softcap) if softcap else logits

    def embed(self, tokens: Tensor, average: bool = False) -> Tensor:
        """(T,) -> (T, D). To `average`, as Voila does, each position has several tokens: (T, n)."""
        embeds = F.embedding_bag(tokens, self.embed_tokens.weight) if average else self.embed_tokens(tokens)
        if self.config.sandwich:
            # Gemma rounds the scale to the weights' dtype first: in bf16, the root of 2816 is 53.
            return embeds * torch.tensor(self.config.hidden_size**0.5, dtype=embeds.dtype)
        return embeds

    def compile_layers(self, pack_tokens: int) -> None:
        """For training on a GPU: fuse the norms, the rotations and the shuffles between experts.

        Packs are padded to `pack_tokens` from now on, so that each kind of layer is compiled once. Only `forward` is
        compiled, which leaves the hooks of FSDP and of activation checkpointing outside.
        """
        self.pack_tokens = pack_tokens
        torch._dynamo.config.recompile_limit = 32  # student and teacher each have several kinds of layer
        for layer in self.layers:
            layer.forward = torch.compile(layer.forward, dynamic=False)

    def forward(self, embeds: Tensor, view: View) -> Tensor:
        """(T, D) embeddings -> (T, D) hidden rows."""
        x = embeds
        if isinstance(view, Packed) and self.pack_tokens:
            extra = -len(x) % self.pack_tokens
            x, view = F.pad(x, (0, 0, 0, extra)), view.padded(extra)
        ropes = [layer.rope for layer in self.config.layers]
        tables = {rope: [table.to(x.dtype) for table in rope.tables(view.positions)] for rope in dict.fromkeys(ropes)}
        for layer, rope, attend in zip(self.layers, ropes, view.attention(self.sights)):
            x = layer(x, *tables[rope], attend)
        return self.norm(x[: len(embeds)])
