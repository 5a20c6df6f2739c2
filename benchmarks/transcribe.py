"""Clips a second from files to text, beside the Whisper whose encoder the model has, in `transformers`.

The quickstart's model knows a small world, so each side's WER is shown, inside that world and outside it.
"""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.timing import race, result
from examples import home
from examples.steps import word_error_rate
from generate import fuse, generate
from model import load
from serve import QUICKSTART
from support.formats import audio
from support.formats.audio import Clip
from support.formats.config import InputError
from support.formats.conversation import transcription
from support.formats.corpora import open_corpus
from support.formats.released import SMALL_ENCODER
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
    parts = [{"clip": Clip(folder / f"{i}.flac"), "text": text} for i, text in enumerate(texts)]
    yield "other requests", parts
    if data:
        yield data.name, first_clips(data)


def run(data: Path | None = None) -> list[dict[str, Any]]:
    if not Path(MODEL).is_dir():
        raise InputError(f"there is no {MODEL} yet: run `make quickstart`")
    model, recognise, rows, heard = fuse(load(MODEL)), whisper(SMALL_ENCODER, "en"), [], {}

    def transcribe(name: str, parts: list[dict]) -> None:
        # A clip keeps its decoded sound, so each round gets new ones.
        clips = [Clip(p["clip"].source, p["clip"].offset, p["clip"].duration) for p in parts]
        if name == "ours":
            replies = generate(model, [transcription(clip, None) for clip in clips])
            heard[name] = [reply.content for reply in replies]
        else:
            heard[name] = recognise([clip.waveform for clip in clips])

    with tempfile.TemporaryDirectory() as folder:
        for case, whole in sets(Path(folder), data):
            for parts in whole[:1], whole:
                calls = {name: partial(transcribe, name, parts) for name in ("ours", "peer")}
                seconds = race(calls, rounds=ROUNDS, warmup=len(parts) == 1, patience_s=3)
                N, texts = len(parts), [part["text"] for part in parts]
                speedup = seconds["peer"] / seconds["ours"]
                row = result(f"{case}, {N} clip(s)", "Whisper", speedup, headline=N > 1)
                row["clips_per_s"] = N / seconds["ours"]
                row["wer"] = word_error_rate(texts, heard["ours"])
                rows.append(row | {"peer_wer": word_error_rate(texts, heard["peer"])})
    return rows
