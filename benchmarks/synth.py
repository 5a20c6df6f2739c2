"""Seconds of checked speech a second, from synth.py, beside its synthesiser and recogniser alone on all cores.

The floor gets the very clips that synth.py kept, to speak and to recognise once each, with nothing around them. So the
gap is all the rest: spans, spelling, checks, second attempts, and files. Both sides start their own processes.
"""

import tempfile
from pathlib import Path
from typing import Any

from examples import home
from support.formats.audio import RATE
from support.formats.conversation import parse
from support.formats.corpora import open_corpus
from support.layers.hardware import now
from support.synthesis import fidelity, spoken, tts
from support.synthesis.workers import in_order
from synth import VOICES, Steps, synthesise

CASES = [(40, True), (300, True), (600, False)]  # chats, and whether a recogniser checks them


def speak_and_recognise(text: str, voice: str, checked: bool) -> int:
    waveform = tts.speak(text, voice)
    if checked:
        fidelity.whisper(waveform, text)
    return len(waveform)


def measure(count: int, checked: bool) -> dict[str, Any]:
    chats = [parse({"messages": chat}, None, "") for chat in home.chats(home.command, count)]
    steps = Steps(voices=VOICES, recognise=fidelity.whisper if checked else None)
    with tempfile.TemporaryDirectory() as folder:
        start = now()
        synthesise(chats, Path(folder), steps)
        seconds = now() - start
        kept = [(row, part) for row in open_corpus(Path(folder)) for part in row.parts("audio")]
        rate = sum(len(part["clip"].waveform) for _, part in kept) / RATE / seconds
    jobs = [(spoken.spell(part["text"]), row.speaker, checked) for row, part in kept]
    start = now()
    floor = sum(in_order(speak_and_recognise, jobs)) / RATE / (now() - start)
    case = f"{count} chats, {'checked' if checked else 'unchecked'}"
    row = {"case": case, "peer": "floor", "headline": checked, "speedup": rate / floor}
    return row | {"audio_s_per_s": rate, "peer_audio_s_per_s": floor}


def run() -> list[dict[str, Any]]:
    return [measure(count, checked) for count, checked in CASES]
