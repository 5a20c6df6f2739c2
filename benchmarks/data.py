"""Tokens a second from files to packs, beside what one of the paper's student GPUs uses.

A row is read, its clips are decoded, and it is tokenised and packed. A shared prefix counts once. Without workers the
loader has one core. The last row is the host's part of a large pack: what the training process itself must do.
"""

import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch
from torch.utils._pytree import tree_map

from benchmarks.timing import result
from data import Mixture, Source, batches, make_example
from examples import home
from examples.grammar import say
from model import SpeechModel, assemble
from support.formats import audio
from support.formats.chat import Chat
from support.formats.released import SMALL_DECODER, Parts
from support.formats.tables import write_rows
from support.layers.hardware import now
from support.synthesis.workers import CORES

STAGE_ONE_TOKENS_PER_S, STAGE_TWO_TOKENS_PER_S, HOST_BUDGET_MS = 7380, 4200, 50
PACK_TOKENS, HOST_PACK_TOKENS, CLIPS = 8192, 32768, 64
# Only the host's row runs the encoder, and it is not about arithmetic, so a tiny one will do.
ENCODER = dict(
    model_type="whisper", num_mel_bins=80, d_model=8, encoder_layers=1, encoder_attention_heads=1, encoder_ffn_dim=8
)
PARTS = Parts(None, ENCODER, SMALL_DECODER, projector_width=8)
ROWS, MANY_ROWS = 2_000, 200_000
TIMED_PACKS, HOST_PACKS = 6, 3
WORKERS = [count for count in (1, 2, 4, 8) if count <= CORES]
WORDS = home.QUESTIONS.replace("|", " ").split()


def row(rng: random.Random, turns: int, words: int, tools: list[dict]) -> dict:
    def text(count: int) -> str:
        return " ".join(rng.choices(WORDS, k=rng.randint(count // 2, 3 * count // 2)))

    messages = []
    for _ in range(turns):
        clip = {"type": "audio", "path": f"{rng.randrange(CLIPS)}.flac", "text": text(18)}
        messages += [say("user", [clip]), say("assistant", text(words))]
    return {"messages": messages, "tools": tools}


def write_common_voice(folder: Path, rng: random.Random) -> Source:
    """Like Common Voice's English: sentences of 10 words, as 5 s of MP3 at 48 kHz and 64 kbit/s."""
    (folder / "clips").mkdir(parents=True)
    for i in range(CLIPS):
        noise = np.random.default_rng(i).normal(0, 0.05, round(rng.uniform(3, 7) * 48_000))
        soundfile.write(folder / f"clips/{i}.mp3", noise, 48_000, compression_level=0.89, bitrate_mode="CONSTANT")
    lines = [f"{rng.randrange(CLIPS)}.mp3\t{' '.join(rng.choices(WORDS, k=10))}\n" for _ in range(ROWS)]
    (folder / "train.tsv").write_text("path\tsentence\n" + "".join(lines))
    return Source("48 kHz MP3", str(folder))


def load(model: SpeechModel, source: Source, pack_tokens: int, workers: int) -> Any:
    mixture = Mixture([source], partial(make_example, Chat(model)), 0, pack_tokens)
    return closing(batches(mixture, model, {}, 0, 1, workers))  # type: ignore[type-var]


def throughput(model: SpeechModel, source: Source, workers: int, need: int) -> dict:
    with load(model, source, PACK_TOKENS, workers) as stream:
        next(stream)  # not timed, since the first pack also fills the pool of examples
        start = now()
        sizes = [len(batch.packs[0].audio_view.positions) for batch in islice(stream, TIMED_PACKS)]
        rate = sum(sizes) / (now() - start)
    case = source.name + (f", {workers} worker(s)" if workers else "")
    peer = "stage one's need" if need == STAGE_ONE_TOKENS_PER_S else "stage two's need"
    fill = 100 * np.mean(sizes) / PACK_TOKENS
    return result(case, peer, rate / need, True, tokens_per_s=round(rate), fill_percent=fill)


def host_laps(model: SpeechModel, stream: Iterator) -> Iterator[float]:
    """For each pack, the milliseconds to receive it, to walk it as FSDP does, and to turn its clips into tokens.

    The host's work grows with the number of clips. The arithmetic, which is a GPU's, grows with their length, so
    each clip is cut down to one window.
    """
    while True:
        start = time.process_time()  # waiting for the workers does not count
        clips = tree_map(lambda tensor: tensor, next(stream).packs[0].audio_view).inputs.clips
        sizes = torch.full_like(clips.sizes, audio.WINDOW)
        model.projector(model.frames(clips._replace(samples=clips.samples[: sizes.sum()], sizes=sizes)))
        yield 1000 * (time.process_time() - start)


def run() -> list[dict[str, Any]]:
    model = assemble(PARTS, 0).build(torch.device("cpu"), torch.float32)
    rng, rows, threads = random.Random(0), [], torch.get_num_threads()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        for i in range(CLIPS):
            noise = np.random.default_rng(i).normal(0, 0.05, rng.randint(2, 10) * audio.RATE)
            audio.write(Path(folder, f"{i}.flac"), noise)
        cases = {"transcripts": (1, 18, []), "dialogues with tools": (6, 80, home.TOOLS)}
        for name, count in [(name, ROWS) for name in cases] + [("transcripts", MANY_ROWS)]:
            path = Path(folder, "rows.jsonl")
            write_rows(path, (row(rng, *cases[name]) for _ in range(count)))
            source = Source(f"{name}, {count:,} rows", str(path), kl=1.0)
            rows.append(throughput(model, source, 0, STAGE_TWO_TOKENS_PER_S))

        mp3 = write_common_voice(Path(folder, "common_voice"), rng)
        rows += [throughput(model, mp3, workers, STAGE_ONE_TOKENS_PER_S) for workers in [0, *WORKERS]]
        with load(model, mp3, HOST_PACK_TOKENS, workers=1) as stream:
            ms = statistics.median(islice(host_laps(model, stream), HOST_PACKS))
        case = f"the host, for a pack of {HOST_PACK_TOKENS:,}"
        rows.append(result(case, f"{HOST_BUDGET_MS} ms", HOST_BUDGET_MS / ms, True, ms=ms))
    torch.set_num_threads(threads)
    return rows
