"""The steps that the examples share: voicing chats, the backbone's replies, recipes at a scale, and early checks."""

import json
import math
import random
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import product
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np

from align import Alignment, align
from eval import bootstrap, estimate
from examples.grammar import say
from generate import generate
from model import SpeechModel, assemble
from support.formats import audio
from support.formats.audio import RATE, Clip
from support.formats.chat import Chat, as_message
from support.formats.config import ROOT, InputError, read_toml
from support.formats.conversation import TRANSCRIBE, Conversation, parse
from support.formats.corpora import open_corpus
from support.formats.survey import measure
from support.layers.hardware import hardware
from support.scoring import scoring
from support.scoring.questions import make_item
from support.synthesis import augment, tts
from support.synthesis.workers import leave_with_parent
from synth import Steps, synthesise

Messages = list[dict]
ONLY_SYNTHETIC = "\nNo human speech was given (--data, or DATA= for make), so these scores are synthetic."
CALL_TOKENS = 96  # room for any call of the examples' tools


def whole_turn(text: str, rng: random.Random) -> list[str]:
    return [text]


def voice(
    chats: list[Messages],
    data: Path,
    name: str,
    voices: tuple[str, ...],
    speed: tuple[float, float],
    speak: Callable = tts.speak,
) -> list[Messages]:
    """The same chats, with the user's first words as a clip. Paths start at `data`."""
    conversations = [parse({"messages": messages[:1]}, None, name) for messages in chats]
    hooks = Steps(whole_turn, speak=speak, recognise=None, voices=voices, speed=speed)
    if synthesise(conversations, data / name, hooks).rejected:
        raise InputError(f"some sentences could not be voiced: see {data / name}/rejected.jsonl")
    lines = (data / name / "conversations.jsonl").read_bytes().splitlines()
    turns = [json.loads(line)["messages"][0] for line in lines]
    for turn in turns:
        turn["content"][0]["path"] = f"{name}/{turn['content'][0]['path']}"
    return [[turn, *messages[1:]] for turn, messages in zip(turns, chats)]


def no_speech(rng: np.random.Generator) -> np.ndarray:
    """Silence, or anything from a hiss to a rumble. One time in three, mains hum or a beep is in it."""
    sound = np.fft.irfft(augment.noise_spectrum(int(rng.uniform(0.3, 3) * RATE), rng))
    if rng.random() < 1 / 3:
        hertz = rng.choice([50, 60, 100, 120, rng.uniform(200, 2000)])
        sound = sound * rng.choice([0, 0.1]) + np.sin(2 * np.pi * hertz * np.arange(len(sound)) / RATE)
    return sound * rng.choice([0, 0.003, 0.02, 0.1])


def noises(data: Path, count: int, reply: str) -> list[Messages]:
    rng, paths = np.random.default_rng(0), [f"noise/{i}.flac" for i in range(count)]
    (data / "noise").mkdir(parents=True, exist_ok=True)
    for path in paths:
        audio.write(data / path, no_speech(rng))
    return [[say("user", [{"type": "audio", "path": path, "text": ""}]), say("assistant", reply)] for path in paths]


def transcripts(chats: list[Messages]) -> Iterator[dict]:
    """Rows that ask what each chat's clip says. Of noise, the answer is nothing."""
    for messages in chats:
        [clip] = messages[0]["content"]
        asked = say("user", [{"type": "text", "text": TRANSCRIBE}, clip])
        yield {"messages": [asked, say("assistant", clip["text"].rstrip(".?!"))]}


def answered(backbone: SpeechModel, chats: list[Messages], data: Path, tokens: int) -> list[dict]:
    """Rows with the backbone's own reply to each first turn, read as text. To save time, it stops after `tokens`."""
    asked = [parse({"messages": messages[:1]}, data, "") for messages in chats]
    replies = map(as_message, generate(backbone, asked, tokens, text_view=True))
    return [{"messages": [messages[0], reply]} for messages, reply in zip(chats, replies)]


def recipe_for(kind: type, name: str, out: Path, scale: float = 1.0) -> Any:
    """recipes/EXAMPLE-N.toml, with runs/EXAMPLE moved to `out`, and its steps and clips multiplied by `scale`."""
    if not 0 < scale <= 100:
        raise InputError(f"--scale must be above 0 and at most 100, not {scale}")
    recipe: Any = read_toml(kind, ROOT / "recipes" / name)
    usual = "runs/" + name.partition("-")[0]
    holders = recipe, recipe.model, getattr(recipe.model, "voila", None), *recipe.sources
    for holder, key in product(holders, ("path", "tools", "voices", "words")):
        if path := getattr(holder, key, None):
            setattr(holder, key, path.replace(usual, out.as_posix(), 1))
    sizes = [key for key in ("steps", "clips") if hasattr(recipe, key)]
    return replace(recipe, **{key: scaled(getattr(recipe, key), scale) for key in sizes})


def scaled(count: int, scale: float) -> int:
    return math.ceil(count * scale)


def keep_to_scale(out: Path, scale: float) -> None:
    """Finished steps are skipped, so a run must not continue on the data of a smaller one."""
    record = out / "scale.txt"
    if record.exists() and float(record.read_text()) != scale:
        raise InputError(f"{out} was begun with --scale {record.read_text()}; give that again, or choose another --out")
    out.mkdir(parents=True, exist_ok=True)
    record.write_text(str(scale))


def check_human_speech(corpora: tuple[Path, ...]) -> None:
    """A missing clip or transcript should not wait for the scoring to be noticed."""
    for path in corpora:
        for conversation in open_corpus(path, "test"):
            measure(conversation)
            if error := make_item("asr", conversation, {}).error:
                raise InputError(error)


def check_clips(corpora: tuple[Path, ...]) -> None:
    for path in corpora:
        for conversation in open_corpus(path, "test"):
            if not measure(conversation)["clips"]:
                raise InputError(f"{conversation.where}: there is no clip")


def check_parts(recipe: Alignment) -> None:
    """Fetch and try all that the later steps load, so that a broken install fails now."""
    model = assemble(recipe.model, recipe.seed).build(*hardware())
    Chat(model)
    for name in ("espeak:en-us", *tts.speakers("piper")):
        tts.speak("Hello.", name)
    scoring.recognition("Hello.", "Hello.")


def align_apart(recipe: Alignment, out: Path) -> None:
    """In a child process, so that all its memory is freed before training starts."""
    with ProcessPoolExecutor(1, get_context("spawn"), leave_with_parent) as apart:
        apart.submit(align, recipe, out).result()


def word_errors(wanted: list[str], heard: list[str]) -> np.ndarray:
    """(N, 2): each row's wrong words, and its words."""
    return np.array([scoring.recognition(*pair)["wer"] for pair in zip(wanted, heard)])


def word_error_rate(wanted: list[str], heard: list[str]) -> float:
    wrong, words = word_errors(wanted, heard).sum(0)
    return float(wrong / words)


def clips_of(corpus: Path) -> Iterator[Clip]:
    return (part["clip"] for conversation in open_corpus(corpus, "test") for part in conversation.parts("audio"))


def calls_on(model: SpeechModel, clips: Iterable[Clip]) -> dict:
    """How often the model calls one of its tools, when a clip is all that it is told."""
    turns = (say("user", [{"type": "audio", "clip": clip}]) for clip in clips)
    replies = generate(model, (Conversation([turn], model.config["tools"]) for turn in turns), CALL_TOKENS)
    return with_interval(np.array([[bool(reply.calls), 1] for reply in replies]))


def with_interval(table: np.ndarray) -> dict:
    """(N, 2) marks -> their rate, and its 95% interval."""
    return estimate(bootstrap("rate", table[None]))


def percent(figure: dict) -> str:
    return "{:.1%} ({:.1%} to {:.1%})".format(figure["value"], *figure["interval"])


def command_line(name: str) -> str:
    """How to run one of the scripts from here: in a clone, or after an install."""
    return f".venv/bin/python {name}.py" if ROOT.resolve() == Path.cwd() else f"nanovoice {name}"
