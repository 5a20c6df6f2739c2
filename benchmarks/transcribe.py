"""Clips a second from files to text, beside the Whisper whose encoder the model has, in `transformers`.

The quickstart's model knows a small world, so each side's WER is shown, inside that world and outside it.
"""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.timing import race
from examples import home
from generate import fuse, generate
from model import load
from serve import QUICKSTART
from support.formats import audio
from support.formats.audio import Clip
from support.formats.config import InputError
from support.formats.conversation import transcription
from support.formats.corpora import open_corpus
from support.formats.released import SMALL_ENCODER
from support.scoring import scoring
from support.scoring.backends import whisper
from support.synthesis import tts

MODEL, VOICE = QUICKSTART, "piper:en_US-john-medium"
CLIPS, ROUNDS = 48, 3


def sets(folder: Path, data: Path | None) -> Iterator[tuple[str, list[dict]]]:
    def first_clips(path: Path) -> list[dict]:
        corpus = open_corpus(path, "test")
        return [corpus[i].parts("audio")[0] for i in range(min(CLIPS, len(corpus)))]

    yield "home requests", first_clips(Path(MODEL).with_name("data") / "test.jsonl")
    texts = [messages[0]["content"] for messages in home.unseen(CLIPS)]
    for i, text in enumerate(texts):
        audio.write(folder / f"{i}.flac", tts.speak(text, VOICE))
    yield "other requests", [{"clip": Clip(folder / f"{i}.flac"), "text": text} for i, text in enumerate(texts)]
    if data:
        yield data.name, first_clips(data)


def run(data: Path | None = None) -> list[dict[str, Any]]:
    if not Path(MODEL).is_dir():
        raise InputError(f"there is no {MODEL} yet: run `make quickstart`")
    model, recognise, rows, heard = fuse(load(MODEL)), whisper(SMALL_ENCODER, "en"), [], {}

    def transcribe(name: str, parts: list[dict]) -> None:
        clips = [Clip(part["clip"].source, part["clip"].offset, part["clip"].duration) for part in parts]  # unread
        if name == "ours":
            heard[name] = [reply.content for reply in generate(model, [transcription(clip, None) for clip in clips])]
        else:
            heard[name] = recognise([clip.waveform for clip in clips])

    def wer(name: str, parts: list[dict]) -> float:
        marks = np.sum([scoring.recognition(part["text"], text)["wer"] for part, text in zip(parts, heard[name])], 0)
        return float(marks[0] / marks[1])

    with tempfile.TemporaryDirectory() as folder:
        for case, whole in sets(Path(folder), data):
            for parts in whole[:1], whole:
                calls = {name: partial(transcribe, name, parts) for name in ("ours", "peer")}
                seconds = race(calls, rounds=ROUNDS, warmup=len(parts) == 1, patience_s=3)
                row = {"case": f"{case}, {len(parts)} clip(s)", "peer": "Whisper", "headline": len(parts) > 1}
                row |= {"speedup": seconds["peer"] / seconds["ours"], "clips_per_s": len(parts) / seconds["ours"]}
                rows.append(row | {"wer": wer("ours", parts), "peer_wer": wer("peer", parts)})
    return rows
