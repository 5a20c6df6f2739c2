"""A recipe's [model]: pretrained parts and new ones, joined into a model that is ready to train.

A backbone gets either ears (an encoder and a projector, for Apriel Voice) or codes (for Voila).
"""

import copy
from dataclasses import dataclass
from pathlib import Path

import torch

import codec
from config import InputError
from rvq import LEVELS
from speaker import WIDTH
from store import RELEASED, Blueprint, open_model, released_names, with_encoder
from tokenizer import AUDIO, byte_tokenizer
from voila import VOILA, AudioTransformer, Marks, code_rows


@dataclass
class VoilaParts:
    """[model.voila]"""

    voices: str  # the library, a folder that speaker.py made
    codec: str = codec.MIMI
    voice_width: int = WIDTH
    audio_layers: int = 4
    audio_width: int = 1024
    words: str | None = None  # for a random decoder: a text file, whose words each get a token

    def __post_init__(self) -> None:
        if min(self.voice_width, self.audio_layers, self.audio_width) < 1 or self.audio_width % 32:
            raise InputError("model.voila's sizes must be positive, and audio_width a multiple of 32")


@dataclass
class Parts:
    """A recipe's [model]: the `path` of a saved model, or the parts of a new one."""

    path: str | None = None
    encoder: str | dict | None = None  # a name or a folder; or a config.json as a table, for random weights
    decoder: str | dict | None = None
    projector_width: int = 4096
    pad_short_clips: bool = False  # as the released model does: 3 s of silence before a clip of under 2 s
    trim_silence: bool = False
    voila: VoilaParts | None = None

    def __post_init__(self) -> None:
        if self.path and vars(self) != {key: getattr(Parts, key) for key in vars(self)} | {"path": self.path}:
            raise InputError("model.path names a saved model, which brings its own settings: remove the others")
        if not self.path and not (self.decoder and bool(self.encoder) != bool(self.voila)):
            raise InputError("[model] needs either a path, or an encoder and a decoder, or [model.voila] and a decoder")
        if self.projector_width < 2 or self.projector_width % 2:
            raise InputError("model.projector_width must be even and positive: SwiGLU halves it")


def assemble(parts: Parts, seed: int) -> Blueprint:
    """Join an encoder and a backbone with a new projector. Every rank draws the same random weights."""
    if parts.path:
        return open_model(parts.path)
    if parts.voila:
        return with_codes(parts, parts.voila, seed)
    if isinstance(parts.decoder, str):
        blueprint = open_model(parts.decoder)
    else:
        blueprint = Blueprint(RELEASED | {"text_config": parts.decoder}, byte_tokenizer(), {})
    if isinstance(parts.encoder, str):
        blueprint = with_encoder(blueprint, parts.encoder)
    else:
        blueprint.config["audio_config"] = parts.encoder
    blueprint.config |= {
        "hidden_size": parts.projector_width,
        "pad_short_clips": parts.pad_short_clips,
        "trim_silence": parts.trim_silence,
        "audio_token_index": blueprint.tokenizer.controls[AUDIO],
    }
    model = blueprint.skeleton()
    torch.manual_seed(seed)
    if isinstance(parts.encoder, dict):
        model.encoder = type(model.encoder)(parts.encoder)
    if isinstance(parts.decoder, dict):
        model.decoder = type(model.decoder)(model.decoder.config)
        if model.sees:
            model.vision = type(model.vision)(parts.decoder)
    for layer in model.projector.to_empty(device="cpu").children():
        if isinstance(layer, torch.nn.Linear | torch.nn.RMSNorm):
            layer.reset_parameters()
    blueprint.tensors |= {name: tensor for name, tensor in released_names(model) if not tensor.is_meta}

    # Start the projector's output as loud as a word, so that the decoder takes it for one (ours).
    table = next(name for name, _ in released_names(model) if name.endswith("embed_tokens.weight"))
    model.decoder.embed_tokens = torch.nn.Embedding.from_pretrained(blueprint.tensors[table][:4096].float())
    words = model.decoder.embed(torch.arange(model.decoder.embed_tokens.num_embeddings))
    blueprint.tensors["multi_modal_projector.ln_post.weight"].fill_(words.square().mean().sqrt())
    return blueprint


def with_codes(parts: Parts, voila: VoilaParts, seed: int) -> Blueprint:
    """Grow a backbone's vocabulary by the marks and the codes, and give it an audio transformer."""
    if not Path(voila.voices).is_dir():
        raise InputError(f"model.voila.voices: {voila.voices} is not a folder; speaker.py makes a library")
    torch.manual_seed(seed)
    entries = codec.load(voila.codec).quantizer.entries()
    if isinstance(parts.decoder, dict):
        tokenizer = byte_tokenizer(Path(voila.words).read_text("utf-8-sig") if voila.words else "")
        sizes = {"vocab_size": max(tokenizer.controls.values()) + 1, "tie_word_embeddings": False} | parts.decoder
        backbone = Blueprint(RELEASED | {"text_config": sizes}, tokenizer, {})
        random = backbone.skeleton()
        random.decoder = type(random.decoder)(random.decoder.config)
        torch.nn.init.normal_(random.decoder.embed_tokens.weight)  # loud, or Adam's first steps would drown the codes
        backbone.tensors = dict(released_names(random))
    else:
        backbone = open_model(str(parts.decoder)).backbone()

    text_config, K, A = copy.deepcopy(backbone.config["text_config"]), entries.shape[1], voila.audio_width
    text_config.pop("vision_config", None)
    sizes = text_config.get("text_config", text_config)
    sizes["vocab_size"] += len(Marks._fields) + 2 * LEVELS * K
    depth = {"model_type": "qwen3", "hidden_size": A, "intermediate_size": 11 * A // 4, "head_dim": 32}
    depth |= {"num_attention_heads": A // 32, "num_hidden_layers": voila.audio_layers}
    config = RELEASED | {"model_type": VOILA, "text_config": text_config, "audio_transformer_config": depth}
    config |= {"codec": voila.codec, "codebook_size": K, "voice_width": voila.voice_width}
    blueprint = Blueprint(config, backbone.tokenizer, dict(backbone.tensors), Path(voila.voices))

    model, D = blueprint.skeleton(), sizes["hidden_size"]
    for name, _ in released_names(model):
        if name.startswith("language_model.") and name.endswith(("embed_tokens.weight", "lm_head.weight")):
            words = blueprint.tensors[name][:].float()
            marks, loudness = torch.randn(len(Marks._fields), D), words.square().mean().sqrt()
            new = torch.cat([marks, code_rows(entries, D), code_rows(entries, D)])
            blueprint.tensors[name] = torch.cat([words, loudness * new])
            if name.endswith("embed_tokens.weight"):
                model.voice_projector = torch.nn.Linear(voila.voice_width, D)
                torch.nn.init.normal_(model.voice_projector.weight, std=float(loudness))
    model.audio_transformer = mouth = AudioTransformer(depth, D, K)
    mouth.decoder.embed_tokens.weight.data = code_rows(entries, A)
    mouth.decoder.head.data = code_rows(entries, A) * A**-0.5
    blueprint.tensors |= {name: tensor for name, tensor in released_names(model) if not tensor.is_meta}
    return blueprint
