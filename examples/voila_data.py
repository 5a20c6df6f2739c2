"""The sound that `make voila` learns from and is scored on: home.py's sentences, spoken by both sides.

Encoding is the dearest step, so no sound is made twice, and voila_tasks.py builds every task from these three files:

    tts.jsonl        the assistant reads questions and answers, in eight named voices and in hundreds of others
    tapes.jsonl      a caller, in one room, says ten requests and a few backchannels, and then keeps quiet
    numbers.jsonl    short clips of what is hardest to hear
"""

import functools
import random
from collections.abc import Callable
from itertools import chain, cycle
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from examples import accents, home
from examples.grammar import say
from support.formats import audio
from support.formats.conversation import SAY, TRANSCRIBE
from support.formats.tables import write_rows
from support.synthesis import augment, spoken
from support.synthesis.workers import CORES, in_order
from voila.codec import RATE
from voila.encode import speak_timed, trimmed
from voila.eval import BACKCHANNELS, callers, utter


class Voice(NamedTuple):
    speaker: str
    throat: float = 1.0  # the sound is played so much faster, which moves pitch and formants as a shorter throat would
    pitch: float = 1.0


MAN, WOMAN = "piper:en_US-john-medium", "piper:en_US-ljspeech-medium"
UNSEEN = "piper:en_GB-cori-high"
# Few neural voices are to be had. The two of a pair share each reading, since Piper is slow.
PAIRS = [
    {"abel": Voice(MAN, 1.0), "ben": Voice(MAN, 0.9)},
    {"cal": Voice(MAN, 1.11), "dev": Voice(MAN, 1.24)},
    {"eve": Voice(WOMAN, 0.82), "fay": Voice(WOMAN, 0.91)},
    {"gia": Voice(WOMAN, 1.0), "hana": Voice(WOMAN, 1.11)},
]
NAMES = [name for pair in PAIRS for name in pair]
# Each persona opens its answers in its own manner.
PERSONAS = {"You are a butler.": "Very good.", "You are a pirate.": "Aye aye, captain."}
REFERENCE = (
    "My grandmother kept bees behind the old mill. Every August we carried the jars down to the village, "
    "and sold them from a folding table beside the church."
)
SPEED = 0.8  # the assistant's. Slower speech survives the codec better.
MARGIN = round(0.06 * RATE)  # around its speech, or the codec would blur the first sound
GAP, QUIET = (0.4, 0.5), 1.6  # seconds after each line of a tape, and after the last
JOBS_A_WORKER = 50  # fewer would not repay the seconds that a process takes to start
SPLITS = "test", "dev"
COUNTS = {"tapes": 320, "readings": 850, "voices": 450, "digits": 2400, "amounts": 400, "test": 80}


def exchanges(kind: Callable, count: int, test: bool = False) -> list[tuple[str, str]]:
    """Questions and answers, as they are pronounced. With no tool to call, the assistant cannot know the weather."""
    pairs = []
    for messages in home.chats(kind, count, test):
        answer = messages[-1]["content"]
        for call in (call["function"] for m in messages for call in m.get("tool_calls", [])):
            if call["name"] == "weather":
                answer = f"Checking the weather in {call['arguments']['city']}."
        pairs.append((spoken.spell(messages[0]["content"]), spoken.spell(answer)))
    return pairs


def through_microphone(speech: np.ndarray, rng: random.Random) -> np.ndarray:
    """16 kHz -> the codec's rate. Half of the callers are in a quiet room, and half anywhere."""
    noise = np.random.default_rng(rng.getrandbits(32))
    quiet = speech * rng.uniform(0.2, 1) + noise.normal(0, rng.choice([0, 1e-4, 1e-3]), len(speech))
    heard = augment.record(speech, noise) if rng.random() < 0.5 else quiet.astype(np.float32)
    return audio.resample(heard, audio.RATE, RATE)


def ask(data: Path, name: str, text: str, voice: str) -> dict:
    """Write a caller's clip, and return it as a content part."""
    rng = random.Random(name)
    speech, _ = utter(text, voice, rng)
    margins = [round(rng.uniform(0.05, 0.25) * audio.RATE) for _ in range(2)]
    audio.write(data / f"{name}.flac", through_microphone(np.pad(speech, margins), rng), RATE)
    return {"type": "audio", "path": f"{name}.flac", "text": text}


def number(data: Path, name: str, text: str, voice: str) -> dict:
    """Write a number from one of more kinds of speaker, nearly always in a room, and return its row."""
    rng = np.random.default_rng(random.Random(name).getrandbits(32))
    speech = accents.speak(text, voice, rng.uniform(0.65, 1.35), rng.uniform(0.8, 1.25))
    audio.write(data / f"{name}.flac", augment.augment(speech, rng) if rng.random() < 0.85 else speech)
    return {"audio": f"{name}.flac", "text": text}


def tape(data: Path, name: str, lines: list[tuple[str, str]], voice: str) -> dict:
    """A row whose `lines` say when each was spoken, and what answers it. A backchannel's answer is empty."""
    rng = random.Random(name)
    throat = rng.uniform(0.88, 1.14)

    def silence(seconds: float) -> np.ndarray:
        return np.zeros(round(seconds * audio.RATE), np.float32)

    sounds, timed = [silence(rng.uniform(*GAP))], []
    for text, answer in lines:
        pause = rng.uniform(0.4, 1.2) if len(text.split()) >= 4 and rng.random() < 0.3 else 0
        speech, starts = utter(text, voice, rng, pause)
        speech = audio.resample(speech, audio.RATE * throat, audio.RATE)
        start = sum(map(len, sounds)) / audio.RATE
        end = start + len(speech) / audio.RATE
        starts = [start + at / throat for at in starts]
        timed.append({"text": text, "answer": answer, "start": start, "end": end, "starts": starts})
        sounds += [speech, silence(rng.uniform(*GAP))]
    audio.write(data / f"{name}.flac", through_microphone(np.concatenate([*sounds, silence(QUIET)]), rng), RATE)
    return {"audio": f"{name}.flac", "text": " ".join(text for text, _ in lines), "lines": timed}


def tell(data: Path, name: str, text: str, voices: dict[str, Voice]) -> list[dict]:
    """Rows in which the assistant reads a text, once for each of some voices that differ only in their throats."""
    speaker, _, pitch = next(iter(voices.values()))
    speed = SPEED / float(np.mean([voice.throat for voice in voices.values()]))
    # Whatever a synthesiser does at random, the model could only learn by rote.
    reading, starts = trimmed(*speak_timed(text, speaker, pitch, RATE, speed, steady=True), RATE, MARGIN)
    rows = []
    for called, voice in voices.items():
        path = f"{name}-{called}.flac"
        audio.write(data / path, audio.resample(reading, RATE * voice.throat, RATE), RATE)
        times = [round(at / voice.throat, 2) for at in starts]
        rows.append(chat([SAY + text], [{"type": "audio", "path": path, "text": text, "starts": times}], called))
    return rows


def each(function: Callable, data: Path, name: str, jobs: list[tuple]) -> list:
    (data / name).mkdir(parents=True, exist_ok=True)
    named = [(data, f"{name}/{i}", *job) for i, job in enumerate(jobs)]
    workers = min(CORES, len(jobs) // JOBS_A_WORKER + 1)
    return list(tqdm(in_order(function, named, workers), name, len(jobs), mininterval=1))


def read_out(data: Path, name: str, jobs: list[tuple[str, dict[str, Voice]]]) -> list[dict]:
    rows = list(chain.from_iterable(each(tell, data, name, jobs)))
    write_rows(data / f"{name}.jsonl", rows)
    return rows


def chat(asked: list, answer: list, voice: str | list | None = None, persona: str = "") -> dict:
    messages = [say("system", persona)] if persona else []
    for role, content in ("user", asked), ("assistant", answer):
        parts = [{"type": "text", "text": p} if isinstance(p, str) else p for p in content]
        messages.append(say(role, parts))
    return {"messages": messages} | ({"voice": voice} if voice else {})


def reply_of(row: dict) -> dict:
    return row["messages"][-1]["content"][0]


@functools.cache
def variants(test: bool) -> list[str]:
    """espeak's, in one accent: a voice's vector says little of that."""
    return [voice for voice in callers(test) if voice.startswith("espeak:en-us+")]


def any_voice(rng: random.Random) -> Voice:
    if rng.random() < 0.25:
        return Voice(rng.choice([MAN, WOMAN]), rng.uniform(0.78, 1.3))
    return Voice(rng.choice(variants(test=False)), rng.uniform(0.87, 1.15), rng.uniform(0.75, 1.35))


def unseen_voices() -> dict[str, Voice]:
    """Eight speakers that neither the model nor the speaker encoder hears in training."""
    return {f"unseen-{i}": Voice(speaker) for i, speaker in enumerate([UNSEEN, *variants(test=True)[:7]])}


def held_out_callers(split: str) -> list[str]:
    names = sorted({voice.partition("+")[2] for voice in callers(test=True)})[SPLITS.index(split) :: 2]
    return [voice for voice in callers(test=True) if voice.partition("+")[2] in names]


def make_tests(data: Path, count: int) -> None:
    """Sentences and speakers that training never has. The splits share no sentence, and no espeak caller."""
    rng, pairs = random.Random(1), [*dict.fromkeys(exchanges(home.command, 4 * count + 40, test=True))]
    sizes = count, max(count // 2 + 1, 4)  # even a tiny run needs a request long enough for the turn trials
    for split, size in zip(SPLITS, sizes):
        own, voices = pairs[SPLITS.index(split) :: 2][:size], held_out_callers(split)
        for name, some, speakers in ("questions", own, voices), ("piper", own[::2], [UNSEEN]):
            asked = each(ask, data, f"{split}-{name}", [(text, rng.choice(speakers)) for text, _ in some])
            rows = (chat([part], [answer], called) for part, (_, answer), called in zip(asked, some, cycle(NAMES)))
            write_rows(data / f"{split}-{name}.jsonl", rows)
        named = {name: voice for pair in PAIRS for name, voice in pair.items()}
        for name, readers in ("readings", named), ("copies", unseen_voices()):
            jobs = [(text, dict([reader])) for (text, _), reader in zip(own, cycle(readers.items()))]
            read_out(data, f"{split}-{name}", jobs)


def make(data: Path, counts: dict[str, int]) -> None:
    make_tests(data, counts["test"])
    unseen = [{name: voice} for name, voice in unseen_voices().items()]
    read_out(data, "references", [(REFERENCE, voices) for voices in PAIRS + unseen])

    rng, count = random.Random(0), 10 * counts["tapes"]
    pairs = exchanges(home.practice, count) + exchanges(home.small_talk, count // 15)
    rng.shuffle(pairs)
    scripts = [pairs[i :: counts["tapes"]] for i in range(counts["tapes"])]
    scripts = [lines + [(text, "") for text in rng.sample(BACKCHANNELS, 3)] for lines in scripts]
    espeak = callers()
    speakers = [rng.choice([MAN, WOMAN] if rng.random() < 0.25 else espeak) for _ in scripts]
    tapes = each(tape, data, "tapes", [(rng.sample(lines, len(lines)), who) for lines, who in zip(scripts, speakers)])
    write_rows(data / "tapes.jsonl", tapes)

    numbers = exchanges(home.digits, counts["digits"]) + exchanges(home.amount, counts["amounts"])
    speakers = list(accents.voices())
    write_rows(data / "numbers.jsonl", each(number, data, "numbers", [(q, rng.choice(speakers)) for q, _ in numbers]))

    answers = [*dict.fromkeys([*PERSONAS.values(), *(answer for _, answer in pairs)])]
    jobs = [(answer, pair) for answer in answers for pair in PAIRS]
    jobs += [(rng.choice(pairs)[0], rng.choice(PAIRS)) for _ in range(counts["readings"])]
    for i in range(counts["voices"]):
        questions, replies = zip(*rng.sample(pairs, 4))
        voices = {str(i): any_voice(rng)}
        jobs += [(text, voices) for text in (*questions[1:], replies[0])]
    told = [(reply_of(row), row["voice"]) for row in read_out(data, "tts", jobs)]
    write_rows(data / "speakers.jsonl", ({"audio": p["path"], "text": p["text"], "speaker": who} for p, who in told))

    texts = [SAY, TRANSCRIBE, *chain(*PERSONAS.items(), *pairs, *numbers)]
    (data / "words.txt").write_text("\n".join(sorted(set(" ".join(texts).split()))))
