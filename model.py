"""The whole model: sound and pictures become embeddings, and take their places among the words (Apriel Voice, 3).

    clip -> encoder -> projector --+
    picture -> vision tower -------+-> decoder -> hidden
    token id -> embedding table ---+

A sequence is a list of tokens. A token is either a text id or a `Slot`, one position's share of a clip or
a picture. Slots compare like ids, so code that looks for a common prefix needs to know nothing about media.

Shapes: T tokens, D decoder width.
"""

from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import audio
from attention import Cached, KVCache, Packed
from audio import Clip
from config import InputError
from conversation import Picture
from decoder import Decoder, DecoderConfig
from encoder import Encoder
from projector import Projector
from tokenizer import Tokenizer
from vision import Vision


class Slot(NamedTuple):
    media: Clip | Picture
    place: int
    size: int  # how many slots the clip or picture fills


Token = int | tuple  # a text id, a Slot, or one of the kinds that voila.py adds


class SpeechModel(nn.Module):
    def __init__(self, config: dict, tokenizer: Tokenizer) -> None:
        """`config` is the released model's config.json. Without its `audio_config`, this is the bare backbone."""
        super().__init__()
        self.config, self.tokenizer = config, tokenizer
        self.decoder = Decoder(DecoderConfig.from_hf(config["text_config"]))
        self.hears, self.sees = bool(config.get("audio_config")), bool(config["text_config"].get("vision_config"))
        if self.hears:
            self.encoder = Encoder(config["audio_config"]).requires_grad_(False)
            widths = self.encoder.width, config["hidden_size"], self.decoder.config.hidden_size
            self.projector = Projector(*widths, config["stack_factor"], config["projector_ln_mid"])
        if self.sees:
            self.vision = Vision(config["text_config"]).requires_grad_(False)

    @property
    def device(self) -> torch.device:
        return self.decoder.norm.weight.device

    def waveform(self, clip: Clip) -> Tensor:
        """What the encoder is given for a clip, in training and in use alike."""
        waveform = audio.trim(clip.waveform) if self.config["trim_silence"] else clip.waveform
        short = self.config["pad_short_clips"] and len(waveform) < 2 * audio.RATE
        return torch.from_numpy(np.pad(waveform, (3 * audio.RATE * short, max(0, audio.WINDOW - len(waveform)))))

    def slots(self, media: Clip | Picture) -> list[Token]:
        if isinstance(media, Clip) and self.hears:
            size = sum(map(self.projector.count, self.encoder.lengths(len(self.waveform(media)))))
        elif isinstance(media, Picture) and self.sees:
            size = self.vision.count(media.image)
        else:
            raise InputError(f"this model has no {'audio encoder' if isinstance(media, Clip) else 'vision tower'}")
        return [Slot(media, place, size) for place in range(size)]

    def hear(self, clips: list[Clip]) -> Tensor:
        return self.projector(self.encoder([self.waveform(clip) for clip in clips]))

    def embed(self, tokens: list[Token]) -> Tensor:
        """(T, D): look up the text ids, then overwrite each slot with its row of its clip or picture."""
        embeds = self.decoder.embed(self.tensor([token if isinstance(token, int) else 0 for token in tokens]))
        slots = {i: token for i, token in enumerate(tokens) if isinstance(token, Slot)}
        sizes = {slot.media: slot.size for slot in slots.values()}
        clips = [media for media in sizes if isinstance(media, Clip)]
        pictures = [media for media in sizes if isinstance(media, Picture)]
        rows = [self.hear(clips)] if clips or (self.hears and torch.is_grad_enabled()) else []
        rows += [self.vision([picture.image for picture in pictures])] if pictures else []
        if not rows:
            return embeds
        order: list[Clip | Picture] = [*clips, *pictures]
        starts = dict(zip(order, accumulate((sizes[media] for media in order), initial=0)))
        picked = self.tensor([starts[slot.media] + slot.place for slot in slots.values()])
        return embeds.index_put((self.tensor(list(slots)),), torch.cat(rows).to(embeds.dtype)[picked])

    def forward(self, tokens: list[Token], positions: list[int], ends: list[int]) -> Tensor:
        """Training: the hidden rows (T, D) of a pack, laid out as attention.Packed describes."""
        return self.decoder(self.embed(tokens), Packed(self.tensor(positions), self.tensor(ends), self.images(tokens)))

    def extend(self, caches: list[KVCache], additions: list[list[Token]]) -> Tensor:
        """Inference: append each list of tokens to its cache, and return each one's last hidden row."""
        tokens, counts = [token for addition in additions for token in addition], [len(new) for new in additions]
        hidden = self.decoder(self.embed(tokens), Cached(caches, counts, self.device, self.images(tokens)))
        return hidden[self.tensor(list(accumulate(counts))) - 1]

    def images(self, tokens: list[Token]) -> Tensor | None:
        """Number each picture's tokens, which may see one another, by where the picture starts; -1 for the rest."""
        numbers = [
            i - t.place if isinstance(t, Slot) and isinstance(t.media, Picture) else -1 for i, t in enumerate(tokens)
        ]
        return self.tensor(numbers) if max(numbers) >= 0 else None

    def tensor(self, numbers: list[int]) -> Tensor:
        return torch.tensor(numbers, dtype=torch.long, device=self.device)
