"""Make a clean clip sound like another person, in another room, on another microphone (ours).

A synthesiser speaks into a perfect microphone and stops dead. A model that has heard only that fails on people.
Each time a clip is drawn it is changed afresh, so a few voices stand in for many.
"""

from typing import Any

import numpy as np
from numpy.random import Generator

from support.formats.audio import RATE, Clip, resample
from support.formats.conversation import Conversation


def augment_clips(conversation: Conversation, rng: Generator) -> None:
    for part in conversation.parts("audio"):
        part["clip"] = Clip(augment(part["clip"].waveform, rng))


def augment(waveform: np.ndarray, rng: Generator) -> np.ndarray:
    speed = np.exp(rng.uniform(-0.14, 0.14))  # changes the pitch too: a new speaker
    speech = resample(waveform, RATE * speed, RATE)
    before, after = (rng.uniform(0, 2.0 if rng.random() < 0.06 else 0.25, 2) * RATE).astype(int)
    return record(speech, rng, before, after)


def record(speech: np.ndarray, rng: Generator, before: int = 0, after: int = 0) -> np.ndarray:
    """Add echo, noise and a microphone's response, and `before` and `after` samples of pause. Timing is kept."""
    level, length = np.sqrt(np.mean(speech**2)), before + len(speech) + after
    size = -(-(length + RATE // 2) // 8192) * 8192  # quick to transform, with room for echo
    spectrum = np.fft.rfft(np.pad(speech, (before, 0)), size)
    if rng.random() < 0.4:
        spectrum *= np.fft.rfft(room(rng), size)
    if rng.random() < 0.8:
        spectrum += noise_spectrum(size, rng) * level * decibels(-rng.uniform(8, 45))
    spectrum *= microphone(size, rng)
    heard = np.fft.irfft(spectrum)[:length]

    heard /= np.abs(heard).max() + 1e-9
    if rng.random() < 0.1:
        heard = np.clip(heard * rng.uniform(1, 3), -1, 1)  # too close to the microphone
    return (heard * decibels(-rng.uniform(0, 30))).astype(np.float32)


def decibels(gain: Any) -> Any:
    return 10 ** (gain / 20)


def room(rng: Generator) -> np.ndarray:
    """An impulse response: the direct sound, then reflections that fade by 60 dB in 0.1 to 0.6 s."""
    count = int(rng.uniform(0.1, 0.6) * RATE)
    response = rng.standard_normal(count) * decibels(np.linspace(0, -60, count))
    response *= decibels(rng.uniform(-18, 0)) / np.linalg.norm(response)
    response[0] = 1
    return response.astype(np.float32)


def noise_spectrum(size: int, rng: Generator) -> np.ndarray:
    """The spectrum of `size` samples of anything from a hiss to a rumble, with an RMS of 1."""
    hertz = np.linspace(0, RATE / 2, size // 2 + 1, dtype=np.float32)
    white = rng.standard_normal(2 * len(hertz), np.float32).view(np.complex64)
    spectrum = white * np.maximum(hertz, 80) ** -rng.uniform(0, 1.2)
    return spectrum * (size / 2**0.5 / np.linalg.norm(spectrum))


def microphone(size: int, rng: Generator) -> np.ndarray:
    """An uneven frequency response, which one time in three stops at a telephone's 4 kHz."""
    hertz = np.fft.rfftfreq(size, 1 / RATE)
    gain = np.interp(hertz, np.geomspace(80, RATE / 2, 9), decibels(rng.normal(0, 5, 9)))
    return gain * (np.interp(hertz, [3600, 4000], [1, 0]) if rng.random() < 1 / 3 else 1)
