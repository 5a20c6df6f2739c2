"""The model: Whisper's encoder, a text decoder, and the splice between them (Apriel Voice, 3).

    clip -> encoder -> projector -> audio tokens --+
                                                   +-> one sequence -> decoder -> hidden
    token ids -> embedding table -> words ---------+

The decoder cannot tell an audio token from a word: each is a row of the same matrix. That is the
whole idea, and `SpeechModel.embed` is where it happens. Gemma 4's images enter in the same way.

There is no batch axis. Tokens lie end to end, and a *layout* says which of them see one another.
The modules keep their checkpoints' parameter names. The file ends with loading and saving.
In every file, "(ours)" marks what the paper does not have.

Shapes: F spectrogram columns, M mel bands, S frames, C encoder width, A audio tokens, T tokens,
N supervised rows, D decoder width, V vocabulary, H query heads, G key and value heads, E channels
in a head.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from projector import Projector
from support.formats import audio, released, weights
from support.formats.audio import Clip
from support.formats.chat import Slot, Token
from support.formats.config import InputError, cli
from support.formats.conversation import Picture
from support.formats.released import Parts
from support.formats.tokenizer import Tokenizer
from support.layers import ragged
from support.layers.architecture import DecoderConfig, LayerConfig, check_whisper
from support.layers.attention import Attend, AttentionSpec, Cached, KVCache, Layout, Packed
from support.layers.basic import MLP, RMSNorm, linear, rotate
from support.layers.frame_cache import FrameCache
from support.layers.hardware import hardware, to_device, tune_process
from support.layers.moe import Experts, Router
from support.layers.vision import Vision

# The encoder: a waveform in, 50 frames a second out.


class EncoderAttention(nn.Module):
    def __init__(self, C: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.q_proj = nn.Linear(C, C)
        self.k_proj = nn.Linear(C, C, bias=False)
        self.v_proj = nn.Linear(C, C)
        self.out_proj = nn.Linear(C, C)

    def forward(self, x: Tensor, attend: Attend) -> Tensor:
        """(S, C) -> (S, C)."""
        projections = self.q_proj, self.k_proj, self.v_proj
        q, k, v = (project(x).view(len(x), self.heads, -1) for project in projections)  # (S, H, E)
        return self.out_proj(attend(q, k, v).flatten(1))


class EncoderLayer(nn.Module):
    def __init__(self, C: int, heads: int, inner: int) -> None:
        super().__init__()
        self.self_attn_layer_norm = nn.LayerNorm(C)
        self.self_attn = EncoderAttention(C, heads)
        self.final_layer_norm = nn.LayerNorm(C)
        self.fc1 = nn.Linear(C, inner)
        self.fc2 = nn.Linear(inner, C)

    def forward(self, x: Tensor, attend: Attend) -> Tensor:
        x = x + self.self_attn(self.self_attn_layer_norm(x), attend)
        return x + self.fc2(F.gelu(self.fc1(self.final_layer_norm(x))))


class Encoder(nn.Module):
    """Whisper pads every clip to 30 s. Like the paper's model, this runs at the true length."""

    def __init__(self, config: dict) -> None:
        super().__init__()
        check_whisper(config)
        self.width = C = config["d_model"]
        self.bands = config["num_mel_bins"]
        self.chunk_frames = config.get("max_source_positions", 1500)  # 30 s
        self.conv1 = nn.Conv1d(self.bands, C, 3)
        self.conv2 = nn.Conv1d(C, C, 3, stride=2)
        self.embed_positions = nn.Embedding(self.chunk_frames, C)
        sizes = C, config["encoder_attention_heads"], config["encoder_ffn_dim"]
        self.layers = nn.ModuleList(EncoderLayer(*sizes) for _ in range(config["encoder_layers"]))
        self.layer_norm = nn.LayerNorm(C)

    def columns(self, samples: int) -> list[int]:
        """How many spectrogram columns each 30 s chunk of a waveform has."""
        total, most = samples // audio.HOP, 2 * self.chunk_frames
        return [min(most, total - start) for start in range(0, total, most)]

    def lengths(self, samples: int) -> list[int]:
        """How many frames each chunk becomes: conv2 halves its columns."""
        return [(columns + 1) // 2 for columns in self.columns(samples)]

    def forward(self, waveforms: list[Tensor]) -> list[Tensor]:
        """One (S, C) for each 30 s chunk of each waveform, in order.

        The chunks lie end to end in one tall matrix, and `ragged` keeps them from mixing.
        """
        if not waveforms:
            return []
        positions = self.embed_positions.weight
        counts = [count for waveform in waveforms for count in self.columns(len(waveform))]
        columns = torch.tensor(counts, device=positions.device)
        lengths = (columns + 1) // 2

        x = ragged.log_mel(waveforms, self.bands, positions.device).to(positions.dtype)  # (F, M)
        x = F.gelu(ragged.convolve(self.conv1, x, columns))  # (F, C)
        x = F.gelu(ragged.convolve(self.conv2, x, columns))  # (S, C)
        _, places = ragged.locate(lengths)
        x = x + positions[places]
        attend = ragged.attention(lengths)  # a frame sees all of its own chunk, and no other
        for layer in self.layers:
            x = layer(x, attend)
        return list(self.layer_norm(x).to(positions.dtype).split(lengths.tolist()))

    @torch.no_grad()
    def fit_norm(self, waveforms: list[Tensor]) -> None:
        """Give every output channel mean 0 and variance 1 on these waveforms (ours).

        A few of Whisper's channels dwarf the rest, and a new projector would spend its first
        minutes undoing that. The correction folds into the last LayerNorm.
        """
        frames = torch.cat([chunk for waveform in waveforms for chunk in self([waveform])])
        std, mean = torch.std_mean(frames.float(), dim=0)
        self.layer_norm.weight.div_(std + 1e-5)
        self.layer_norm.bias.sub_(mean).div_(std + 1e-5)


# The decoder: embeddings in, hidden rows out. The families of models differ only in `config`.


def plain_attention(spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Causal attention over one sequence. q is (T, H, E), k and v are (T, G, E) -> (T, H, E)."""
    k = k.repeat_interleave(spec.group, dim=1)  # H / G query heads share a key and value head
    v = v.repeat_interleave(spec.group, dim=1)
    index = torch.arange(len(q), device=q.device)
    distance = index[:, None] - index  # (T, T): how far back key j lies from query i
    visible = (distance >= 0) & (distance < (spec.window or len(q)))
    scores = torch.einsum("ihe,jhe->hij", q, k) * spec.scale
    probabilities = scores.masked_fill(~visible, -torch.inf).softmax(-1)
    return torch.einsum("hij,jhe->ihe", probabilities, v)


@dataclass
class Causal:
    """The plain layout: one sequence, with no cache.

    The others compute the same attention faster: `Packed` for a tree of sequences in training,
    and `Cached` for sequences whose earlier keys and values were kept.
    """

    positions: Tensor  # (T,)

    def attention(self, specs: list[AttentionSpec]) -> list[Attend]:
        """For each layer, its function from (q, k, v) to the mixed values."""
        return [partial(plain_attention, spec) for spec in specs]


class Attention(nn.Module):
    def __init__(self, config: DecoderConfig, layer: LayerConfig) -> None:
        super().__init__()
        D, H, G, E = config.hidden_size, config.heads, layer.kv_heads, layer.head_dim
        self.head_dim = E
        self.q_proj = nn.Linear(D, H * E, config.qkv_bias)
        self.k_proj = nn.Linear(D, G * E, config.qkv_bias)
        self.v_proj = None if layer.keys_are_values else nn.Linear(D, G * E, config.qkv_bias)
        self.o_proj = linear(H * E, D)
        self.q_norm = RMSNorm(E, config.eps) if config.qk_norm else nn.Identity()
        self.k_norm = RMSNorm(E, config.eps) if config.qk_norm else nn.Identity()
        v_norm = RMSNorm(E, config.eps, elementwise_affine=False)
        self.v_norm = v_norm if config.sandwich else nn.Identity()  # `sandwich` is Gemma 4's way

    def project(self, x: Tensor) -> tuple[Tensor, ...]:
        k = self.k_proj(x)
        return self.q_proj(x), k, k if self.v_proj is None else self.v_proj(x)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, attend: Attend) -> Tensor:
        q, k, v = (rows.view(x.shape[0], -1, self.head_dim) for rows in self.project(x))
        q = rotate(self.q_norm(q), cos, sin)  # (T, H, E), turned by its position (RoPE)
        k = rotate(self.k_norm(k), cos, sin)  # (T, G, E)
        mixed = attend(q, k, self.v_norm(v))  # (T, H, E)
        return self.o_proj(mixed.flatten(1))


class Layer(nn.Module):
    """Attention, then an MLP. Each reads a normed copy of the residual stream, and adds to it."""

    def __init__(self, config: DecoderConfig, layer: LayerConfig) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.hidden_size, config.eps)
        self.self_attn = Attention(config, layer)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.eps)
        self.mlp = MLP(config.hidden_size, config.intermediate_size, config.activation)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, attend: Attend) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), cos, sin, attend)
        return x + self.mlp(self.post_attention_layernorm(x))


class SandwichLayer(Layer):
    """Gemma 4's layer also norms what a block writes, and may have experts beside its MLP."""

    def __init__(self, config: DecoderConfig, layer: LayerConfig) -> None:
        super().__init__(config, layer)
        norm = partial(RMSNorm, config.hidden_size, config.eps)
        self.pre_feedforward_layernorm = norm()
        self.post_feedforward_layernorm = norm()
        self.layer_scalar = nn.Buffer(torch.ones(1))
        self.sparse = config.experts > 0
        if self.sparse:
            self.router = Router(config)
            self.experts = Experts(config)
            self.pre_feedforward_layernorm_2 = norm()
            self.post_feedforward_layernorm_1 = norm()
            self.post_feedforward_layernorm_2 = norm()

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, attend: Attend) -> Tensor:
        update = self.self_attn(self.input_layernorm(x), cos, sin, attend)
        x = x + self.post_attention_layernorm(update)
        update = self.mlp(self.pre_feedforward_layernorm(x))
        if self.sparse:
            routed = self.experts(self.pre_feedforward_layernorm_2(x), *self.router(x))
            update = self.post_feedforward_layernorm_1(update)
            update = update + self.post_feedforward_layernorm_2(routed)
        x = x + self.post_feedforward_layernorm(update)
        return x * self.layer_scalar.to(x.dtype)


class Decoder(nn.Module):
    """It takes embeddings, not ids, so that audio can stand among the words.

    It stops before the head, because only the few rows that bear loss ever need logits.
    """

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.config = config
        D, V = config.hidden_size, config.vocab_size
        self.embed_tokens = nn.Embedding(V, D)
        nn.init.normal_(self.embed_tokens.weight, std=0.02)  # at 1, a tied head starts far too sure
        kind = SandwichLayer if config.sandwich else Layer
        self.layers = nn.ModuleList(kind(config, layer) for layer in config.layers)
        self.norm = RMSNorm(D, config.eps)
        self.lm_head: Any = None if config.tied else linear(D, V)
        self.specs = config.attention_specs()

    @property
    def head(self) -> Tensor:
        """(V, D). A tied model uses its embedding table."""
        return (self.lm_head or self.embed_tokens).weight

    def logits(self, hidden: Tensor) -> Tensor:
        """(N, D) -> (N, V). Gemma squashes them into +-softcap."""
        logits = (self.lm_head(hidden) if self.lm_head else F.linear(hidden, self.head)).float()
        softcap = self.config.softcap
        return softcap * torch.tanh(logits / softcap) if softcap else logits

    def embed(self, ids: Tensor) -> Tensor:
        """(T,) -> (T, D). Given several ids for each position, (T, n), it averages them."""
        table = self.embed_tokens.weight
        embeds = F.embedding(ids, table) if ids.ndim == 1 else F.embedding_bag(ids, table)
        if self.config.sandwich:
            # Gemma rounds the scale to the weights' dtype first: in bf16, the root of 2816 is 53.
            return embeds * torch.tensor(self.config.hidden_size**0.5, dtype=embeds.dtype)
        return embeds

    def forward(self, x: Tensor, layout: Layout) -> Tensor:
        """(T, D) embeddings -> (T, D) hidden rows."""
        ropes = [layer.rope for layer in self.config.layers]
        angles = {rope: rope.tables(layout.positions, x.dtype) for rope in dict.fromkeys(ropes)}
        for layer, rope, attend in zip(self.layers, ropes, layout.attention(self.specs)):
            cos, sin = angles[rope]
            x = layer(x, cos, sin, attend)
        return self.norm(x)


# The splice. In Python, a sequence is a list of tokens, and a token is a text id or a
# `Slot(media, place, size)`: audio token number `place` of the `size` that the clip `media` fills.
# `SpeechModel.inputs` turns such a list into tensors:
#
#     tokens         Say  :   a0  a1  a2  ?       a0, a1 and a2 are the slots of clip a
#     ids            31   9   0   0   0   14
#     clips.places            2   3   4           where the audio tokens go
#     clips.rows              0   1   2           which of the projector's rows goes to each place


class Clips(NamedTuple):
    """The clips of a sequence, and where their audio tokens go."""

    samples: Tensor  # the waveforms end to end, so that they reach a GPU in one copy
    sizes: Tensor  # the samples in each
    keys: Tensor  # the key of each in the frame cache, or 0
    places: Tensor  # (A,)
    rows: Tensor  # (A,); a clip that appears twice is encoded once


class Images(NamedTuple):
    pixels: list[Tensor]
    places: Tensor
    rows: Tensor


class Inputs(NamedTuple):
    ids: Tensor  # (T,)
    clips: Clips
    images: Images

    def image_marks(self) -> Tensor | None:
        """(T,): 0 inside an image and -1 outside. In Gemma 4, an image's tokens see one another."""
        if not self.images.pixels:
            return None
        return torch.full_like(self.ids, -1).index_fill(0, self.images.places, 0)


class View(NamedTuple):
    """Many sequences, packed into one tree. data.py makes it, and explains `ends`."""

    inputs: Inputs
    positions: Tensor  # (T,)
    ends: Tensor  # (T,)
    predictors: Tensor  # (N,): for each supervised token, the row that predicts it


def find_media(tokens: list[Token], kind: type) -> tuple[list, Tensor, Tensor]:
    """The media of one `kind`, Clip or Picture, and the places and rows of their slots."""
    places, rows = [], []
    first_row: dict[Clip | Picture, int] = {}
    total_rows = 0
    for position, token in enumerate(tokens):
        if isinstance(token, Slot) and isinstance(token.media, kind):
            if token.media not in first_row:
                first_row[token.media] = total_rows
                total_rows += token.size
            places.append(position)
            rows.append(first_row[token.media] + token.place)
    return list(first_row), integers(places), integers(rows)


def integers(values: list) -> Tensor:
    return torch.tensor(values, dtype=torch.long)


def splice(embeds: Tensor, media: Clips | Images, encoded: Tensor) -> Tensor:
    """embeds[places] = encoded[rows], but in a copy, for autograd's sake."""
    return embeds.index_put((media.places,), encoded[media.rows].to(embeds.dtype))


class SpeechModel(nn.Module):
    def __init__(self, config: dict, tokenizer: Tokenizer) -> None:
        """`config` is the model's config.json. With no `audio_config`, this is a bare backbone."""
        super().__init__()
        self.config = config
        self.tokenizer = tokenizer
        self.hears = bool(config.get("audio_config"))
        self.sees = bool(config["text_config"].get("vision_config"))
        self.decoder = Decoder(DecoderConfig.from_hf(config["text_config"]))
        if self.hears:
            self.encoder = Encoder(config["audio_config"]).requires_grad_(False)
            self.projector = self.new_projector()
        if self.sees:
            self.vision = Vision(config["text_config"]).requires_grad_(False)
        self.frame_cache: FrameCache | None = None  # training may give it one

    def new_projector(self) -> Projector:
        config, C, D = self.config, self.encoder.width, self.decoder.config.hidden_size
        width = config["hidden_size"]
        return Projector(C, width, D, config["stack_factor"], config["projector_ln_mid"])

    @property
    def device(self) -> torch.device:
        return self.decoder.norm.weight.device

    # From Python to tensors. These need no weights, so the data loader can call them.

    def waveform(self, clip: Clip) -> Tensor:
        """What the encoder is given for a clip, in training and in use alike."""
        waveform = audio.trim(clip.waveform) if self.config["trim_silence"] else clip.waveform
        return torch.from_numpy(audio.pad(waveform, lead_in=self.config["pad_short_clips"]))

    def slots(self, media: Clip | Picture) -> list[Token]:
        """The tokens that stand for a clip or an image in a sequence."""
        if isinstance(media, Clip) and self.hears:
            frames = self.encoder.lengths(len(self.waveform(media)))
            size = sum(self.projector.count(chunk) for chunk in frames)
        elif isinstance(media, Picture) and self.sees:
            size = self.vision.count(media.image)
        else:
            part = "audio encoder" if isinstance(media, Clip) else "vision tower"
            raise InputError(f"this model has no {part}")
        return [Slot(media, place, size) for place in range(size)]

    def inputs(self, tokens: list[Token]) -> Inputs:
        ids = integers([token if isinstance(token, int) else 0 for token in tokens])

        clips, places, rows = find_media(tokens, Clip)
        waveforms = [self.waveform(clip) for clip in clips]
        samples = torch.cat(waveforms) if clips else torch.empty(0)
        sizes = integers([len(waveform) for waveform in waveforms])
        sound = Clips(samples, sizes, integers([clip.key for clip in clips]), places, rows)

        pictures, places, rows = find_media(tokens, Picture)
        pixels = [self.vision.pixels(picture.image) for picture in pictures]
        return Inputs(ids, sound, Images(pixels, places, rows))

    def targets(self, tokens: list[Token]) -> Tensor:
        """(N,): supervised tokens, in the form that `loss` takes."""
        return integers(tokens)

    # From tensors to hidden rows.

    def frames(self, clips: Clips) -> list[Tensor]:
        waveforms = list(clips.samples.split(clips.sizes.tolist()))
        if self.frame_cache:
            return self.frame_cache.encode(self.encoder, waveforms, clips.keys.tolist())
        return self.encoder(waveforms)

    def embed(self, inputs: Inputs) -> Tensor:
        """(T, D): look up the words, then write the audio tokens over their placeholders."""
        embeds = self.decoder.embed(inputs.ids)
        # In training the projector runs even with no clip, so that it always has a gradient.
        if len(inputs.clips.sizes) or (self.hears and torch.is_grad_enabled()):
            audio_tokens = self.projector(self.frames(inputs.clips))  # (A, D)
            embeds = splice(embeds, inputs.clips, audio_tokens)
        if inputs.images.pixels:
            embeds = splice(embeds, inputs.images, self.vision(inputs.images.pixels))
        return embeds

    def forward(self, view: View) -> Tensor:
        """Training: (N, D), the hidden rows that predict the view's supervised tokens."""
        inputs, positions, ends, predictors = to_device(view, self.device)
        layout = Packed(positions, ends, inputs.image_marks())
        hidden = self.decoder(self.embed(inputs), layout)  # (T, D)
        return hidden[predictors]

    def loss(self, objective: Callable, hidden: Tensor, targets: Tensor, **terms: Any) -> Any:
        """Apply a function of losses.py to this model's head. `terms` are its other arguments."""
        softcap = self.decoder.config.softcap
        return objective(hidden, self.decoder.head, targets, softcap=softcap, **terms)

    def extend(
        self, caches: list[KVCache], additions: list[list[Token]], wanted: list[int] | None = None
    ) -> Tensor:
        """Inference: append each list of tokens to its cache.

        Returns each one's last row, or as many of its last rows as `wanted` says.
        """
        tokens = [token for addition in additions for token in addition]
        counts = [len(addition) for addition in additions]
        inputs = to_device(self.inputs(tokens), self.device)
        layout = Cached(caches, counts, self.device, inputs.image_marks())
        hidden = self.decoder(self.embed(inputs), layout)  # (T, D)
        ends = zip(accumulate(counts), wanted or [1] * len(counts))
        return hidden[[row for end, rows in ends for row in range(end - rows, end)]]

    def save_extras(self, folder: Path) -> dict:
        """Write whatever goes with the weights, and return what config.json should hold."""
        self.tokenizer.save(folder)
        return self.config


# Building, loading and saving.


@dataclass
class Blueprint:
    """A model that is not built yet. Its tensors may still be on disk.

    The modules are first made without memory, on the meta device, so that training can shard
    them across GPUs before any weight is read.
    """

    config: dict
    tokenizer: Tokenizer
    tensors: dict[str, weights.Stored]  # under the released model's names
    model_class: Callable[[dict, Tokenizer], SpeechModel] = SpeechModel

    def on_meta(self) -> SpeechModel:
        with torch.device("meta"):
            return self.model_class(self.config, self.tokenizer)

    def load_weights(self, model: SpeechModel, device: torch.device) -> SpeechModel:
        released.check_all_used(model, self.tensors)
        tune_process(device)
        model.to_empty(device=device)
        weights.fill(released.named_tensors(model), self.tensors)
        return model

    def build(self, device: torch.device, dtype: torch.dtype) -> SpeechModel:
        """The whole model, frozen, on one device."""
        model = self.on_meta().to(dtype).requires_grad_(False)
        return self.load_weights(model, device).eval()

    def backbone(self) -> "Blueprint":
        """The text model alone."""
        return replace(self, config=self.config | {"audio_config": None})


def open_model(name: str | Path) -> Blueprint:
    """A saved model, a run's checkpoint or a text backbone, by folder or Hugging Face name."""
    return Blueprint(*released.read(name))


def assemble(parts: Parts, seed: int) -> Blueprint:
    """A recipe's model: a saved one, or an encoder and a decoder joined by a new projector."""
    if parts.path:
        return open_model(parts.path)
    blueprint = Blueprint(*released.read_parts(parts))
    model = blueprint.on_meta()

    # What has no checkpoint is built for real, and keeps the weights that its constructor draws.
    torch.manual_seed(seed)  # so that every rank draws the same
    if isinstance(parts.encoder, dict):
        model.encoder = Encoder(parts.encoder)
    if isinstance(parts.decoder, dict):
        model.decoder = Decoder(model.decoder.config)
        if model.sees:
            model.vision = Vision(parts.decoder)
    model.projector = model.new_projector()
    blueprint.tensors |= {name: x for name, x in released.named_tensors(model) if not x.is_meta}

    # Scale the projector's output like a word's embedding, so the decoder takes it for one (ours).
    # `model` is scratch now: it gets a sample of the table, to embed words as the decoder will.
    table = blueprint.tensors[released.name_of(model, "decoder.embed_tokens.weight")]
    model.decoder.embed_tokens = nn.Embedding.from_pretrained(table[:4096].float())
    words = model.decoder.embed(torch.arange(model.decoder.embed_tokens.num_embeddings))
    gain = blueprint.tensors[released.name_of(model, "projector.ln_post.weight")]
    gain.fill_(words.square().mean().sqrt())  # the last norm's gain is the RMS of its output
    return blueprint


def load(name: str | Path, precision: str = "auto") -> SpeechModel:
    """A model that is ready to use, on the GPU if there is one."""
    return open_model(name).build(*hardware(precision))


def save(
    model: SpeechModel,
    folder: Path | None,
    tools: list[dict] | None = None,
    dtype: torch.dtype | None = None,
) -> None:
    """Write a new folder. For a sharded model every rank calls this, and only one with a folder."""
    tensors = ((name, x.to(dtype or x.dtype)) for name, x in released.named_tensors(model))
    if folder is None:
        return weights.write(tensors, None)
    with released.new_folder(folder) as scratch:
        released.write(scratch, model.save_extras(scratch), tensors, tools)


def main(model: str, out: Path, /) -> None:
    """Write a saved model's text backbone alone, as a folder that transformers loads."""
    save(open_model(model).backbone().build(torch.device("cpu"), torch.float32), out)


if __name__ == "__main__":
    cli(main)
