"""Can a call keep up? Each 80 ms frame must be encoded, answered and decoded before the next has arrived.

The wait for the first sound runs from the caller's last sound to the model's first audible sample. Most of it is the
silence that the model was taught to wait for. The least that any model could have is one frame and the work on it.
"""

import random
import statistics
from pathlib import Path

import numpy as np

from benchmarks.timing import result
from examples import home, voila_data
from support.formats import audio
from support.formats.config import InputError
from support.layers.hardware import now
from voila import codec
from voila.codec import FRAME, FRAME_SECONDS
from voila.duplex import Call
from voila.eval import callers, utter
from voila.speak import VoilaPipeline

MODEL, PAPER_MS, REQUESTS = "runs/voila/model", 195, 16
AUDIBLE = 0.02


def run() -> list[dict]:
    if not Path(MODEL).is_dir():
        raise InputError(f"there is no {MODEL} yet: run `make voila`")
    pipeline, rng = VoilaPipeline(MODEL), random.Random(0)
    call = Call(pipeline.chat, pipeline.codec, pipeline.voice(None))
    laps: dict[str, list[float]] = {"listening": [], "speaking": []}
    waits = []
    for text, _ in voila_data.exchanges(home.command, REQUESTS, test=True):
        speech, _ = utter(text, rng.choice(callers(test=True)), rng)
        speech = audio.resample(speech, audio.RATE, codec.RATE)
        sound, answered = np.pad(speech, (0, 45 * FRAME - len(speech) % FRAME)), False
        for end in range(FRAME, len(sound) + 1, FRAME):
            start = now()
            [output] = call.hear(sound[end - FRAME : end])
            audible = np.flatnonzero(np.abs(call.sound(output)) > AUDIBLE)
            laps["speaking" if output.codes else "listening"].append(seconds := now() - start)
            if len(audible) and not answered and end >= len(speech):
                waits.append((end + audible[0] - len(speech)) / codec.RATE + seconds)
            answered |= len(audible) > 0  # an answer that cuts the caller off is not timed
    if not waits:
        raise InputError(f"{MODEL} answered none of the requests after their end")
    rows = []
    for name, timed in laps.items():
        mean, worst = statistics.mean(timed), np.quantile(timed, 0.99)
        columns = {"ms": 1000 * mean, "p99_ms": 1000 * worst, "peer_ms": 1000 * FRAME_SECONDS}
        rows.append(result(f"a frame, {name}", "floor", FRAME_SECONDS / mean, True, **columns))
    first_audio = f"first audio after the caller's last, in {len(waits)} of {REQUESTS} requests"
    least = [FRAME_SECONDS + seconds for seconds in laps["speaking"]]
    for case, delays in (first_audio, waits), ("the least possible: a frame and its work", least):
        ms = 1000 * statistics.median(delays)
        rows.append(result(case, "Voila's paper", PAPER_MS / ms, False, ms=ms, peer_ms=PAPER_MS))
    return rows
