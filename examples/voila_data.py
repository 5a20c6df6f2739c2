"""What `make voila` learns from: home.py's sentences, spoken by both sides, in turns and in two-channel calls.

Voila's authors do not say what their duplex data was, so the calls are our own design. The assistant answers soon
after a request ends, sits through a pause inside one, stops when it is interrupted, and ignores a "yeah":

    user        set a ..... timer for ten minutes                     yeah             play some jazz
    assistant                                       timer set for ten minutes     Hello! How c          playing jazz

Each of its waits is now and then a little longer, so a model that misses its moment has also seen what to do next.
"""

import json
import math
import random
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

import numpy as np
from tqdm import tqdm

from examples import home
from examples.grammar import say
from support.formats import audio
from support.formats.conversation import SAY, TRANSCRIBE
from support.formats.tables import write_rows
from support.synthesis import augment, spoken
from support.synthesis.workers import CORES, in_order
from voila.codec import FRAME, FRAME_SECONDS, RATE
from voila.encode import speak_timed
from voila.eval import BACKCHANNELS, callers, utter

MAN, WOMAN = "piper:en_US-john-medium", "piper:en_US-ljspeech-medium"
UNSEEN = "piper:en_GB-cori-high"
# Few neural voices are to be had, so each of two is played at four pitches.
VOICES = {"abel": (MAN, 0.88), "ben": (MAN, 1.0), "cal": (MAN, 1.13), "dev": (MAN, 1.28)}
VOICES |= {"eve": (WOMAN, 0.8), "fay": (WOMAN, 0.9), "gia": (WOMAN, 1.02), "hana": (WOMAN, 1.15)}
PERSONA, MANNER = "You are a butler.", "Very good."
REFERENCE = (
    "My grandmother kept bees behind the old mill. Every August we carried the jars down to the village, "
    "and sold them from a folding table beside the church."
)
ANSWER_AFTER = 0.2  # seconds after the end of a request
YIELD_AFTER = 0.26  # seconds after the start of an interruption
JOBS_A_WORKER = 100  # fewer would not repay the seconds that a process takes to start
COUNTS = {"questions": 6000, "numbers": 1400, "readings": 3600, "calls": 800, "test": 120}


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
    margins = [round(rng.uniform(0.05, 0.25) * audio.RATE) for _ in range(2)]
    speech = np.pad(utter(text, voice, rng), margins)
    audio.write(data / name, through_microphone(speech, rng), RATE)
    return {"type": "audio", "path": name, "text": text}


def tell(data: Path, name: str, text: str, voice: tuple[str, float]) -> dict:
    """Likewise for the assistant. It starts with a silent frame, or the codec would blur its first sound."""
    waveform, starts = speak_timed(text, *voice, RATE)
    audio.write(data / name, np.pad(waveform, (FRAME, -len(waveform) % FRAME)), RATE)
    starts = [round(FRAME_SECONDS + at, 2) for at in starts]
    return {"type": "audio", "path": name, "text": text, "starts": starts}


def frame_after(seconds: float, rng: random.Random) -> float:
    return FRAME_SECONDS * (math.ceil(seconds / FRAME_SECONDS) + int(rng.expovariate(1.5)))


def call(data: Path, name: str, script: list[tuple[str, dict]], caller: str) -> None:
    """Write a stereo file, assistant left and caller right, and beside it the times of the assistant's words."""
    rng, words = random.Random(name), []
    user, own = np.zeros(90 * audio.RATE, np.float32), np.zeros(90 * RATE, np.float32)

    def place(speech: np.ndarray, start: float) -> float:
        user[round(start * audio.RATE) :][: len(speech)] += speech
        return start + len(speech) / audio.RATE

    clock = rng.uniform(0.1, rng.choice([1, 1, 1, 5]))
    for i, (question, answer) in enumerate(script):
        pause = rng.uniform(0.4, 1.2) if len(question.split()) >= 4 and rng.random() < 0.35 else 0
        start = frame_after(place(utter(question, caller, rng, pause), clock) + ANSWER_AFTER, rng)
        reply = audio.read(data / answer["path"], to_rate=RATE)
        end, event = start + len(reply) / RATE, rng.random()
        clock = end + rng.uniform(0.1, rng.choice([1, 1, 1, 4]))
        next_words = script[i + 1][0].split() if script[i + 1 :] else []
        if event < 0.45 and end - start > 1.2 and len(next_words) >= 3:  # an interruption
            clock = rng.uniform(start + 0.1, end - 0.7)
            end = min(end, frame_after(clock + YIELD_AFTER, rng))
        elif event < 0.85:  # a backchannel
            backchannel = utter(rng.choice(BACKCHANNELS), caller, rng)
            clock = max(clock, 0.3 + place(backchannel, rng.uniform(start + 0.1, end - 0.3)))
        first, last = round(start * RATE), round(end * RATE)
        own[first:last] = reply[: last - first]
        later = [start + at for at in answer["starts"][1:] if start + at < end - FRAME_SECONDS]
        for word, times in zip(answer["text"].split(), pairwise([start, *later, end])):
            words.append([word, times, "SPEAKER_MAIN"])
    user = through_microphone(user[: round(clock * audio.RATE)], rng)
    audio.write(data / name, np.stack([own[: len(user)], user], 1), RATE)
    (data / name).with_suffix(".json").write_text(json.dumps({"alignments": words}))


def each(function: Callable, data: Path, name: str, jobs: list[tuple]) -> list:
    (data / name).mkdir(parents=True, exist_ok=True)
    named = [(data, f"{name}/{i}.flac", *job) for i, job in enumerate(jobs)]
    workers = min(CORES, len(jobs) // JOBS_A_WORKER + 1)
    return list(tqdm(in_order(function, named, workers), name, len(jobs), mininterval=1))


def chat(asked: list, answer: list, voice: str | None = None, persona: str = "") -> dict:
    messages = [say("system", persona)] if persona else []
    for role, content in ("user", asked), ("assistant", answer):
        parts = [{"type": "text", "text": p} if isinstance(p, str) else p for p in content]
        messages.append(say(role, parts))
    return {"messages": messages} | ({"voice": voice} if voice else {})


def make_tests(data: Path, count: int) -> None:
    """Sentences and callers that training never has, and ten seconds of each voice and of one more."""
    rng, names, unheard = random.Random(1), [*VOICES] * count, callers(test=True)
    pairs = exchanges(home.command, count, test=True)
    asked = each(ask, data, "test-questions", [(text, rng.choice(unheard)) for text, _ in pairs])
    rows = (chat([part], [answer], name) for part, (_, answer), name in zip(asked, pairs, names))
    write_rows(data / "test-questions.jsonl", rows)
    readings = [(text, VOICES[name]) for (text, _), name in zip(pairs, names)]
    told = each(tell, data, "test-readings", readings)
    rows = (chat([SAY + part["text"]], [part], name) for part, name in zip(told, names))
    write_rows(data / "test-readings.jsonl", rows)
    voices = [*VOICES.values(), (UNSEEN, 1.0)]
    each(tell, data, "references", [(REFERENCE, voice) for voice in voices])


def make(data: Path, counts: dict[str, int]) -> None:
    make_tests(data, counts["test"])
    rng, names, known = random.Random(0), list(VOICES), callers()
    pairs = exchanges(home.practice, counts["questions"])
    pairs += exchanges(home.small_talk, counts["questions"] // 15)
    half = counts["numbers"] // 2
    numbers = [text for kind in (home.digits, home.amount) for text, _ in exchanges(kind, half)]
    asking = [(text, rng.choice(known)) for text in [question for question, _ in pairs] + numbers]
    asked = each(ask, data, "questions", asking)

    distinct = dict.fromkeys([MANNER, *(answer for _, answer in pairs)])
    answers = [(text, name) for text in distinct for name in names]
    readings = [(text, rng.choice(names)) for text, _ in rng.sample(pairs, counts["readings"])]
    telling = answers + readings
    told = each(tell, data, "answers", [(text, VOICES[name]) for text, name in telling])
    spoken_answer = dict(zip(answers, told))

    def answered(question: dict | str, answer: str, aloud: bool) -> dict:
        butler, voice = rng.random() < 0.1, rng.choice(names) if aloud else None
        texts = [MANNER, answer] if butler else [answer]
        reply = [spoken_answer[text, voice] if voice else text for text in texts]
        return chat([question], reply, voice, PERSONA * butler)

    heard = [*zip(asked, (answer for _, answer in pairs))]
    answer_to = dict(pairs)
    heard += [(part, answer_to[part["text"]]) for part in told if part["text"] in answer_to]
    speakers = [voice.partition("+")[2] for _, voice in asking] + [name for _, name in telling]
    labelled = zip(asked + told, speakers)
    corpora = {
        "asr": (chat([TRANSCRIBE, part], [part["text"]]) for part in asked + told),
        "tts": (chat([SAY + text], [part], name) for (text, name), part in zip(telling, told)),
        "audio-text": (answered(*pair, aloud=False) for pair in heard),
        "audio-audio": (answered(*pair, aloud=True) for pair in heard),
        "text-in": (answered(*pair, aloud=rng.random() < 0.3) for pair in pairs),
        "speakers": ({"audio": p["path"], "text": p["text"], "speaker": s} for p, s in labelled),
    }
    for name, rows in corpora.items():
        write_rows(data / f"{name}.jsonl", rows)
    all_text = " ".join([PERSONA, SAY, TRANSCRIBE, MANNER, *numbers, *answer_to, *answer_to.values()])
    (data / "words.txt").write_text("\n".join(sorted(set(all_text.split()))))

    voices = [rng.choice(names) for _ in range(counts["calls"])]
    drawn = [rng.sample(pairs, min(rng.randint(2, 5), len(pairs))) for _ in voices]
    scripts = [[(q, spoken_answer[a, name]) for q, a in qa] for qa, name in zip(drawn, voices)]
    each(call, data, "calls", [(script, rng.choice(known)) for script in scripts])
    calls = ({"path": f"calls/{i}.flac", "voice": name} for i, name in enumerate(voices))
    write_rows(data / "calls.jsonl", calls)
