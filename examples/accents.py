"""More kinds of speaker than the synthesisers have, for the clips that are hardest to hear: a single digit."""

import random
import re

import numpy as np

from support.formats.audio import RATE, resample
from support.synthesis import tts

# Sounds that many languages lack, respelt as their speakers say them.
ACCENTS = {"th": "t|s|f", r"\bz": "s|j", r"ve\b": "fe", r"\bone": "wan|von", "ix": "eex", r"\bs": "z", "ero": "ayro"}


def voices() -> tuple[str, ...]:
    """Piper is slow, but these clips are short, so it gets about half."""
    training = tts.split_voices()[0]
    piper = [voice for voice in training if voice.startswith("piper")]
    return (*training, *5 * piper)


def speak(text: str, voice: str, speed: float, pitch: float) -> np.ndarray:
    """`tts.speak`, now and then with an accent, from a longer or shorter throat, and perhaps cut too tightly."""
    rng = random.Random(f"{text} {voice} {speed}")
    for sound, spellings in ACCENTS.items():
        if rng.random() < 0.15:
            text = re.sub(sound, rng.choice(spellings.split("|")), text.lower())
    throat = rng.uniform(0.88, 1.14)
    waveform = resample(tts.speak(text, voice, speed / throat, pitch / throat), RATE * throat, RATE)
    loud = np.flatnonzero(np.abs(waveform) > rng.uniform(0, 0.2) * np.abs(waveform).max())
    return waveform[loud[0] : loud[-1] + 1] if rng.random() < 0.3 else waveform
