"""Llama, Mistral, Qwen and Gemma 4 are one decoder with different settings, which this reads from a `config.json`.

An option that we do not implement is refused by name: ignoring it would load without complaint and answer wrongly.
"""

from dataclasses import dataclass
from typing import Any, Self

from support.formats.config import InputError
from support.layers.attention import AttentionSpec
from support.layers.basic import ACTIVATIONS, Rope

# What a config.json means when it leaves a key out.
DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": {"max_position_embeddings": 32768},  # also Qwen2.5
    "qwen3": {"max_position_embeddings": 32768, "head_dim": 128},
    "gemma4_text": {
        "max_position_embeddings": 131072,
        "head_dim": 256,
        "global_head_dim": 512,
        "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "tie_word_embeddings": True,
        "rope_parameters": {
            "sliding_attention": {"rope_theta": 1e4},
            "full_attention": {"rope_theta": 1e6, "rope_type": "proportional", "partial_rotary_factor": 0.25},
        },
    },
}
MUST_BE_OFF = (
    "attention_bias",
    "attention_dropout",
    "hidden_size_per_layer_input",
    "mlp_bias",
    "num_kv_shared_layers",
    "quantization_config",
    "rope_interleaved",
    "transformers_weights",
    "use_clipped_linears",
    "use_sliding_window",
)


class ConfigJson(dict[str, Any]):
    """The file's settings. A key that is missing from these, unlike any other KeyError, is the file's fault."""

    def __missing__(self, key: str) -> Any:
        raise InputError(f"config.json: {key!r} is missing")


def require(name: str, value: Any, *implemented: Any) -> Any:
    if value not in implemented:
        choices = ", ".join(map(repr, implemented))
        raise InputError(f"config.json: {name} = {value!r} is not implemented (only {choices})")
    return value


def check_whisper(config: dict[str, Any]) -> None:
    if config.get("model_type") != "whisper" or config.get("activation_function", "gelu") != "gelu":
        raise InputError(f"the encoder must be a Whisper with GELU, not {config.get('model_type')!r}")


def refuse_options(hf: dict[str, Any]) -> None:
    for name in MUST_BE_OFF:
        require(name, hf.get(name) or None, None)


@dataclass(frozen=True)
class LayerConfig:
    """What differs between the layers of one model."""

    kv_heads: int
    head_dim: int
    rope: Rope
    window: int | None  # a sliding layer sees this many tokens, itself included
    keys_are_values: bool


@dataclass(frozen=True)
class DecoderConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    max_position_embeddings: int
    heads: int
    layers: tuple[LayerConfig, ...]
    activation: str
    eps: float
    tied: bool  # the head is the embedding table
    qkv_bias: bool
    qk_norm: bool
    sandwich: bool  # Gemma's way: scaled embeddings, normed values and unscaled scores, norms around every block
    two_way_images: bool  # in sliding layers, an image's tokens all see each other
    softcap: float | None
    experts: int
    top_k: int
    expert_size: int

    @classmethod
    def from_hf(cls, config_json: dict[str, Any]) -> Self:
        """Read a text model's config, or the text part of a multimodal one."""
        refuse_options(config_json)
        hf = config_json.get("text_config") or config_json
        family = require("model_type", hf.get("model_type"), *DEFAULTS)
        hf = ConfigJson(DEFAULTS[family] | hf)
        refuse_options(hf)
        two_way = require("use_bidirectional_attention", hf.get("use_bidirectional_attention"), None, "vision")
        activation = "hidden_activation" if "hidden_activation" in hf else "hidden_act"
        sparse = hf.get("enable_moe_block")
        return cls(
            vocab_size=hf["vocab_size"],
            hidden_size=hf["hidden_size"],
            intermediate_size=hf["intermediate_size"],
            max_position_embeddings=hf["max_position_embeddings"],
            heads=hf["num_attention_heads"],
            layers=tuple(read_layer(hf, i) for i in range(hf["num_hidden_layers"])),
            activation=require(activation, hf.get(activation, "silu"), *ACTIVATIONS),
            eps=hf.get("rms_norm_eps", 1e-6),
            tied=hf.get("tie_word_embeddings", False),
            qkv_bias=family == "qwen2",
            qk_norm=family in ("qwen3", "gemma4_text"),
            sandwich=family == "gemma4_text",
            two_way_images=two_way == "vision",
            softcap=hf.get("final_logit_softcapping"),
            experts=hf["num_experts"] if sparse else 0,
            top_k=hf["top_k_experts"] if sparse else 0,
            expert_size=hf["moe_intermediate_size"] if sparse else 0,
        )

    def attention_specs(self) -> list[AttentionSpec]:
        return [
            AttentionSpec(
                head_dim=layer.head_dim,
                group=self.heads // layer.kv_heads,
                scale=1.0 if self.sandwich else layer.head_dim**-0.5,
                window=layer.window,
                two_way_images=self.two_way_images and layer.window is not None,
            )
            for layer in self.layers
        ]

    def flops_per_token(self, context: float) -> float:
        """Forward FLOPs, without the head, averaged over a causal sequence of `context` tokens."""
        feed_forward = self.hidden_size * (3 * (self.intermediate_size + self.top_k * self.expert_size) + self.experts)
        products = 0.0
        for layer in self.layers:
            reach = min(layer.window or context, context)
            keys_seen = reach - reach * (reach - 1) / (2 * context)
            projected_heads = 2 * self.heads + (1 if layer.keys_are_values else 2) * layer.kv_heads
            products += feed_forward + layer.head_dim * (
                self.hidden_size * projected_heads + 2 * self.heads * keys_seen
            )
        return 2 * products


def read_layer(hf: dict[str, Any], index: int) -> LayerConfig:
    full, kinds = "full_attention", ["full_attention"]
    kind = full
    if hf["model_type"] == "gemma4_text":
        kinds.append("sliding_attention")
        if (index + 1) % 6 and index + 1 < hf["num_hidden_layers"]:
            kind = "sliding_attention"
    if hf["model_type"] == "mistral":  # whose window may be null
        kind = "sliding_attention"
        kinds.append(kind)
    if hf.get("layer_types"):
        kind = require("layer_types", hf["layer_types"][index], *kinds)

    keys_are_values = kind == full and hf.get("attention_k_eq_v", False)
    # The released Gemma 4 gives its full layers' sizes as global_*; `transformers` saves them again by layer number.
    own = {}
    if "per_layer_config" in hf:
        own = {int(i): sizes for i, sizes in hf["per_layer_config"].items()}.get(index, {})
    elif kind == full:
        own["head_dim"] = hf.get("global_head_dim")
        own["num_key_value_heads"] = keys_are_values and hf.get("num_global_key_value_heads")
    for name in own:
        require("per_layer_config", name, "head_dim", "num_key_value_heads")
    heads = hf["num_attention_heads"]
    head_dim = own.get("head_dim") or hf.get("head_dim") or hf["hidden_size"] // heads
    kv_heads = own.get("num_key_value_heads") or hf.get("num_key_value_heads") or heads
    window = None if kind == full else hf["sliding_window"]
    return LayerConfig(kv_heads, head_dim, read_rope(hf, kind, head_dim), window, keys_are_values)


def read_rope(hf: dict[str, Any], kind: str, head_dim: int) -> Rope:
    # Published checkpoints spell it both ways: rope_theta beside rope_scaling, or everything in rope_parameters.
    given = hf.get("rope_scaling") or hf.get("rope_parameters") or {}
    rope = ConfigJson(hf | given.get(kind, given))
    rope_type = require(
        "rope_type", rope.get("rope_type", rope.get("type", "default")), "default", "llama3", "proportional"
    )
    theta, turning = rope.get("rope_theta", 1e4), rope.get("partial_rotary_factor", 1.0)
    if rope_type == "proportional":
        require("the rope's factor", rope.get("factor", 1.0), 1.0)
        return Rope(head_dim, theta, turning)
    require("partial_rotary_factor", turning, 1.0)
    if rope_type == "llama3":
        stretch = "factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"
        return Rope(head_dim, theta, stretch=tuple(rope[name] for name in stretch))
    return Rope(head_dim, theta)
