"""A corpus of sound -> a corpus of codes, which Voila trains on. The codec is frozen, so it runs once, here.

Each audio part becomes {"type": "codes", "codes", "text"}. One that the assistant speaks also gets "first_frames":
where each word begins, from the part's own "starts" or else from the aligner. A user's gets them if it has "starts".

Voila does not say how it aligned words. Our aligner needs no model: espeak reads the transcript and reports its own
word times, and dynamic time warping stretches that reading, with its times, to match the recording.

With --stereo the rows are recorded calls, as moshi-finetune takes them. A call becomes one user's part, which lasts
throughout, and a reply for each run of the assistant's words, with the frame "at" which it comes in.

Shapes: F columns of a recording's spectrogram, C cepstral coefficients.
"""

import hashlib
import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from support.formats import audio
from support.formats.audio import HOP, RATE, Clip
from support.formats.config import InputError, cli, located
from support.formats.conversation import Conversation, expect, from_json, locate, seconds
from support.formats.corpora import AUDIO, Corpus, first, open_corpus
from support.formats.tables import write_rows
from support.layers.hardware import hardware, tune_process
from support.synthesis import tts
from support.synthesis.workers import on_threads
from voila import codec
from voila.codec import FRAME, FRAME_SECONDS

TURN_GAP = 0.4  # seconds of silence that end one of the assistant's turns
PIECE_SECONDS = 45  # a longer call is cut into rows, each ending with the first reply after this
CACHED_CLIPS = 50_000  # clips; one that serves several tasks is encoded once
BANDS, COEFFICIENTS = 40, 10
MARGIN = RATE // 10  # silence around the reading, onto which a recording's own silence can fall
MAX_SECONDS = 120  # the table of choices grows with the square


def cepstra(waveform: np.ndarray) -> np.ndarray:
    """(F, C): the broad shape of each column's spectrum, measured against this speaker's own mean and spread."""
    mel = audio.log_mel(torch.from_numpy(waveform), BANDS).numpy()
    cosines = np.cos(np.pi * np.outer(np.arange(BANDS) + 0.5, np.arange(COEFFICIENTS)) / BANDS)
    shape = mel.clip(min=mel.max() - 1.25) @ cosines  # what is 50 dB down counts as silence
    shape = (shape - shape.mean(0)) / (shape.std(0) + 1e-6)
    return shape * np.r_[2, np.ones(COEFFICIENTS - 1)]  # loudness is what two speakers share most


def warp(recording: np.ndarray, reading: np.ndarray) -> np.ndarray:
    """(F,): the reading's column for each of the recording's. From one to the next it moves on by 0 to 3."""
    cost = np.r_[0, np.full(len(reading) - 1, np.inf)]
    moves = np.zeros((len(recording), len(reading)), np.int8)
    for i, column in enumerate(recording):
        earlier = np.r_[np.full(3, np.inf), cost]
        options = [earlier[3 - move :][: len(cost)] + 0.5 * abs(move - 1) for move in range(4)]
        moves[i] = np.argmin(options, 0)
        cost = np.min(options, 0) + np.linalg.norm(reading - column, axis=1)
    if cost[-1] == np.inf:
        raise InputError("the clip is too short to say its text")
    path = [len(reading) - 1]
    for row in moves[:0:-1]:
        path.append(path[-1] - int(row[path[-1]]))
    return np.array(path[::-1])


def find_starts(waveform: np.ndarray, text: str, language: str = "en-us") -> list[float]:
    """The second at which each word of `text.split()` starts."""
    if len(waveform) > MAX_SECONDS * RATE or len(text) > 40 * MAX_SECONDS:
        raise InputError(f'the aligner takes clips of up to {MAX_SECONDS} s; cut this one, or give its "starts"')
    reading, rate, starts = tts.espeak_timed(text, language)
    if not reading.any():
        raise InputError(f"{text!r:.60} has nothing to pronounce")
    # The first word starts at the first sound, or the silence before it would count as part of it.
    starts[:1] = [np.argmax(np.abs(reading) > 0.01) / rate + 0.02]
    reading = audio.resample(reading, rate, RATE)
    path = warp(cepstra(np.pad(waveform, MARGIN)), cepstra(np.pad(reading, MARGIN)))
    columns = np.searchsorted(path, (np.maximum.accumulate(starts) * RATE + MARGIN) / HOP)
    return ((columns * HOP - MARGIN) / RATE).clip(0, len(waveform) / RATE).tolist()


def speak_timed(
    text: str, voice: str, pitch: float, rate: int, speed: float = 1.0, steady: bool = False
) -> tuple[np.ndarray, list[float]]:
    """As tts.speak, with each word's start: the synthesiser's own if it reports them, and else the aligner's."""
    if voice.startswith("espeak:"):
        name = voice.removeprefix("espeak:")
        waveform, own_rate, starts = tts.espeak_timed(text, name, speed, pitch)
        return audio.resample(waveform, own_rate, rate), starts
    waveform = tts.speak(text, voice, speed, pitch, rate, steady)
    return waveform, find_starts(audio.resample(waveform, rate, RATE), text)


def trimmed(waveform: np.ndarray, starts: list[float], rate: int, margin: int = 0) -> tuple[np.ndarray, list[float]]:
    """A synthesiser's speech with `margin` samples before its first sound and after its last, and its words' starts."""
    first, last = np.flatnonzero(np.abs(waveform) > 0.01)[[0, -1]]
    moved = (np.clip(np.array(starts) * rate, first, last) - first + margin) / rate
    return np.pad(waveform, margin)[first : last + 2 * margin], moved.tolist()


class CorpusEncoder:
    def __init__(self, name: str = codec.MIMI, language: str = "en-us") -> None:
        self.codec, self.language = codec.load(name, *hardware()), language
        self.cache: dict[Hashable, np.ndarray] = {}
        tune_process(hardware()[0])

    def codes(self, key: Hashable, sound: Callable[[], np.ndarray]) -> list[list[int]]:
        if (codes := self.cache.get(key)) is None:
            if len(self.cache) >= CACHED_CLIPS:
                self.cache.clear()
            self.cache[key] = codes = self.codec.encode(sound()).short().numpy().copy()
        return codes.tolist()

    def chat(self, conversation: Conversation) -> Conversation:
        def encoded(part: dict, role: str) -> dict:
            if part["type"] == "image":
                raise InputError("Voila reads no images")
            if part["type"] != "audio":
                return part
            clip, text, starts = part["clip"], part["text"], part.get("starts")
            if role == "assistant" and not (text or "").strip():
                raise InputError('a clip that the assistant speaks needs its "text"')
            if role == "assistant" and starts is None:
                starts = find_starts(clip.waveform, text, self.language)
            codes = self.codes(identity(clip), lambda: clip.at(codec.RATE))
            return as_part(codes, text, starts)

        messages = [dict(message) for message in conversation.messages]
        for message in messages:
            message["content"] = [encoded(part, message["role"]) for part in message["content"]]
        return replace(conversation, messages=messages)

    def call(self, row: dict, folder: Path) -> Iterator[dict]:
        path = Path(str(locate(expect(first(row, AUDIO), str, "path"), folder)))
        own, user = audio.read(path, to_rate=codec.RATE, stereo=True).T
        if np.array_equal(own, user):
            raise InputError(f"{path} is mono sound in a stereo file: its two channels are the same")
        turns = read_turns(path.with_suffix(".json"), len(own) / codec.RATE)
        heard = self.codec.encode(user).tolist()
        persona = expect(row.get("system") or "", str, "system")
        system = [{"role": "system", "content": persona}] if persona else []
        cut, replies = 0, list[dict]()

        def piece(end: int) -> dict:
            listened = {"role": "user", "content": [{"type": "codes", "codes": heard[cut:end]}]}
            messages = [*system, listened, *replies]
            return {"messages": messages, "voice": row.get("voice"), "duplex": True}

        for turn in turns:
            # Rounded first, or a time on a frame's edge could fall to either side of it.
            start = math.floor(round(turn[0][1] / FRAME_SECONDS, 3))
            end = math.ceil(round(turn[-1][2] / FRAME_SECONDS, 3))
            words = [word for word, _, _ in turn]
            starts = [at - start * FRAME_SECONDS for _, at, _ in turn]
            sound = own[start * FRAME : max(end, start + 1) * FRAME]
            codes = self.codes(hashlib.sha256(sound.tobytes()).digest(), sound.copy)
            part = as_part(codes, " ".join(words), starts)
            replies.append({"role": "assistant", "content": [part | {"at": start - cut}]})
            if (end - cut) * FRAME_SECONDS > PIECE_SECONDS and end + 1 < len(heard):
                yield piece(end + 1)
                cut, replies = end + 1, []
        yield piece(len(heard))

    def rows(self, corpus: Corpus, stereo: bool) -> Iterator[dict]:
        def encoded(place: tuple) -> list[dict]:
            table, i = place
            conversation = None if stereo else Corpus([table])[i]
            with located(table.where(i)):
                if conversation:
                    return [{"messages": self.chat(conversation).messages, "voice": table[i].get("voice")}]
                return list(self.call(table[i], table.path.parent))

        places = ((table, i) for table in corpus.tables for i in range(len(table)))
        return chain.from_iterable(on_threads(encoded, places))

    def write(self, source: Path, out: Path, stereo: bool = False) -> None:
        corpus = open_corpus(source)
        if out.is_dir() or out.resolve() in [table.path.resolve() for table in corpus.tables]:
            raise InputError(f"{out} is a folder or the corpus itself; name a new .jsonl file")
        out.parent.mkdir(parents=True, exist_ok=True)
        rows = (row | {"codec": self.codec.stamp} for row in self.rows(corpus, stereo))
        write_rows(out, tqdm(rows, out.stem, len(corpus), mininterval=1))


def as_part(codes: list[list[int]], text: str | None, starts: list[float] | None) -> dict:
    firsts = [round(start / FRAME_SECONDS) for start in starts or []]
    if firsts and firsts[-1] > len(codes) + 1:
        raise InputError(f"a word starts at {firsts[-1] * FRAME_SECONDS:.1f} s, after its clip has ended")
    part = {"type": "codes", "codes": codes, "text": text}
    return part | {"first_frames": firsts} if firsts else part


def identity(clip: Clip) -> Hashable:
    """Equal for two mentions of the same sound, without decoding it."""
    source = clip.source
    if isinstance(source, Path) and source.is_file():
        status = source.stat()  # a long recording is not read again for each stretch of it
        return source.resolve(), status.st_size, status.st_mtime_ns, clip.offset, clip.duration
    return hashlib.sha256(bytes(source)).digest(), clip.offset, clip.duration


def read_turns(path: Path, duration: float) -> list[list[tuple[str, float, float]]]:
    """The assistant's words, each with its start and end, in runs."""
    if not path.is_file():
        raise InputError(f"{path} not found; it gives the times of the assistant's words")
    turns: list[list[tuple[str, float, float]]] = []
    with located(str(path)):
        sidecar = expect(from_json(path.read_text("utf-8-sig", "replace")), dict, "the file")
        for i, entry in enumerate(expect(sidecar.get("alignments"), list, "alignments")):
            match entry:
                case [str(text), [start, end], "SPEAKER_MAIN"]:
                    start, end = (seconds(t, f"a time in alignments[{i}]") for t in (start, end))
                    if not (turns[-1][-1][1] if turns else 0) <= start <= end or start >= duration:
                        raise InputError(f"alignments[{i}] is out of order, or after the recording's end")
                    if text.split() and (not turns or start - turns[-1][-1][2] > TURN_GAP):
                        turns.append([])
                    for word in text.split():
                        turns[-1].append((word, start, min(end, duration)))
                case [str(), [_, _], str()]:  # the user's words are not needed
                    pass
                case _:
                    raise InputError(f'alignments[{i}] must be like ["word", [0.5, 0.8], "SPEAKER_MAIN"]')
        if not turns:
            raise InputError("no word is SPEAKER_MAIN's, so there is nothing to learn")
    return turns


def main(corpus: Path, out: Path, /, stereo: bool = False, codec: str = codec.MIMI, language: str = "en-us") -> None:
    """Turn a corpus's sound into codes, for a Voila recipe to train on.

    Args:
        corpus: Any corpus. A row in which the assistant speaks may name a "voice".
        out: The .jsonl file to write.
        stereo: The rows are calls: a "path" to a stereo file, assistant left, with word times in a .json beside it.
        codec: A Hugging Face name, or the result of `nanovoice train_codec`.
        language: For the aligner, as espeak names it.
    """
    CorpusEncoder(codec, language).write(corpus, out, stereo)


if __name__ == "__main__":
    cli(main)
