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
    if parts.voila and parts.decoder:
        return with_codes(parts.decoder, parts.voila, seed)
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


def random_backbone(sizes: dict, words: str | None) -> Blueprint:
    tokenizer = byte_tokenizer(Path(words).read_text("utf-8-sig") if words else "")
    config = {"vocab_size": max(tokenizer.controls.values()) + 1, "tie_word_embeddings": False} | sizes
    model = Blueprint(RELEASED | {"text_config": config}, tokenizer, {}).skeleton()
    model.decoder = type(model.decoder)(model.decoder.config)
    torch.nn.init.normal_(model.decoder.embed_tokens.weight)  # loud, or the first steps would drown the codes' rows
    return Blueprint(model.config, tokenizer, dict(released_names(model)))


def voila_config(backbone: Blueprint, voila: VoilaParts, mimi: codec.Codec) -> dict:
    text_config, K, width = copy.deepcopy(backbone.config["text_config"]), mimi.config.codebook_size, voila.audio_width
    text_config.pop("vision_config", None)
    text_config.get("text_config", text_config)["vocab_size"] += len(Marks._fields) + 2 * LEVELS * K
    audio_config = {"model_type": "qwen3", "hidden_size": width, "intermediate_size": 11 * width // 4, "head_dim": 32}
    audio_config |= {"num_attention_heads": width // 32, "num_hidden_layers": voila.audio_layers}
    config = RELEASED | {"model_type": VOILA, "text_config": text_config, "audio_transformer_config": audio_config}
    return config | {
        "codec": voila.codec,
        "codec_stamp": mimi.stamp,
        "codebook_size": K,
        "voice_width": voila.voice_width,
    }


def with_codes(decoder: str | dict, voila: VoilaParts, seed: int) -> Blueprint:
    """Grow a backbone's vocabulary by the marks and the codes, and give it an audio transformer."""
    if not Path(voila.voices).is_dir():
        raise InputError(f"model.voila.voices: {voila.voices} is not a folder; speaker.py makes a library")
    torch.manual_seed(seed)
    mimi = codec.load(voila.codec)
    backbone = random_backbone(decoder, voila.words) if isinstance(decoder, dict) else open_model(decoder)
    blueprint = Blueprint(voila_config(backbone, voila, mimi), backbone.tokenizer, backbone.tensors, Path(voila.voices))
    model, entries, A = blueprint.skeleton(), mimi.quantizer.entries(), voila.audio_width
    D = model.decoder.config.hidden_size

    # What is new starts as loud as the words.
    for name, _ in released_names(model):
        if name.startswith("language_model.") and name.endswith(("embed_tokens.weight", "lm_head.weight")):
            words = blueprint.tensors[name][:].float()
            marks, loudness = torch.randn(len(Marks._fields), D), words.square().mean().sqrt()
            new = torch.cat([marks, code_rows(entries, D), code_rows(entries, D)])
            blueprint.tensors[name] = torch.cat([words, loudness * new])
            if name.endswith("embed_tokens.weight"):
                model.voice_projector = torch.nn.Linear(voila.voice_width, D)
                torch.nn.init.normal_(model.voice_projector.weight, std=float(loudness))
    model.audio_transformer = fresh = AudioTransformer(model.config["audio_transformer_config"], D, entries.shape[1])
    fresh.decoder.embed_tokens.weight.data = code_rows(entries, A)
    fresh.decoder.head.data = code_rows(entries, A) * A**-0.5
    blueprint.tensors |= {name: tensor for name, tensor in released_names(model) if not tensor.is_meta}
    return blueprint
