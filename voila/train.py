"""Training Voila: a recipe that gives train.py another model, and another way to make examples.

A new model is a text backbone whose vocabulary has grown by the marks and the codes, and a new audio transformer.
"""

import copy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from data import Example, Mixture
from model import Blueprint, Decoder, open_model
from support.formats import released
from support.formats.config import InputError
from support.formats.conversation import Conversation
from support.formats.tokenizer import byte_tokenizer
from support.training.recipe import Recipe
from voila import codec
from voila.codec import LEVELS
from voila.model import VOILA, AudioTransformer, Marks, VoilaModel, open_voila
from voila.sequence import VoilaChat
from voila.speaker import WIDTH

SWAPPED = 0.03, 0.15, 0.15, 0.15  # the share of an augmented clip's codes, by level


@dataclass
class VoilaSettings:
    """[model.voila]"""

    voices: str  # the library, a folder that `nanovoice speaker` made
    codec: str = codec.MIMI
    voice_width: int = WIDTH
    audio_layers: int = 4
    audio_width: int = 1024
    words: str | None = None  # for a random decoder: a text file, whose words each get a token

    def __post_init__(self) -> None:
        if min(self.voice_width, self.audio_layers, self.audio_width) < 1 or self.audio_width % 32:
            raise InputError("model.voila's sizes must be positive, and audio_width a multiple of 32")


@dataclass
class VoilaParts(released.Parts):
    voila: VoilaSettings | None = None

    def is_complete(self) -> bool:
        return bool(self.voila and self.decoder and not self.encoder)


@dataclass
class VoilaRecipe(Recipe):
    TRAINABLE = ["decoder", "audio_transformer", "voice_projector"]

    model: VoilaParts
    # The share of its own past codes that the model reads wrong, as it will when it generates.
    code_noise: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.distils:
            raise InputError("a text teacher cannot predict codes, so a Voila recipe's sources take no kl")
        if not 0 <= self.code_noise <= 1:
            raise InputError("code_noise is a fraction from 0 to 1")

    def blueprint(self) -> Blueprint:
        if self.model.voila and self.model.decoder:
            return with_codes(self.model.decoder, self.model.voila, self.seed)
        return open_voila(str(self.model.path))

    def set_trainable(self, model: Any, dtype: torch.dtype) -> Any:
        model.code_noise = self.code_noise
        return super().set_trainable(model, dtype)

    def mixture(self, model: Any) -> Mixture:
        make = partial(make_example, VoilaChat(model))
        return Mixture(
            self.sources,
            make,
            self.seed,
            self.pack_tokens,
            self.packs_per_step,
            augment_codes,
            max_bad_rows=self.max_bad_rows,
        )


def make_example(chat: VoilaChat, conversation: Conversation, source: int, distilled: bool) -> Example:
    frames = sum(len(part["codes"]) for part in conversation.parts("codes"))
    return Example(source, chat.turns(conversation), [], frames * codec.FRAME_SECONDS)


def augment_codes(conversation: Conversation, rng: np.random.Generator) -> None:
    """The sound is encoded only once, so it is the user's codes that vary: some come from other frames of the clip."""
    for message in conversation.messages:
        for part in message["content"] if message["role"] == "user" else []:
            codes = part.get("codes")
            if not codes or any(type(frame) is not list or len(frame) != LEVELS for frame in codes):
                continue  # VoilaChat reports a malformed frame
            shape, own = (len(codes), LEVELS), np.arange(len(codes))[:, None]
            donors = np.where(rng.random(shape) < SWAPPED, rng.integers(len(codes), size=shape), own)
            part["codes"] = [[codes[i][level] for level, i in enumerate(row)] for row in donors]


def random_backbone(sizes: dict, words: str | None) -> Blueprint:
    tokenizer = byte_tokenizer(Path(words).read_text("utf-8-sig") if words else "")
    vocab_size = max(tokenizer.controls.values()) + 1
    config = {"vocab_size": vocab_size, "tie_word_embeddings": False} | sizes
    model = Blueprint(released.DEFAULTS | {"text_config": config}, tokenizer, {}).on_meta()
    model.decoder = Decoder(model.decoder.config)
    # A deviation of 1: the codes' rows get the same scale, and the first steps would swamp smaller ones.
    torch.nn.init.normal_(model.decoder.embed_tokens.weight)
    return Blueprint(model.config, tokenizer, dict(released.named_tensors(model)))


def voila_config(backbone: Blueprint, voila: VoilaSettings, mimi: codec.Codec) -> dict:
    text_config = copy.deepcopy(backbone.config["text_config"])
    K, width = mimi.config.codebook_size, voila.audio_width
    text_config.pop("vision_config", None)
    text_config.get("text_config", text_config)["vocab_size"] += len(Marks._fields) + 2 * LEVELS * K
    audio_config = {"model_type": "qwen3", "num_hidden_layers": voila.audio_layers}
    audio_config |= {"hidden_size": width, "intermediate_size": 11 * width // 4}
    audio_config |= {"num_attention_heads": width // 32, "head_dim": 32}
    return released.DEFAULTS | {
        "model_type": VOILA,
        "text_config": text_config,
        "audio_transformer_config": audio_config,
        "codec": voila.codec,
        "codec_stamp": mimi.stamp,
        "codebook_size": K,
        "voice_width": voila.voice_width,
    }


def code_rows(entries: Tensor, width: int) -> Tensor:
    """The codec's (L, K, channels) -> (L * K, width), with an RMS of 1: each level has its own random projection."""
    rows = (entries - entries.mean(1, keepdim=True)) @ torch.randn(LEVELS, entries.shape[2], width)
    return F.rms_norm(rows.flatten(0, 1), (width,))


def frame_rows(entries: Tensor, width: int) -> Tensor:
    """The same for rows that will be averaged. The acoustic levels share a projection, and keep their relative sizes.

    Their sum then stands for the codec's own vector, whichever codes happened to spell it.
    """
    centred = entries - entries.mean(1, keepdim=True)
    parts = [part @ torch.randn(entries.shape[2], width) for part in centred.split([1, LEVELS - 1])]
    return torch.cat([2**0.5 * part / part.sum(0).std() for part in parts]).flatten(0, 1)


def with_codes(decoder: str | dict, voila: VoilaSettings, seed: int) -> Blueprint:
    """Grow a backbone's vocabulary by the marks and the codes, and give it an audio transformer."""
    if not Path(voila.voices).is_dir():
        raise InputError(f"model.voila.voices: {voila.voices} is not a folder; `nanovoice speaker` makes a library")
    torch.manual_seed(seed)
    mimi = codec.load(voila.codec)
    backbone = random_backbone(decoder, voila.words) if isinstance(decoder, dict) else open_model(decoder)
    model_class = partial(VoilaModel, voices=Path(voila.voices))
    config = voila_config(backbone, voila, mimi)
    blueprint = Blueprint(config, backbone.tokenizer, backbone.tensors, model_class)
    model, entries, A = blueprint.on_meta(), mimi.quantizer.entries(), voila.audio_width
    D = model.decoder.config.hidden_size

    # The new rows start at the scale of the words' rows.
    for name, _ in released.named_tensors(model):
        if name.startswith("language_model.") and name.endswith(("embed_tokens.weight", "lm_head.weight")):
            words = blueprint.tensors[name][:].float()
            marks, scale = torch.randn(len(Marks._fields), D), words.square().mean().sqrt()
            new = torch.cat([marks, frame_rows(entries, D), frame_rows(entries, D)])
            blueprint.tensors[name] = torch.cat([words, scale * new])
            if name.endswith("embed_tokens.weight"):
                model.voice_projector = torch.nn.Linear(voila.voice_width, D)
                torch.nn.init.normal_(model.voice_projector.weight, std=float(scale))
    fresh = AudioTransformer(config["audio_transformer_config"], D, entries.shape[1])
    model.audio_transformer = fresh
    fresh.decoder.embed_tokens.weight.data = code_rows(entries, A)
    fresh.decoder.head.data = code_rows(entries, A) * A**-0.5
    blueprint.tensors |= {name: x for name, x in released.named_tensors(model) if not x.is_meta}
    return blueprint
