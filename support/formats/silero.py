"""Silero's voice activity detector (VAD): the probability that 32 ms of sound are speech."""

import functools
import importlib.util
from pathlib import Path
from typing import Any

import numpy as np

from support.formats.audio import RATE

FRAME_MS, OVERLAP_MS = 32, 4  # Silero reads a frame with the end of the one before
ANY_SPEECH = 0.3  # hiss reaches 0.2. A turn needs 0.5, but here to drop real words is the worse mistake.


@functools.cache
def load_silero() -> Any:
    import onnxruntime  # here, so that a model also runs on a machine without it

    # Importing the package would set torch to one thread, so only its file is used.
    spec = importlib.util.find_spec("silero_vad")
    if not (spec and spec.origin):
        raise ModuleNotFoundError("detecting speech needs: pip install silero-vad")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    return onnxruntime.InferenceSession(Path(spec.origin).parent / "data" / "silero_vad.onnx", options)


class Silero:
    def __init__(self) -> None:
        self.memory = np.zeros((2, 1, 128), np.float32)  # its recurrent state

    def score(self, window: np.ndarray) -> float:
        """The next frame at 16 kHz, after its overlap."""
        inputs = {"input": window[None], "state": self.memory, "sr": np.array(RATE)}
        score, self.memory = load_silero().run(None, inputs)
        return score.item()


def has_speech(waveform: np.ndarray) -> bool:
    """Whether any frame may be speech. The peak is set first, so that a quiet recording counts as a loud one does."""
    if not waveform.any():
        return False
    frame, overlap = RATE * FRAME_MS // 1000, RATE * OVERLAP_MS // 1000
    padded = np.pad(0.5 * waveform / np.abs(waveform).max(), 8 * frame)  # the score lags the sound
    silero = Silero()
    starts = range(0, len(padded) - frame - overlap, frame)
    return any(silero.score(padded[start : start + overlap + frame]) >= ANY_SPEECH for start in starts)
