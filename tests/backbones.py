"""Small random checkpoints, made and saved by `transformers`: the oracle for every backbone."""

import json

import torch
import transformers

from model import Decoder
from support.layers.architecture import DecoderConfig

FAMILIES = ["llama", "mistral", "qwen2", "qwen3", "gemma4"]
WINDOW = 7
SIZES = dict(hidden_size=48, intermediate_size=56, num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2)
LLAMA3_ROPE = dict(
    rope_type="llama3",
    rope_theta=500.0,
    factor=8.0,
    low_freq_factor=1.0,
    high_freq_factor=4.0,
    original_max_position_embeddings=32,
)
GEMMA4_TEXT = SIZES | dict(
    head_dim=16,
    global_head_dim=32,
    num_global_key_value_heads=1,
    attention_k_eq_v=True,
    layer_types=["sliding_attention", "full_attention"],
    sliding_window=WINDOW,
    hidden_size_per_layer_input=0,
    enable_moe_block=True,
    num_experts=5,
    top_k_experts=2,
    moe_intermediate_size=24,
    final_logit_softcapping=3.0,
    use_bidirectional_attention="vision",
)
GEMMA4_VISION = dict(
    hidden_size=24,
    intermediate_size=40,
    num_hidden_layers=2,
    num_attention_heads=2,
    num_key_value_heads=2,
    head_dim=12,
    patch_size=2,
    position_embedding_size=256,
    standardize=True,
)


def reference(family, vocab_size=101, image_token_id=None, **changes):
    """A `transformers` model. Gemma 4 has experts, and a vision tower that makes at most 70 tokens of an image."""
    if family == "gemma4":
        config = transformers.Gemma4Config(
            text_config=GEMMA4_TEXT | changes | {"vocab_size": vocab_size},
            vision_config=dict(GEMMA4_VISION),
            image_token_id=vocab_size - 1 if image_token_id is None else image_token_id,
            boi_token_id=vocab_size - 3,
            eoi_token_id=vocab_size - 2,
            audio_token_id=0,
            video_token_id=0,
            vision_soft_tokens_per_image=70,
        )
    else:
        own = {"llama": {"rope_parameters": dict(LLAMA3_ROPE)}, "qwen3": {"head_dim": 16, "tie_word_embeddings": True}}
        own |= {"mistral": {"head_dim": 16, "sliding_window": WINDOW}, "qwen2": {}}
        config = transformers.AutoConfig.for_model(family, vocab_size=vocab_size, **SIZES | own[family] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        # Norms and scales start at exactly 1, where leaving one out would go unnoticed.
        noise = torch.randn(tensor.shape, generator=generator)
        gain = tensor.ndim == 1 and not name.endswith("bias")
        tensor.copy_(1 + 0.2 * noise if gain else noise * tensor.shape[-1] ** -0.5)
    return model


def save(family, folder, vocab_size=101, **changes):
    """Write config.json and model.safetensors into `folder`, and return the model."""
    model = reference(family, vocab_size, **changes)
    model.save_pretrained(folder)
    return model


def config_json(model):
    return json.loads(model.config.to_json_string())


def text_model(model):
    return getattr(model.model, "language_model", model.model)


def decoder_like(model):
    """Our decoder, with the weights of `model`."""
    decoder = Decoder(DecoderConfig.from_hf(config_json(model)))
    head = {} if decoder.config.tied else {"lm_head.weight": model.lm_head.weight}
    decoder.load_state_dict(text_model(model).state_dict() | head)
    return decoder
