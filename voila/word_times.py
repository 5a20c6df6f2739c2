"""When does each word of a recording start? Interleaving needs to know, and Voila does not say how it found out.

Ours needs no model. espeak reads the transcript and reports its own word times. Dynamic time warping then finds the
way of stretching espeak's sound that makes it most like the recording, and the times are stretched along with it.

Shapes: F columns of the recording, G of espeak's reading, C cepstral coefficients.
"""

import numpy as np
import torch

from support.formats import audio
from support.formats.audio import HOP, RATE
from support.formats.config import InputError
from support.synthesis import tts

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
        options = np.stack([earlier[3 - move : len(earlier) - move] + 0.5 * abs(move - 1) for move in range(4)])
        moves[i], cost = options.argmin(0), options.min(0) + np.linalg.norm(reading - column, axis=1)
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
    starts[:1] = [np.argmax(np.abs(reading) > 0.01) / rate + 0.02]  # or the silence before it would be part of it
    path = warp(*(cepstra(np.pad(sound, MARGIN)) for sound in (waveform, audio.resample(reading, rate, RATE))))
    columns = np.searchsorted(path, (np.maximum.accumulate(starts) * RATE + MARGIN) / HOP)
    return ((columns * HOP - MARGIN) / RATE).clip(0, len(waveform) / RATE).tolist()


def speak_timed(text: str, voice: str, pitch: float, rate: int) -> tuple[np.ndarray, list[float]]:
    """As tts.speak, with each word's start: the synthesiser's own if it reports them, and else the aligner's."""
    if voice.startswith("espeak:"):
        waveform, own_rate, starts = tts.espeak_timed(text, voice.removeprefix("espeak:"), pitch=pitch)
        return audio.resample(waveform, own_rate, rate), starts
    waveform = tts.speak(text, voice, pitch=pitch, rate=rate)
    return waveform, find_starts(audio.resample(waveform, rate, RATE), text)
