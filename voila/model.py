"""The two-level model: a backbone that runs over time, and a small transformer that runs over one frame (Voila, 3).

    a word, four times over --+                            +-> head -> a word, or <frame>
                              +-> embed, average -> backbone
    a frame's four codes -----+                            +-> audio transformer -> code 1, 2, 3, 4

Codes join the backbone's vocabulary. Its head says only that a frame comes next, as in the released model, and the
audio transformer says which. In a duplex call, a position averages what the model says with what it hears.

Ours: heard codes and spoken codes have separate rows, since an average cannot otherwise tell who said what; and the
rows start from the codec's own entries, so that codes which sound alike start alike.

Shapes: T positions, N rows that bear loss, F frames, L levels, K codes in a level, D backbone width, A audio width.
"""

import shutil
from collections.abc import Callable
from functools import partial
from operator import add
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model import Blueprint, Decoder, SpeechModel
from support.formats import released, weights
from support.formats.chat import Token
from support.formats.config import InputError
from support.formats.tokenizer import Tokenizer
from support.layers.architecture import DecoderConfig
from support.layers.attention import Attend, AttentionSpec
from support.layers.hardware import hardware
from voila.codec import LEVELS
from voila.speaker import Library, Vector

Codes = tuple[int, ...]
VOILA = "voila"  # a saved model's model_type
# For codes. The release samples at 0.8, but a small model speaks more clearly when greedy.
TOP_K, TEMPERATURE = 50, 0.0


class Marks(NamedTuple):
    """The ids of the special tokens. They follow the tokenizer's, so no text can produce one."""

    system: int
    human: int
    voila: int
    eos: int
    in_text: int  # these three say what kind of reply is wanted
    in_audio: int
    in_duplex: int
    frame: int
    listen: int
    tts_voice_start: int
    tts_voice: int
    tts_voice_end: int
    chat_voice_start: int
    chat_voice: int
    chat_voice_end: int


class Frame(NamedTuple):
    """80 ms. A quiet model says <listen>. Turn by turn, it hears nothing while it speaks."""

    own: Codes | int
    heard: Codes | None
    word: int | None = None  # the target in place of `own`, if sequence.py knows what was just heard

    @property
    def target(self) -> Codes | int:
        return self.own if self.word is None else self.word


class VoiceMark(NamedTuple):
    """A special token, to whose embedding a speaker's vector is added."""

    mark: int
    vector: Vector


class VoilaInputs(NamedTuple):
    ids: Tensor  # (T, 2 * L)
    voice_places: Tensor  # of the voice marks
    voices: Tensor  # their vectors

    def image_marks(self) -> None:
        """Voila reads no images."""


class Levels:
    """The audio transformer's layout: each frame is a causal sequence of its own, so short that nothing is cached."""

    def __init__(self, frames: int, levels: int, device: torch.device) -> None:
        self.levels, self.positions = levels, torch.arange(levels, device=device).repeat(frames)
        self.future = torch.full((levels, levels), -torch.inf, device=device).triu(1)[..., None]

    def attention(self, specs: list[AttentionSpec]) -> list[Attend]:
        return [self.attend] * len(specs)

    def attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = (x.unflatten(0, (-1, self.levels)) for x in (q, k, v))  # (F, L, heads, channels)
        scores = (q[:, :, None] * k[:, None]).sum(-1)  # (F, L, L, heads)
        scores = scores * q.shape[-1] ** -0.5 + self.future
        return (scores.softmax(2).to(v.dtype)[..., None] * v[:, None]).sum(2).flatten(0, 1)


class AudioTransformer(nn.Module):
    """It reads the backbone's hidden row and then the frame's codes so far, and predicts the next level's."""

    def __init__(self, config: dict, D: int, K: int) -> None:
        super().__init__()
        self.K = K
        self.decoder = Decoder(DecoderConfig.from_hf(config | {"vocab_size": LEVELS * K}))
        self.project = nn.Linear(D, config["hidden_size"], bias=False)

    @property
    def heads(self) -> tuple[Tensor, ...]:
        """A (K, A) for each level."""
        return self.decoder.head.split(self.K)

    def forward(self, hidden: Tensor, codes: Tensor) -> Tensor:
        """(F, D), and the first l levels (F, l) -> (F, l + 1, A)."""
        ids = codes + self.K * torch.arange(codes.shape[1], device=codes.device)
        x = torch.cat([self.project(hidden)[:, None], self.decoder.embed_tokens(ids)], 1)
        return self.decoder(x.flatten(0, 1), Levels(len(x), x.shape[1], x.device)).view(x.shape)

    def sample(self, hidden: Tensor, temperature: float) -> list[Codes]:
        codes = hidden.new_empty((len(hidden), 0), dtype=torch.long)
        for head in self.heads:
            logits = F.linear(self(hidden, codes)[:, -1], head).float()
            logits, best = logits.topk(min(TOP_K, self.K))
            if temperature:
                best = best.gather(1, torch.multinomial((logits / temperature).softmax(1), 1))
            codes = torch.cat([codes, best[:, :1]], 1)
        return list(map(tuple, codes.tolist()))


class VoilaModel(SpeechModel):
    """The vocabulary is: text, marks, spoken codes, heard codes."""

    def __init__(self, config: dict, tokenizer: Tokenizer, voices: Path) -> None:
        super().__init__(config, tokenizer)
        self.library = Library(voices)
        self.K, D = config["codebook_size"], self.decoder.config.hidden_size
        self.first_code = self.decoder.config.vocab_size - 2 * LEVELS * self.K
        self.level_starts = list(range(self.first_code, self.decoder.config.vocab_size, self.K))
        self.marks = Marks(*range(self.first_code - len(Marks._fields), self.first_code))
        self.audio_transformer = AudioTransformer(config["audio_transformer_config"], D, self.K)
        self.code_noise = 0.0
        self.voice_projector = nn.Linear(config["voice_width"], D)

    @property
    def head(self) -> Tensor:
        """The backbone's, for words and marks."""
        return self.decoder.head[: self.first_code]

    def choose(self, logits: Tensor, marks: list[int], words: bool = True) -> int:
        """The likeliest of these marks, and of the words."""
        best = [*marks, int(logits[: self.marks.system].argmax())] if words else marks
        return best[int(logits[best].argmax())]

    def ids(self, token: Any) -> list[int]:
        """The 2 * L ids whose embeddings are averaged. What is alone at its position fills both streams."""
        if not isinstance(token, Frame):
            return [token.mark if isinstance(token, VoiceMark) else token] * 2 * LEVELS
        spoken, heard = self.level_starts[:LEVELS], self.level_starts[LEVELS:]
        own = [*map(add, spoken, token.own)] if isinstance(token.own, tuple) else [token.own] * LEVELS
        return own + ([*map(add, heard, token.heard)] if token.heard else own)

    def add_code_noise(self, ids: Tensor) -> Tensor:
        """In training, replace some spoken codes by those of nearby frames (ours). The targets do not change."""
        # The seed is a function of the pack, so that a run resumes exactly.
        rng = torch.Generator().manual_seed(int(ids.sum()))
        offsets = torch.randint(-20, 21, (len(ids), LEVELS), generator=rng)
        nearby = torch.arange(len(ids))[:, None] + offsets
        own, heard = ids.chunk(2, 1)
        pair = torch.stack([own, own.gather(0, nearby.clamp(0, len(ids) - 1))])
        drawn = torch.rand(own.shape, generator=rng) < self.code_noise
        swapped = drawn & (pair >= self.first_code).all(0)
        read = pair[1].where(swapped, own)
        return torch.cat([read, read.where(heard == own, heard)], 1)

    def inputs(self, tokens: list[Token]) -> Any:
        ids = torch.tensor([self.ids(token) for token in tokens])
        if self.training and self.code_noise:
            ids = self.add_code_noise(ids)
        voices = {i: token.vector for i, token in enumerate(tokens) if isinstance(token, VoiceMark)}
        vectors = torch.tensor(list(voices.values())).view(len(voices), self.config["voice_width"])
        return VoilaInputs(ids, torch.tensor(list(voices), dtype=torch.long), vectors)

    def targets(self, tokens: list[Token]) -> Tensor:
        """(N, 1 + L): what the backbone's head must choose; and if that is <frame>, its codes."""
        wanted: list[Any] = [token.target if isinstance(token, Frame) else token for token in tokens]
        rows = [(self.marks.frame, *t) if isinstance(t, tuple) else (t, *[0] * LEVELS) for t in wanted]
        return torch.tensor(rows, dtype=torch.long).view(-1, 1 + LEVELS)

    def embed(self, inputs: Any) -> Tensor:
        embeds = self.decoder.embed(inputs.ids)  # (T, D)
        voices = self.voice_projector(inputs.voices.to(embeds.dtype))
        return embeds.index_add(0, inputs.voice_places, voices.to(embeds.dtype))

    def loss(self, objective: Callable, hidden: Tensor, targets: Tensor, **terms: Any) -> Any:
        """A frame costs the choice of <frame>, plus the mean cross-entropy of its codes."""
        weight = terms["ce_weight"]
        loss, ce, kl = objective(hidden, self.head, targets[:, 0], weight, 0 * weight)

        # One more frame, of no weight, so that every rank has a gradient for the audio transformer.
        [rows] = torch.where(F.pad(targets[:, 0] == self.marks.frame, (0, 1), value=True))
        codes = F.pad(targets[:, 1:], (0, 0, 0, 1))[rows]  # (F, L)
        frame_hidden = F.pad(hidden, (0, 0, 0, 1))[rows]  # (F, D)
        states = self.audio_transformer(frame_hidden, codes[:, :-1]).to(hidden.dtype)
        share = F.pad(weight, (0, 1))[rows] / LEVELS
        for state, head, level in zip(states.unbind(1), self.audio_transformer.heads, codes.T):
            level_loss, level_ce, _ = objective(state, head, level, share, 0 * share)
            loss, ce = loss + level_loss, ce.index_add(0, rows[:-1], level_ce[:-1] / LEVELS)
        return loss, ce, kl

    def save_extras(self, folder: Path) -> dict:
        """The voices travel with the model, and so does a codec that was trained here."""
        config = super().save_extras(folder)
        shutil.copytree(self.library.folder, folder / "voices")
        if not Path(config["codec"]).is_dir():
            return config
        samples_and_logs = shutil.ignore_patterns("*.flac", "*.jsonl")
        shutil.copytree(config["codec"], folder / "codec", ignore=samples_and_logs)
        return config | {"codec": "./codec"}


def open_voila(name: str | Path) -> Blueprint:
    if released.model_type(name) != VOILA:
        raise InputError(f"{name} is not a Voila model; `make voila` trains one")
    folder = weights.fetch(name)
    config, tokenizer, tensors = released.read(folder, VOILA)
    if config["codec"] == "./codec":
        config["codec"] = str(folder / "codec")
    return Blueprint(config, tokenizer, tensors, partial(VoilaModel, voices=folder / "voices"))


def load(name: str | Path, precision: str = "auto") -> Any:
    return open_voila(name).build(*hardware(precision))
