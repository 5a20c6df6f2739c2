"""The whole recipe, small: write dialogues, voice them, train, and score a home assistant that hears no human.

    home.py -> synth.py -> align.py -> train.py (stage one) -> train.py (stage two) -> eval.py

Each step leaves its result in the run's folder and is skipped if that is there, so a second run continues the first.
"""

import json
import math
import random
import time
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import islice, product
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np

from align import Alignment, align
from eval import evaluate
from examples import home
from generate import fuse, generate
from model import assemble, load
from support.formats import audio
from support.formats.audio import RATE, Clip
from support.formats.chat import Chat, as_message, question
from support.formats.config import ROOT, InputError, cli, read_toml
from support.formats.conversation import Conversation, parse
from support.formats.corpora import open_corpus
from support.formats.released import SMALL_DECODER
from support.formats.survey import measure
from support.formats.tables import write_rows
from support.layers.hardware import hardware
from support.scoring import scoring
from support.scoring.questions import make_item
from support.synthesis import augment, tts
from support.synthesis.workers import leave_with_parent
from support.training.recipe import Recipe
from synth import Steps, synthesise
from train import train

OUT = Path("runs/quickstart")
COUNTS = {"commands": 2000, "digits": 1400, "amounts": 600, "small_talk": 200, "noises": 100, "test": 120}
ONLY_SYNTHETIC = "\nNo human speech was given (--data, or DATA= for make), so these scores are synthetic."


def whole_turn(text: str, rng: random.Random) -> list[str]:
    return [text]


def voice(chats: list, data: Path, name: str, voices: tuple[str, ...]) -> list[list[dict]]:
    """The same chats, with the user's words as a clip. Paths start at `data`."""
    conversations = [parse({"messages": messages}, None, name) for messages in chats]
    steps = Steps(whole_turn, recognise=None, voices=voices, speed=(0.75, 1.1))
    synthesise(conversations, data / name, steps)
    lines = (data / name / "conversations.jsonl").read_bytes().splitlines()
    spoken = [json.loads(line)["messages"] for line in lines]
    for messages in spoken:
        messages[0]["content"][0]["path"] = f"{name}/{messages[0]['content'][0]['path']}"
    return spoken


def no_speech(rng: np.random.Generator) -> np.ndarray:
    noise = np.fft.irfft(augment.noise_spectrum(int(rng.uniform(0.3, 3) * RATE), rng))
    return noise * rng.choice([0, 0.003, 0.02, 0.1])


def transcripts(chats: list[list[dict]]) -> list[dict]:
    clips = [messages[0]["content"][0] for messages in chats]
    return [{"audio_filepath": clip["path"], "text": clip["text"].rstrip(".?!")} for clip in clips]


def dialogues(exchanges: list[list[dict]]) -> Iterable[dict]:
    """Mostly one request each, and some of several. Most end at the call: the reply to its result is soon learnt."""
    rng = random.Random(0)
    rng.shuffle(exchanges)
    while exchanges:
        requests = rng.choice([1] * 17 + [2, 2, 3])
        messages = [m for _ in range(requests) if exchanges for m in exchanges.pop()]
        cut = messages[-2]["role"] == "tool" and rng.random() < 0.85
        yield {"messages": messages[:-2] if cut else messages, "tools": home.TOOLS}


def make_data(data: Path, scale: float) -> None:
    counts = {name: scaled(count, scale) for name, count in COUNTS.items()}
    training, unheard = tts.split_voices()
    kinds = {"commands": home.practice, "digits": home.digits, "amounts": home.amount, "small_talk": home.small_talk}
    written = [chat for name, kind in kinds.items() for chat in home.chats(kind, counts[name])]
    spoken = iter(voice(written, data, "training", training))
    commands, digits, amounts, talk = (list(islice(spoken, counts[name])) for name in kinds)
    test = voice(home.chats(home.command, counts["test"], test=True), data, "test", unheard)
    write_rows(data / "test.jsonl", ({"messages": chat[:2], "tools": home.TOOLS} for chat in test))
    write_rows(data / "digits.jsonl", transcripts(digits))
    write_rows(data / "transcripts.jsonl", transcripts(commands + amounts + talk))

    noises, rng = [], np.random.default_rng(0)
    (data / "noise").mkdir(exist_ok=True)
    for i in range(counts["noises"]):
        audio.write(data / f"noise/{i}.flac", no_speech(rng))
        heard = home.say("user", [{"type": "audio", "path": f"noise/{i}.flac", "text": ""}])
        noises.append([heard, home.say("assistant", home.NOT_HEARD)])
    typed = home.chats(home.practice, 150) + home.chats(home.small_talk, 30)
    write_rows(data / "dialogues.jsonl", dialogues(commands + talk + digits[:100] + noises + typed))
    (data / "tools.json").write_text(json.dumps(home.TOOLS, indent=1))

    # The backbone's own replies to the text. Only their first tokens are generated, to save time.
    backbone = fuse(load(SMALL_DECODER))

    def answered(chats: list[list[dict]], tokens: int, tools: list[dict]) -> list[dict]:
        asked = [parse({"messages": messages[:1], "tools": tools}, data, "") for messages in chats]
        replies = map(as_message, generate(backbone, asked, tokens, text_view=True))
        return [{"messages": [c[0], reply], "tools": tools} for c, reply in zip(chats, replies)]

    questions = home.chats(home.general, 64)
    write_rows(data / "continuation.jsonl", answered(commands[:48] + talk[:16], 6, []))
    write_rows(data / "unseen.jsonl", answered(home.unseen(), 20, []))
    replay = answered(questions[:48], 20, []) + answered(questions[48:], 20, home.TOOLS)
    write_rows(data / "replay.jsonl", replay)


def recipe_for(kind: type, name: str, out: Path, scale: float = 1.0, usual: Path = OUT) -> Any:
    """One of recipes/, with its paths moved from `usual` to `out`, and its steps and clips multiplied by `scale`."""
    if not 0 < scale <= 100:
        raise InputError(f"--scale must be above 0 and at most 100, not {scale}")
    recipe: Any = read_toml(kind, ROOT / "recipes" / name)
    holders = recipe, recipe.model, getattr(recipe.model, "voila", None), *recipe.sources
    for holder, key in product(holders, ("path", "tools", "voices", "words")):
        if path := getattr(holder, key, None):
            setattr(holder, key, path.replace(usual.as_posix(), out.as_posix(), 1))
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


def check_parts(recipe: Alignment) -> None:
    """Fetch and try all that the later steps load, so that a broken install fails now."""
    model = assemble(recipe.model, recipe.seed).build(*hardware())
    Chat(model)
    for name in ("espeak:en-us", *tts.speakers("piper")):
        tts.speak("Hello.", name)
    scoring.recognition("Hello.", "Hello.")


def prepare(out: Path, scale: float) -> None:
    """All that comes before stage two."""
    alignment = recipe_for(Alignment, "quickstart-0.toml", out, scale)
    stage_one = recipe_for(Recipe, "quickstart-1.toml", out, scale)
    check_parts(alignment)
    keep_to_scale(out, scale)
    if not (out / "data/replay.jsonl").exists():  # the last file to be written
        print("1/5: writing dialogues and voicing them")
        make_data(out / "data", scale)
    print("2/5: aligning the projector with the decoder's words")
    # Align in a child process, so that all its memory is freed before training starts.
    with ProcessPoolExecutor(1, get_context("spawn"), leave_with_parent) as apart:
        apart.submit(align, alignment, out / "aligned").result()
    print("3/5: stage one, the projector")
    train(stage_one, out / "stage1")


def with_clips(conversations: list[Conversation], waveforms: Iterable) -> list[Conversation]:
    """The same conversations, each opening with another sound."""
    turns = (home.say("user", [{"type": "audio", "clip": Clip(sound)}]) for sound in waveforms)
    return [replace(c, messages=[turn, *c.messages[1:]]) for c, turn in zip(conversations, turns)]


def word_error_rate(wanted: list[str], heard: list[str]) -> float:
    wrong, words = np.sum([scoring.recognition(*pair)["wer"] for pair in zip(wanted, heard)], 0)
    return float(wrong / words)


def score(out: Path, human: tuple[Path, ...]) -> dict:
    model, test = load(out / "model"), list(open_corpus(out / "data/test.jsonl"))
    clips, rng = [c.parts("audio")[0]["clip"].waveform for c in test], np.random.default_rng(1)
    controls = {
        "as spoken": clips,
        "2 s of silence around": [np.pad(clip, 2 * RATE) for clip in clips],
        "a tenth of the volume": [clip / 10 for clip in clips],
        "audio shuffled (control)": clips[1:] + clips[:1],
    }
    report: dict = {"test_sentences": len(test), "tool_accuracy": {}, "human": {}, "examples": []}
    for name, waveforms in controls.items():
        scores = evaluate("tools", model, with_clips(test, waveforms))
        report["tool_accuracy"][name] = scores["accuracy"]
    noises = [question(c)[0] for c in with_clips(test[:32], (no_speech(rng) for _ in range(32)))]
    calls = sum(bool(reply.calls) for reply in generate(model, noises))
    report["calls_on_noise"] = calls / len(noises)
    unseen = open_corpus(out / "data/unseen.jsonl")
    retention = evaluate("retention", model, unseen, load(SMALL_DECODER))
    report |= {"text_kl": retention["kl"], "text_agreement": retention["agreement"]}
    for path in human:
        report["human"][str(path)] = evaluate("asr", model, open_corpus(path, "test"))
    asked = [question(conversation)[0] for conversation in test[:4]]
    for part, reply in zip((c.parts("audio")[0] for c in asked), generate(model, asked)):
        example = {"clip": str(part["clip"].source), "said": part["text"], "reply": reply.raw}
        report["examples"].append(example)
    return report


def show(report: dict, out: Path, command: str) -> None:
    count = report["test_sentences"]
    print(f"\nTool calls exactly right, on {count} synthetic sentences and voices kept out of training:")
    for name, accuracy in report["tool_accuracy"].items():
        print(f"  {accuracy:6.1%}  {name}")
    print(f"Silence or noise alone calls a tool {report['calls_on_noise']:.0%} of the time.")
    kl, agreement = report["text_kl"], report["text_agreement"]
    print(f"On unseen text prompts, KL(backbone || model) is {kl:.3f} nats a token,", end=" ")
    print(f"and the two pick the same token {agreement:.0%} of the time.")
    for path, scores in report["human"].items():
        print(f"Human speech, {path}: {scores['exact']:.1%} exact, WER {scores['wer']:.1%}")
    if not report["human"]:
        print(ONLY_SYNTHETIC)
    for example in report["examples"]:
        print("\n{clip}\n  said:  {said}\n  model: {reply}".format(**example))
    print("\nIt can be asked things like:", *home.EXAMPLES, sep="\n  ")
    print("\nNext, talk to it, or give it a recording:")
    print(f"  {command.format('serve')} {out}/model")
    print(f"  {command.format('generate')} {out}/model {report['examples'][0]['clip']}")


def main(out: Path = OUT, data: tuple[Path, ...] = (), scale: float = 1.0) -> None:
    """Train a small home assistant that you can talk to. The same command again continues.

    Args:
        out: The run's folder. The result is OUT/model, and its scores OUT/report.json.
        data: Corpora of human speech to score recognition on. They are never trained on.
        scale: Multiplies the data and the steps. 0.01 only shows that every step runs.
    """
    start = time.monotonic()
    stage_two = recipe_for(Recipe, "quickstart-2.toml", out, scale)
    check_human_speech(data)
    prepare(out, scale)
    print("4/5: stage two, the projector and the decoder")
    train(stage_two, out)
    print("5/5: scoring")
    report = score(out, data)
    (out / "report.json").write_text(json.dumps(report, indent=1))
    show(report, out, ".venv/bin/python {}.py" if ROOT.resolve() == Path.cwd() else "nanovoice {}")
    print(f"\nThis took {(time.monotonic() - start) / 60:.1f} minutes.")


if __name__ == "__main__":
    cli(main)
