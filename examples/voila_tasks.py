"""From the codes of voila_data.py's sound to the rows that `make voila` trains on. Splicing codes costs nothing.

Voila's authors do not say what their duplex data was, so the calls are our own design. The assistant answers soon
after a request ends, sits through a pause inside one, stops when it is interrupted, and ignores a "yeah":

    user        set a ..... timer for ten minutes                     yeah             play some jazz
    assistant                                       timer set for ten minutes     Hello! How c          playing jazz

Each of its waits is now and then a little longer, so a model that misses its moment has also seen what to do next.
Here, time is counted in frames.
"""

import json
import math
import random
from collections import defaultdict
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path

import numpy as np

from examples.grammar import say
from examples.voila_data import NAMES, PERSONAS, QUIET, chat, reply_of
from support.formats import audio
from support.formats.conversation import SAY, TRANSCRIBE
from support.formats.tables import write_rows
from voila.codec import FRAME_SECONDS
from voila.speaker import Library

ANSWER_AFTER = 0.13 / FRAME_SECONDS  # from the end of a request to the start of its reply
YIELD_AFTER = 0.32 / FRAME_SECONDS  # from the start of an interruption to the end of the reply
LATE_FRAMES = {0: 80, 1: 16, 2: 4}  # how often either wait is so much longer
LEAST_OVERLAP = 9  # frames that an interruption and the reply must each have left, for there to be time to yield
EVENTS = {"interruption": 50, "backchannel": 35, "nothing": 15}  # how often each comes during a reply
CALLS_A_TAPE, CHATS_A_LINE = 25, 3


@dataclass
class Line:
    """Something that a caller said, with a little of the silence on each side."""

    part: dict
    answer: str  # empty for a backchannel
    start: float  # of the speech, in the part
    end: float


@dataclass
class Tape:
    requests: list[Line]
    backchannels: list[Line]
    opening: list  # the codes of the stream's first frames, which are unlike later ones
    quiet: list  # those of the room alone


def read_rows(path: Path) -> list[dict]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def clip_of(row: dict) -> dict:
    return row["messages"][0]["content"][-1]


def cut_tape(codes: list, timed: list[dict]) -> Tape:
    lines = []
    for line in timed:
        start, end = line["start"] / FRAME_SECONDS, line["end"] / FRAME_SECONDS
        first, last = int(start) - 1, math.ceil(end + ANSWER_AFTER) + max(LATE_FRAMES)
        firsts = [round(at / FRAME_SECONDS) - first for at in line["starts"]]
        part = {"type": "codes", "codes": codes[first:last], "text": line["text"], "first_frames": firsts}
        lines.append(Line(part, line["answer"], start - first, end - first))
    requests = [line for line in lines if line.answer]
    backchannels = [line for line in lines if not line.answer]
    return Tape(requests, backchannels, codes[:2], codes[-int(QUIET / FRAME_SECONDS) :])


def joined(first: dict, second: dict) -> dict:
    later = [len(first["codes"]) + frame for frame in second["first_frames"]]
    both = {"codes": first["codes"] + second["codes"], "text": f"{first['text']} {second['text']}".strip()}
    return first | both | {"first_frames": first["first_frames"] + later}


def cut_short(part: dict, frames: int) -> dict:
    firsts = [frame for frame in part["first_frames"] if frame < frames]
    words = part["text"].split()[: len(firsts)]
    return part | {"codes": part["codes"][:frames], "text": " ".join(words), "first_frames": firsts}


def as_clip(line: Line, tape: Tape, rng: random.Random) -> dict:
    """A line as if it had been recorded alone: it opens a stream, and may end sooner."""
    opening = {"type": "codes", "codes": tape.opening[: rng.randint(0, 2)], "text": "", "first_frames": []}
    return joined(opening, cut_short(line.part, math.ceil(line.end) + rng.randint(1, 4)))


def frame_after(time: float, rng: random.Random) -> int:
    return math.ceil(time) + rng.choices([*LATE_FRAMES], [*LATE_FRAMES.values()])[0]


def call(script: list[tuple[Line, dict]], tape: Tape, quiet: list, rng: random.Random) -> list[dict]:
    """The messages of a call that has these requests and replies."""
    heard, replies = list(tape.opening), []

    def wait_until(frame: int) -> None:
        heard.extend(rng.choices(quiet, k=max(0, frame - len(heard))))

    def pause() -> int:
        return rng.randint(1, 45 if rng.random() < 0.25 else 10)

    wait_until(pause())
    for (request, reply), following in zip_longest(script, [line for line, _ in script[1:]]):
        start = frame_after(len(heard) + request.end + ANSWER_AFTER, rng)
        end = start + len(reply["codes"])
        heard += request.part["codes"]
        [event] = rng.choices([*EVENTS], [*EVENTS.values()])
        if event == "interruption" and following and min(following.end - following.start, end - start) > LEAST_OVERLAP:
            wait_until(rng.randint(start, end - LEAST_OVERLAP))  # where the next request will start
            end = min(end, frame_after(len(heard) + following.start + YIELD_AFTER, rng))
        else:
            if event == "backchannel":
                wait_until(rng.randint(start, start + (end - start) * 2 // 3))
                heard += rng.choice(tape.backchannels).part["codes"]
            wait_until(end + pause())
        replies.append(say("assistant", [cut_short(reply, end - start) | {"at": start}]))
    return [say("user", [{"type": "codes", "codes": heard}]), *replies]


def vectors(data: Path, library: Library) -> dict[str, list[float]]:
    """Each unnamed voice's, from its own readings, which are repeated to fill a reference's ten seconds."""
    clips = defaultdict(list)
    for row in read_rows(data / "speakers.jsonl"):
        if row["speaker"] not in NAMES:
            clips[row["speaker"]].append(data / row["audio"])
    found = {}
    for name, paths in clips.items():
        sound = np.resize(np.concatenate([audio.read(path) for path in paths]), 10 * audio.RATE)
        found[name] = np.round(library.measure(sound, name), 4).tolist()
    return found


def make(data: Path, library: Library) -> None:
    """Read data/encoded, and write the recipes' sources in data/codes."""
    rng, unnamed = random.Random(0), vectors(data, library)
    spoken, recorded, numbers = (read_rows(data / f"encoded/{name}.jsonl") for name in ("tts", "tapes", "numbers"))
    timed = (row["lines"] for row in read_rows(data / "tapes.jsonl"))
    tapes = [cut_tape(clip_of(row)["codes"], lines) for row, lines in zip(recorded, timed)]
    requests = [line for tape in tapes for line in tape.requests]
    answer_to = {line.part["text"]: line.answer for line in requests}
    readings = [(reply_of(row), row["voice"]) for row in spoken]
    reading_of: dict[str, dict[str, dict]] = defaultdict(dict)  # by text, and then by voice
    for part, voice in readings:
        reading_of[part["text"]][voice] = part

    def reply(answer: str, voice: str, persona: str) -> dict:
        plain = reading_of[answer][voice]
        return joined(reading_of[PERSONAS[persona]][voice], plain) if persona else plain

    def any_persona() -> str:
        return rng.choice([*PERSONAS]) if rng.random() < 0.15 else ""

    def answered(question: dict | str, answer: str, aloud: bool) -> dict:
        persona = any_persona()
        if not aloud:
            return chat([question], [f"{PERSONAS.get(persona, '')} {answer}"], None, persona)
        voice = rng.choice(NAMES if persona else [*reading_of[answer]])
        return chat([question], [reply(answer, voice, persona)], unnamed.get(voice, voice), persona)

    def any_call(tape: Tape) -> dict:
        voice, persona = rng.choice(NAMES), any_persona()
        script = [(line, reply(line.answer, voice, persona)) for line in rng.sample(tape.requests, rng.randint(2, 5))]
        # A microphone's noise gate changes the room when nobody speaks.
        quiet = (tape if rng.random() < 0.8 else rng.choice(tapes)).quiet
        system = [say("system", persona)] if persona else []
        return {"messages": system + call(script, tape, quiet, rng), "voice": voice, "duplex": True}

    questions = [as_clip(line, tape, rng) for tape in tapes for line in CHATS_A_LINE * tape.requests]
    questions += [part for part, _ in readings if part["text"] in answer_to]  # the assistant serves as a clean caller
    exchanges = [(part, answer_to[part["text"]]) for part in questions]
    corpora = {
        "asr": (chat([TRANSCRIBE, part], [part["text"]]) for part in questions),
        "numbers": numbers,
        "tts": (chat([SAY + part["text"]], [part], unnamed.get(voice, voice)) for part, voice in readings),
        "audio-text": (answered(*pair, aloud=False) for pair in exchanges),
        "audio-audio": (answered(*pair, aloud=True) for pair in exchanges),
        "text-in": (answered(*pair, aloud=rng.random() < 0.3) for pair in answer_to.items()),
        "calls": map(any_call, CALLS_A_TAPE * tapes),
    }
    (data / "codes").mkdir(exist_ok=True)
    for name, rows in corpora.items():
        write_rows(data / f"codes/{name}.jsonl", (row | {"codec": spoken[0]["codec"]} for row in rows))
