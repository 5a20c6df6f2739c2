"""Examples a second in train.py's own loop, beside the same models and data in a `transformers` loop.

The usual way pads each batch, runs Whisper on 30 s for every clip, and keeps all the logits of both models. The tuned
peer is handed its encoder's frames, at true length, and batches of similar lengths. Both are handed their tokens
and sound; ours prepares its own as it goes. Ours takes the same steps twice: in the first epoch it runs the encoder,
and afterwards it finds the frames in its cache. Weights are random, at the quickstart's shapes, or on a GPU at those
of recipes/one-gpu.toml. The floor is the matmuls of our own step, at the rate of a large one.

A few steps hold too few examples for their lengths to even out. So each side's tokens a second, counted as if every
example stood alone, are divided by the corpus's mean length.

Shapes: B examples, T tokens, S frames, V vocabulary.
"""

import copy
import gc
import random
import statistics
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers.models.whisper.modeling_whisper import WhisperEncoder

import train
from benchmarks.timing import result
from data import Source, batches
from model import Blueprint, SpeechModel, assemble
from support.formats import audio
from support.formats.audio import RATE, Clip
from support.formats.chat import Chat, Slot, Turn
from support.formats.conversation import Conversation, speech_task
from support.formats.released import SMALL_DECODER, SMALL_ENCODER, Parts
from support.layers.hardware import hardware, matmul_flops, now
from support.training import metrics, parallel
from support.training.bad_rows import BadRows
from support.training.plan import part_config
from support.training.recipe import Recipe
from teacher import Lookahead, make_teacher

CE, KL = 0.5, 0.5


class Size(NamedTuple):
    encoder: str | dict
    decoder: str | dict
    projector_width: int
    pack_tokens: int
    rows: int  # of a corpus: enough that the first epoch lasts for all the steps
    steps: int  # that are timed


SIZES = {
    "cpu": Size(SMALL_ENCODER, SMALL_DECODER, 1024, 512, 256, 2),
    "cuda": Size("openai/whisper-large-v3-turbo", "Qwen/Qwen3-1.7B", 4096, 8192, 2048, 6),
}


@dataclass
class RandomSource(Source):
    """Noise and letters, each of which is a token. Lengths vary threefold around these."""

    system: int = 0
    seconds: float = 0
    reply: int = 0
    rows: int = 0

    def open(self) -> list[Conversation]:
        rng, rows = random.Random(0), []

        def letters(count: float) -> str:
            return "".join(rng.choices("abcdefgh", k=round(count)))

        system = {"role": "system", "content": [{"type": "text", "text": letters(self.system)}]}
        for i in range(self.rows):
            seconds = self.seconds * rng.uniform(0.5, 1.5)
            clip = Clip(np.random.default_rng(i).random(round(seconds * RATE), np.float32) - 0.5)
            transcript, reply = letters(3 * seconds), letters(self.reply * rng.uniform(0.5, 1.5))
            rows.append(speech_task("", clip, transcript, reply))
            rows[-1].messages[:0] = [system] * bool(self.system)
        return rows


CASES = [
    RandomSource("commands, one system prompt", "", 1, CE, KL, False, 60, 2, 12),
    RandomSource("long turns", "", 1, CE, KL, False, 0, 12, 60),
]


def ours(blueprint: Blueprint, recipe: Recipe, timed: int) -> Iterator[tuple[float, float]]:
    """Tokens and FLOPs a second: in the first epoch, and then with cached frames."""
    with parallel.join(*hardware(), 0) as cluster:
        student = train.Student(blueprint, recipe, cluster)
        model, mixture = student.model, recipe.mixture(student.model)
        teacher = make_teacher(blueprint.backbone(), recipe, model, cluster)
        # The first two steps are not timed: they compile, and find the memory that later ones reuse.
        for encodes, steps in (True, 2 + timed), (False, timed):
            student.recipe = replace(recipe, steps=steps)
            with tempfile.TemporaryDirectory() as folder:
                out = Path(folder)
                lookahead = Lookahead(teacher, batches(mixture, model, {}, 0, 1, recipe.loader_workers))
                assert not train.loop(student, lookahead, BadRows(mixture, cluster, out), 0, out)
                lines = list(metrics.read(out))[-timed:]
            rows = [row for line in lines for row in line["sources"].values()]
            counts = [[row[key] for key in metrics.COLUMNS[:5]] for row in rows]
            examples, tokens, packed, supervised, seconds = np.sum(counts, 0).tolist()
            config, length = model.decoder.config, tokens / examples
            student_flops = metrics.forward_flops(config, packed, supervised, length)
            # A second of speech is 6.25 tokens in the audio view, and 3 in the teacher's.
            teacher_flops = metrics.forward_flops(config, packed - 3.25 * seconds, supervised, length)
            encoder_flops = 2 * 50 * seconds * sum(p.numel() for p in model.encoder.layers.parameters())
            flops = metrics.passes(recipe) * student_flops + teacher_flops + encodes * encoder_flops
            elapsed = sum(line["seconds"] for line in lines)
            yield tokens / elapsed, flops / elapsed


class Peer:
    def __init__(self, blueprint: Blueprint, recipe: Recipe) -> None:
        self.device, self.dtype = hardware()
        self.reference: SpeechModel = blueprint.build(self.device, self.dtype)
        self.chat = Chat(self.reference)
        text = transformers.AutoConfig.for_model(**blueprint.config["text_config"])
        sound = transformers.WhisperConfig(**blueprint.config["audio_config"])
        with torch.device(self.device):
            self.teacher = transformers.AutoModelForCausalLM.from_config(text, dtype=self.dtype)
            self.whisper = WhisperEncoder(sound).to(self.dtype).eval()
        self.teacher.model.load_state_dict(self.reference.decoder.state_dict())
        self.whisper.load_state_dict(self.reference.encoder.state_dict())
        self.student = self.teacher.requires_grad_(False)
        if recipe.trains_decoder:
            self.student = copy.deepcopy(self.teacher).float().requires_grad_()
        self.projector = self.reference.projector.float().requires_grad_()
        parameters = *self.student.parameters(), *self.projector.parameters()
        self.trained = [p for p in parameters if p.requires_grad]
        self.optimizer = torch.optim.AdamW(self.trained, recipe.learning_rate, fused=True)

    def logits(self, model: Any, turns: list[Turn], sound: Tensor | None) -> Tensor:
        """Those of the supervised rows, out of all (B, T, V)."""
        rows = [[-1 if isinstance(t, Slot) else t for t in turn.tokens[:-1]] for turn in turns]
        # Padding at the end needs no mask, since attention is causal.
        ids = pad_sequence([torch.tensor(row) for row in rows], batch_first=True).to(self.device)
        embeds = model.get_input_embeddings()(ids.clamp(min=0))
        if sound is not None:
            embeds = embeds.masked_scatter(ids[..., None] < 0, sound.to(embeds.dtype))
        b, t = torch.tensor([(b, i - 1) for b, turn in enumerate(turns) for i in turn.supervised]).T
        return model(inputs_embeds=embeds, use_cache=False).logits[b, t].float()

    def step(self, heard: list[Turn], read: list[Turn], waveforms: list, frames: list | None) -> None:
        with torch.no_grad():
            log_p = self.logits(self.teacher, read, None).log_softmax(1)
            if frames is None:
                padded = (F.pad(x.to(self.device), (0, 30 * RATE - len(x))) for x in waveforms)
                mel = torch.stack([audio.log_mel(x, self.whisper.num_mel_bins).T for x in padded])
                whole = self.whisper(mel.to(self.dtype)).last_hidden_state
                lengths = [sum(self.reference.encoder.lengths(len(x))) for x in waveforms]
                frames = [x[:length] for x, length in zip(whole, lengths)]
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
            log_q = self.logits(self.student, heard, self.projector(frames)).log_softmax(1)
        targets = torch.tensor([t for turn in heard for t in turn.targets], device=self.device)
        ce = F.nll_loss(log_q, targets)
        kl = F.kl_div(log_q, log_p, reduction="batchmean", log_target=True)
        (CE * ce + KL * kl).backward()
        torch.nn.utils.clip_grad_norm_(self.trained, 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def length(self, row: Conversation) -> int:
        return len(self.chat.turns(row)[0].tokens) - 1  # the last token is never read

    def prepare(self, rows: list[Conversation], size: int, steps: int, tuned: bool) -> Iterator:
        if tuned:  # evenly spaced stretches of the sorted corpus
            rows = sorted(rows, key=self.length)
        for i in range(steps):
            batch = rows[(2 * i + 1) * (len(rows) - size) // (2 * steps) :][:size]
            heard = [self.chat.turns(row)[0] for row in batch]
            read = [self.chat.turns(row, True)[0] for row in batch]
            waveforms = [self.reference.waveform(row.parts("audio")[0]["clip"]) for row in batch]
            yield heard, read, waveforms, self.reference.encoder(waveforms) if tuned else None

    def rate(self, rows: list[Conversation], size: int, steps: int, tuned: bool) -> float:
        """Tokens a second. With batches of half the size, if these do not fit."""
        prepared, laps = list(self.prepare(rows, size, steps, tuned)), []
        with suppress(torch.OutOfMemoryError):
            for batch in prepared[: steps // 2] + prepared:
                start = now()
                self.step(*batch)
                laps.append(now() - start)
            return sum(len(turn.tokens) - 1 for heard, *_ in prepared for turn in heard) / sum(laps[-steps:])
        self.optimizer.zero_grad()
        return self.rate(rows, size // 2, steps, tuned)


def run() -> list[dict[str, Any]]:
    device, dtype = hardware()
    peak, rows = matmul_flops(device, dtype), []
    encoder, decoder, projector_width, pack_tokens, corpus_rows, steps = SIZES[device.type]
    parts = Parts(None, part_config(encoder), part_config(decoder), projector_width)
    blueprint = assemble(parts, 0)
    for stage in 1, 2:
        for source in (replace(source, rows=corpus_rows) for source in CASES):
            case = f"stage {stage}, {source.name}"
            print(f"timing {case}", file=sys.stderr)
            trained = ["projector", "decoder"][:stage]
            recipe = Recipe(parts, [source], steps, 1e-5, trained, pack_tokens=pack_tokens)
            epochs = list(ours(blueprint, recipe, steps))
            peer, corpus = Peer(blueprint, recipe), source.open()
            length = statistics.mean(peer.length(row) for row in corpus)
            size = pack_tokens // 128  # so that its steps have about as many tokens as ours
            usual = peer.rate(corpus, size, steps, tuned=False)
            tuned = peer.rate(corpus, size, steps, tuned=True)
            del peer
            gc.collect()
            for label, (rate, flops) in zip([f"{case}, first epoch", case], epochs):
                for name, other in ("the usual way", usual), ("tuned", tuned), ("floor", rate * peak / flops):
                    row = result(label, name, rate / other, headline=name == "the usual way")
                    rows.append(row | {"examples_per_s": rate / length, "peer_examples_per_s": other / length})
    return rows
