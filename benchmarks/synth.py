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
from support.synthesis.pool import cores, in_order
from synth import VOICES, Steps, synthesise

CASES = [(40, True), (300, True), (600, False)]  # how many chats, and whether a recogniser checks them


def bare(text: str, voice: str, checked: bool) -> int:
    waveform = tts.speak(text, voice)
    if checked:
        fidelity.whisper(waveform, text)
    return len(waveform)


def run() -> list[dict[str, Any]]:
    rows = []
    for count, checked in CASES:
        chats = [parse({"messages": messages}, None, "") for messages in home.chats(home.command, count)]
        with tempfile.TemporaryDirectory() as folder:
            start = now()
            synthesise(chats, Path(folder), Steps(voices=VOICES, recognise=fidelity.whisper if checked else None))
            seconds, kept = now() - start, list(open_corpus(Path(folder)))
            rate = sum(len(part["clip"].waveform) for row in kept for part in row.parts("audio")) / RATE / seconds
        jobs = [(spoken.spell(part["text"]), row.speaker, checked) for row in kept for part in row.parts("audio")]
        start = now()
        floor = sum(in_order(bare, jobs, cores())) / RATE / (now() - start)
        case = {"case": f"{count} chats, {'checked' if checked else 'unchecked'}", "peer": "floor", "headline": checked}
        rows.append(case | {"speedup": rate / floor, "audio_s_per_s": rate, "peer_audio_s_per_s": floor})
    return rows
