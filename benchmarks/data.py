"""Tokens a second from files to packs, on one core, beside the 4,200 that one of the paper's student GPUs uses.

A row is read, its clips are decoded, and it is tokenised in both views and packed. A shared prefix counts once.
"""

import random
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.timing import result
from data import DataShard, Mixture, Source, make_example, make_pack
from examples import home
from model import assemble
from support.formats import audio
from support.formats.chat import Chat
from support.formats.released import SMALL_DECODER, SMALL_ENCODER, Parts
from support.formats.tables import write_rows
from support.layers.hardware import now

GPU_TOKENS_PER_S, PACK_TOKENS, CLIPS = 4200, 8192, 64
PARTS = Parts(None, SMALL_ENCODER, SMALL_DECODER)
ROWS, MANY_ROWS = 2_000, 200_000
TIMED_PACKS = 12
WORDS = home.QUESTIONS.replace("|", " ").split()


def row(rng: random.Random, turns: int, words: int, tools: list[dict]) -> dict:
    def text(count: int) -> str:
        return " ".join(rng.choices(WORDS, k=rng.randint(count // 2, 3 * count // 2)))

    messages = []
    for _ in range(turns):
        clip = {"type": "audio", "path": f"{rng.randrange(CLIPS)}.flac", "text": text(18)}
        messages += [home.say("user", [clip]), home.say("assistant", text(words))]
    return {"messages": messages, "tools": tools}


def run() -> list[dict[str, Any]]:
    model = assemble(PARTS, 0).on_meta()
    rng, rows = random.Random(0), []
    with tempfile.TemporaryDirectory() as folder:
        for i in range(CLIPS):
            noise = np.random.default_rng(i).normal(0, 0.05, rng.randint(2, 10) * audio.RATE)
            audio.write(Path(folder, f"{i}.flac"), noise)
        cases = {"transcripts": (1, 18, []), "dialogues with tools": (6, 80, home.TOOLS)}
        for name, count in [(name, ROWS) for name in cases] + [("transcripts", MANY_ROWS)]:
            path = Path(folder, "rows.jsonl")
            write_rows(path, (row(rng, *cases[name]) for _ in range(count)))
            sources = [Source(name, str(path), kl=1.0)]
            shard = DataShard(Mixture(sources, partial(make_example, Chat(model)), 0, PACK_TOKENS), 0)
            shard.next_examples()  # not timed, since the first pack also fills the pool of examples
            start = now()
            packs = (make_pack(model, sources, shard.next_examples()) for _ in range(TIMED_PACKS))
            sizes = [len(pack.audio_view.positions) for pack in packs]
            rate = sum(sizes) / (now() - start)
            case, fill = f"{name}, {count:,} rows", 100 * np.mean(sizes) / PACK_TOKENS
            columns = {"tokens_per_s": round(rate), "fill_percent": fill}
            rows.append(result(case, "one GPU's need", rate / GPU_TOKENS_PER_S, True, **columns))
    return rows
