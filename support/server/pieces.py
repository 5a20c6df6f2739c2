"""Read a long prompt in pieces, between which the engine decodes for its other callers.

This is `advance` in generate.py, as a generator that yields after every few hundred rows of one layer. Cutting by
layer keeps a piece to a few hundredths of a second on a CPU, and its matmuls large enough to run at their full rate.

Shapes: F spectrogram columns, M mel bands, S frames, C encoder width, H heads, E channels in a head, T tokens,
A audio tokens, D decoder width.
"""

from collections.abc import Generator, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from generate import Context
from model import SpeechModel
from support.formats import audio
from support.formats.audio import Clip
from support.formats.chat import Slot, Token
from support.formats.conversation import Picture
from support.layers.attention import Cached

PIECE_ROWS = {"cpu": 192, "cuda": 2048}
Pieces = Generator[bool, None, Tensor]  # yields True after each piece, and returns the result


def encoder_layer(layer: Any, x: Tensor, rows: int) -> Pieces:
    """(S, C) -> (S, C). Once the keys and values of all frames are known, no frame's output depends on another's."""
    attention = layer.self_attn

    def heads(x: Tensor) -> Tensor:
        return x.view(1, len(x), attention.heads, -1).transpose(1, 2)  # (1, H, S, E)

    yield True
    normed = layer.self_attn_layer_norm(x)
    k, v = heads(attention.k_proj(normed)), heads(attention.v_proj(normed))
    outputs = []
    for block, normed_block in zip(x.split(rows), normed.split(rows)):
        yield True
        mixed = F.scaled_dot_product_attention(heads(attention.q_proj(normed_block)), k, v)
        block = block + attention.out_proj(mixed[0].transpose(0, 1).flatten(1))
        outputs.append(block + layer.fc2(F.gelu(layer.fc1(layer.final_layer_norm(block)))))
    return torch.cat(outputs)


def encode_clip(model: SpeechModel, clip: Clip, rows: int) -> Pieces:
    """A clip's audio tokens, (A, D), 30 s at a time."""
    encoder, positions = model.encoder, model.encoder.embed_positions.weight
    waveform = model.waveform(clip).to(model.device)
    yield True
    mel = audio.log_mel(waveform, encoder.bands).to(positions.dtype)  # (F, M)
    audio_tokens = []
    for chunk in mel.split(2 * encoder.chunk_frames):
        x = chunk.T  # (M, F)
        for conv in encoder.conv1, encoder.conv2:
            yield True
            x = F.gelu(conv(F.pad(x, (1, 1))))
        x = x.T.contiguous() + positions[: x.shape[1]]  # (S, C)
        for layer in encoder.layers:
            x = yield from encoder_layer(layer, x, rows)
        yield True
        audio_tokens.append(model.projector([encoder.layer_norm(x)]))
    return torch.cat(audio_tokens)


def embed(model: SpeechModel, tokens: list[Token], rows: int) -> Pieces:
    """(T, D), as from `SpeechModel.embed`. An image is one piece."""
    ids = torch.tensor([token if isinstance(token, int) else 0 for token in tokens], device=model.device)
    embeds = model.decoder.embed(ids)
    slots: dict[Clip | Picture, dict[int, int]] = {}  # for each, its tokens' positions -> their places within it
    for position, token in enumerate(tokens):
        if isinstance(token, Slot):
            slots.setdefault(token.media, {})[position] = token.place
    for media, places in slots.items():
        yield True
        if isinstance(media, Clip):
            encoded = yield from encode_clip(model, media, rows)
        else:
            encoded = model.vision([model.vision.pixels(media.image).to(model.device)])
        embeds[list(places)] = encoded[list(places.values())].to(embeds.dtype)
    return embeds


def in_image(token: Token) -> bool:
    return isinstance(token, Slot) and isinstance(token.media, Picture)


def read(model: SpeechModel, context: Context, sequence: list[Token]) -> Iterator[bool]:
    """Bring the context up to the sequence. If this is left unfinished, the context still holds a prefix of it."""
    tokens = context.rewind(sequence, 0)
    if not tokens:
        return
    decoder, rows = model.decoder, PIECE_ROWS[model.device.type]
    embeds = yield from embed(model, tokens, rows)
    start = 0
    while start < len(tokens):
        end = min(start + rows, len(tokens))
        while end < len(tokens) and in_image(tokens[end]):  # an image's tokens see one another
            end += 1
        x = embeds[start:end]
        marks = [0 if in_image(token) else -1 for token in tokens[start:end]]
        images = torch.tensor(marks, device=model.device) if 0 in marks else None
        layout = Cached([context.cache], [len(x)], model.device, images)
        for layer, config, attend in zip(decoder.layers, decoder.config.layers, layout.attention(decoder.specs)):
            yield True
            x = layer(x, *config.rope.tables(layout.positions, x.dtype), attend)
        context.tokens += tokens[start:end]
        start = end
