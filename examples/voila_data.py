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
from pathlib import Path

import numpy as np
from tqdm import tqdm

from examples import home
from support.formats import audio
from support.formats.conversation import SAY, TRANSCRIBE
from support.formats.tables import write_rows
from support.synthesis import augment, spoken, tts
from support.synthesis.workers import in_order
from voila.codec import FRAME, FRAME_SECONDS, RATE
from voila.encode import speak_timed

MAN, WOMAN, UNSEEN = (f"piper:en_{name}" for name in ("US-john-medium", "US-ljspeech-medium", "GB-cori-high"))
# Few neural voices are to be had, so each of two is played at four pitches.
VOICES = {"abel": (MAN, 0.88), "ben": (MAN, 1.0), "cal": (MAN, 1.13), "dev": (MAN, 1.28)}
VOICES |= {"eve": (WOMAN, 0.8), "fay": (WOMAN, 0.9), "gia": (WOMAN, 1.02), "hana": (WOMAN, 1.15)}
BACKCHANNELS = ["Hmm.", "Uh huh.", "Yeah.", "Yes.", "Right.", "Sure."]
PERSONA, MANNER = "You are a butler.", "Very good."
REFERENCE = (
    "My grandmother kept bees behind the old mill. Every August we carried the jars down to the village, "
    "and sold them from a folding table beside the church."
)
ANSWER_AFTER, YIELD_AFTER = 0.2, 0.26  # seconds after the end of a request, and after the start of an interruption
COUNTS = {"questions": 6000, "numbers": 1400, "readings": 3600, "calls": 800, "test": 120}


def exchanges(kind: Callable, count: int, test: bool = False) -> list[tuple[str, str]]:
    """Questions and answers, as they are pronounced. With no tool to call, the assistant cannot know the weather."""
    pairs = []
    for messages in home.chats(kind, count, test):
        city = messages[1:] and messages[1].get("tool_calls") and messages[1]["tool_calls"][0]["function"]["arguments"]
        answer = f"Checking the weather in {city['city']}." if city and "city" in city else messages[-1]["content"]
        pairs.append((spoken.spell(messages[0]["content"]), spoken.spell(answer)))
    return pairs


def callers(test: bool = False) -> list[str]:
    return [voice for voice in tts.split_voices()[test] if voice.startswith("espeak")]


def utter(text: str, voice: str, rng: random.Random, pause: float = 0.0) -> np.ndarray:
    """A caller's words at 16 kHz, from first sound to last, with any `pause` somewhere in their first half."""
    waveform, rate, starts = tts.espeak_timed(
        text, voice.partition(":")[2], rng.uniform(0.8, 1.1), rng.uniform(0.85, 1.2)
    )
    cut = round(rate * starts[rng.randint(1, len(starts) // 2)]) if pause else 0
    waveform = audio.resample(np.insert(waveform, cut, np.zeros(round(pause * rate))), rate, audio.RATE)
    loud = np.flatnonzero(np.abs(waveform) > 0.01)
    return waveform[loud[0] : loud[-1]]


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
    audio.write(data / name, through_microphone(np.pad(utter(text, voice, rng), margins), rng), RATE)
    return {"type": "audio", "path": name, "text": text}


def tell(data: Path, name: str, text: str, voice: tuple[str, float]) -> dict:
    """Likewise for the assistant. It starts with a silent frame, or the codec would blur its first sound."""
    waveform, starts = speak_timed(text, *voice, RATE)
    audio.write(data / name, np.pad(waveform, (FRAME, -len(waveform) % FRAME)), RATE)
    return {"type": "audio", "path": name, "text": text, "starts": [round(FRAME_SECONDS + at, 2) for at in starts]}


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
        if event < 0.45 and end - start > 1.2 and script[i + 1 :] and len(script[i + 1][0].split()) >= 3:
            clock = rng.uniform(start + 0.1, end - 0.7)
            end = min(end, frame_after(clock + YIELD_AFTER, rng))
        elif event < 0.85:
            nod = utter(rng.choice(BACKCHANNELS), caller, rng)
            clock = max(clock, 0.3 + place(nod, rng.uniform(start + 0.1, end - 0.3)))
        own[round(start * RATE) : round(end * RATE)] = reply[: round(end * RATE) - round(start * RATE)]
        times = [start, *(start + at for at in answer["starts"][1:] if start + at < end - FRAME_SECONDS), end]
        words += [[word, [a, b], "SPEAKER_MAIN"] for word, a, b in zip(answer["text"].split(), times, times[1:])]
    user = through_microphone(user[: round(clock * audio.RATE)], rng)
    audio.write(data / name, np.stack([own[: len(user)], user], 1), RATE)
    (data / name).with_suffix(".json").write_text(json.dumps({"alignments": words}))


def each(function: Callable, data: Path, name: str, jobs: list[tuple]) -> list:
    (data / name).mkdir(parents=True, exist_ok=True)
    named = [(data, f"{name}/{i}.flac", *job) for i, job in enumerate(jobs)]
    return list(tqdm(in_order(function, named), name, len(jobs), mininterval=1))


def chat(asked: list, answer: list, voice: str | None = None, persona: str = "") -> dict:
    def parts(content: list) -> list[dict]:
        return [{"type": "text", "text": part} if isinstance(part, str) else part for part in content]

    messages = [{"role": "user", "content": parts(asked)}, {"role": "assistant", "content": parts(answer)}]
    return {"messages": [home.say("system", persona)] * bool(persona) + messages} | ({"voice": voice} if voice else {})


def make_tests(data: Path, count: int) -> None:
    """Sentences and callers that training never has, and ten seconds of each voice and of one more."""
    rng, pairs, names = random.Random(1), exchanges(home.command, count, test=True), [*VOICES] * count
    unheard = callers(test=True)
    asked = each(ask, data, "test-questions", [(text, rng.choice(unheard)) for text, _ in pairs])
    write_rows(data / "test-questions.jsonl", (chat([q], [a], name) for q, (_, a), name in zip(asked, pairs, names)))
    told = each(tell, data, "test-readings", [(text, VOICES[name]) for (text, _), name in zip(pairs, names)])
    write_rows(data / "test-readings.jsonl", (chat([SAY + p["text"]], [p], name) for p, name in zip(told, names)))
    each(tell, data, "references", [(REFERENCE, voice) for voice in [*VOICES.values(), (UNSEEN, 1.0)]])


def make(data: Path, counts: dict[str, int]) -> None:
    make_tests(data, counts["test"])
    rng, names, known = random.Random(0), list(VOICES), callers()
    pairs = exchanges(home.practice, counts["questions"]) + exchanges(home.small_talk, counts["questions"] // 15)
    numbers = [text for kind in (home.digits, home.amount) for text, _ in exchanges(kind, counts["numbers"] // 2)]
    asking = [(text, rng.choice(known)) for text in [*(question for question, _ in pairs), *numbers]]
    asked = each(ask, data, "questions", asking)

    answers = [(text, name) for text in dict.fromkeys([MANNER, *(answer for _, answer in pairs)]) for name in names]
    telling = answers + [(text, rng.choice(names)) for text, _ in rng.sample(pairs, counts["readings"])]
    told = each(tell, data, "answers", [(text, VOICES[name]) for text, name in telling])
    spoken_answer = dict(zip(answers, told))

    def answered(question: dict | str, answer: str, aloud: bool) -> dict:
        butler, voice = rng.random() < 0.1, rng.choice(names) if aloud else None
        reply = [spoken_answer[text, voice] if voice else text for text in [MANNER] * butler + [answer]]
        return chat([question], reply, voice, PERSONA * butler)

    heard = [*zip(asked, (answer for _, answer in pairs))]
    answer_to = dict(pairs)
    heard += [(part, answer_to[part["text"]]) for part in told if part["text"] in answer_to]
    write_rows(data / "asr.jsonl", (chat([TRANSCRIBE, part], [part["text"]]) for part in asked + told))
    write_rows(data / "tts.jsonl", (chat([SAY + text], [part], name) for (text, name), part in zip(telling, told)))
    write_rows(data / "audio-text.jsonl", (answered(*pair, aloud=False) for pair in heard))
    write_rows(data / "audio-audio.jsonl", (answered(*pair, aloud=True) for pair in heard))
    write_rows(data / "text-in.jsonl", (answered(*pair, aloud=rng.random() < 0.3) for pair in pairs))
    labelled = zip(asked + told, [voice.partition("+")[2] for _, voice in asking] + [name for _, name in telling])
    write_rows(data / "speakers.jsonl", ({"audio": p["path"], "text": p["text"], "speaker": s} for p, s in labelled))
    words = {
        word
        for text in (PERSONA, SAY, TRANSCRIBE, MANNER, *numbers, *answer_to, *answer_to.values())
        for word in text.split()
    }
    (data / "words.txt").write_text("\n".join(sorted(words)))

    speakers = [rng.choice(names) for _ in range(counts["calls"])]
    scripts = [[(q, spoken_answer[a, name]) for q, a in rng.sample(pairs, rng.randint(2, 5))] for name in speakers]
    each(call, data, "calls", [(script, rng.choice(known)) for script in scripts])
    write_rows(data / "calls.jsonl", ({"path": f"calls/{i}.flac", "voice": name} for i, name in enumerate(speakers)))
