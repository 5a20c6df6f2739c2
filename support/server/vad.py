"""The caller's audio buffer, and Silero VAD's probability of speech for every 32 ms of it."""

from collections.abc import Iterator

import numpy as np
import soxr

from support.formats import audio
from support.formats.audio import RATE, Clip
from support.formats.silero import FRAME_MS, OVERLAP_MS, Silero
from support.server.protocol import MAX_AUDIO_SECONDS, Format, Refusal

MIN_COMMIT_MS = 100


class AudioBuffer:
    def __init__(self, format: Format, start_ms: int = 0) -> None:
        self.format, self.buffer = format, bytearray()
        self.start_ms = self.now_ms = start_ms  # now_ms is how far it has been scored
        self.silero = Silero()
        self.overlap = np.zeros(format.rate * OVERLAP_MS // 1000, np.float32)

    @property
    def end_ms(self) -> int:
        return self.start_ms + len(self.buffer) // self.format.bytes_per_ms

    def append(self, data: bytes, scored: bool = True) -> None:
        """Without a VAD nothing trims the buffer, so its size is checked here."""
        max_bytes = MAX_AUDIO_SECONDS * 1000 * self.format.bytes_per_ms
        if not scored and len(self.buffer) + len(data) > max_bytes:
            message = f"the buffer holds {MAX_AUDIO_SECONDS} s; commit or clear it"
            raise Refusal("input_audio_buffer_full", message)
        self.buffer += data
        if not scored:
            self.now_ms = self.end_ms

    def scores(self) -> Iterator[float]:
        """For each whole frame that has not been scored yet."""
        while self.now_ms + FRAME_MS <= self.end_ms:
            self.now_ms += FRAME_MS
            yield self.score(self.samples(self.now_ms - FRAME_MS, self.now_ms))

    def score(self, frame: np.ndarray) -> float:
        window, self.overlap = np.concatenate([self.overlap, frame]), frame[-len(self.overlap) :]
        window = soxr.resample(window, self.format.rate, RATE, "QQ")  # rough, but with no delay
        return self.silero.score(window)

    def samples(self, from_ms: int, to_ms: int) -> np.ndarray:
        first, last = ((ms - self.start_ms) * self.format.bytes_per_ms for ms in (from_ms, to_ms))
        return self.format.decode(self.buffer[first:last])

    def clip(self, to_ms: int) -> Clip:
        """For the model: resampled at full quality, and in one piece."""
        return Clip(audio.resample(self.samples(self.start_ms, to_ms), self.format.rate, RATE))

    def drop(self, to_ms: int) -> None:
        if to_ms > self.start_ms:
            del self.buffer[: (to_ms - self.start_ms) * self.format.bytes_per_ms]
            self.start_ms, self.now_ms = to_ms, max(self.now_ms, to_ms)

    def commit_end_ms(self) -> int:
        """Where a turn ends if the client commits it now."""
        if self.end_ms - self.start_ms < MIN_COMMIT_MS:
            message = f"a commit needs at least {MIN_COMMIT_MS} ms of audio"
            raise Refusal("input_audio_buffer_commit_empty", message)
        return self.end_ms
