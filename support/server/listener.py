"""Whose turn is it? Silero VAD scores every 32 ms of sound, and three states turn the scores into turns.

    quiet --started--> speaking --paused--> pausing --stopped--> quiet
                           ^------resumed------'

`paused` is ours. It comes long before `stopped`, and it fixes the turn's clip, so the model can work through the
rest of the silence. Time is counted in audio and never by the clock: how a stream is cut up changes nothing.
"""

import functools
import importlib.util
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnxruntime
import soxr

from support.formats import audio
from support.formats.audio import RATE, Clip
from support.server.protocol import MAX_AUDIO_SECONDS, Detection, Format, Refusal

FRAME_MS, OVERLAP_MS = 32, 4  # Silero reads a frame with the end of the one before
ONSET_MS = 64  # a click is shorter than this, and "yes" is longer
PAUSE_MS = 96
HYSTERESIS = 0.7  # speech that has begun goes on until its score falls to this share of the threshold
IDLE_MS = 30_000  # how much is kept, for a manual commit, while nobody speaks


@functools.cache
def load_silero() -> onnxruntime.InferenceSession:
    # Importing the package would set torch to one thread, so only its file is used.
    spec = importlib.util.find_spec("silero_vad")
    if not (spec and spec.origin):
        raise ModuleNotFoundError("turn detection needs: pip install silero-vad")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    return onnxruntime.InferenceSession(Path(spec.origin).parent / "data" / "silero_vad.onnx", options)


@dataclass
class Turns:
    state: str = "quiet"
    run_ms: int = 0  # when quiet, how long there has been speech; otherwise how long there has been none

    def step(self, score: float, detection: Detection) -> str | None:
        """One frame's score -> the name of the change that it brings, if any."""
        speech = score >= detection.threshold
        if self.state == "quiet":
            self.run_ms = self.run_ms + FRAME_MS if speech else 0
            if self.run_ms >= ONSET_MS:
                self.state, self.run_ms = "speaking", 0
                return "started"
        elif speech:
            was, self.state, self.run_ms = self.state, "speaking", 0
            return "resumed" if was == "pausing" else None
        elif self.run_ms or score < HYSTERESIS * detection.threshold:
            self.run_ms += FRAME_MS
            if self.run_ms >= detection.silence_duration_ms:
                self.state, self.run_ms = "quiet", 0
                return "stopped"
            if self.state == "speaking" and self.run_ms >= PAUSE_MS:
                self.state = "pausing"
                return "paused"
        return None


class Listener:
    """One caller's sound that is not yet part of the conversation."""

    def __init__(self, format: Format, start_ms: int = 0) -> None:
        self.format, self.buffer, self.turns = format, bytearray(), Turns()
        self.start_ms = self.now_ms = start_ms  # where the buffer starts, and how far it has been scored
        self.memory = np.zeros((2, 1, 128), np.float32)  # Silero's
        self.overlap = np.zeros(format.rate * OVERLAP_MS // 1000, np.float32)

    @property
    def end_ms(self) -> int:
        return self.start_ms + len(self.buffer) // self.format.bytes_per_ms

    def hear(self, data: bytes, detection: Detection | None) -> Iterator[str | None]:
        """Add sound, and yield what each new frame changes."""
        if detection is None and len(self.buffer) + len(data) > MAX_AUDIO_SECONDS * 1000 * self.format.bytes_per_ms:
            raise Refusal("input_audio_buffer_full", f"the buffer holds {MAX_AUDIO_SECONDS} s; commit or clear it")
        self.buffer += data
        if detection is None:
            self.now_ms = self.end_ms
        while detection and self.now_ms + FRAME_MS <= self.end_ms:
            self.now_ms += FRAME_MS
            change = self.turns.step(self.score(self.samples(self.now_ms - FRAME_MS, self.now_ms)), detection)
            if change == "started":
                self.drop(self.now_ms - ONSET_MS - detection.prefix_padding_ms)
            elif self.turns.state != "quiet" and self.now_ms + FRAME_MS - self.start_ms > MAX_AUDIO_SECONDS * 1000:
                self.turns, change = Turns(), "stopped"
            elif self.turns.state == "quiet" and change is None:
                self.drop(self.now_ms - IDLE_MS)
            yield change

    def score(self, frame: np.ndarray) -> float:
        window, self.overlap = np.concatenate([self.overlap, frame]), frame[-len(self.overlap) :]
        window = soxr.resample(window, self.format.rate, RATE, "QQ")  # rough, but it holds no samples back
        score, self.memory = load_silero().run(
            None, {"input": window[None], "state": self.memory, "sr": np.array(RATE)}
        )
        return score.item()

    def samples(self, from_ms: int, to_ms: int) -> np.ndarray:
        first, last = ((ms - self.start_ms) * self.format.bytes_per_ms for ms in (from_ms, to_ms))
        return self.format.decode(self.buffer[first:last])

    def clip(self, to_ms: int) -> Clip:
        """The model's copy is resampled well, and in one piece."""
        return Clip(audio.resample(self.samples(self.start_ms, to_ms), self.format.rate, RATE))

    def drop(self, to_ms: int) -> None:
        if to_ms > self.start_ms:
            del self.buffer[: (to_ms - self.start_ms) * self.format.bytes_per_ms]
            self.start_ms, self.now_ms = to_ms, max(self.now_ms, to_ms)

    def clear(self) -> None:
        self.drop(self.end_ms)
        self.turns = Turns()
