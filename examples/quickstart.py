"""The whole recipe, small: write dialogues, voice them, train, and score a home assistant that hears no human.

    home.py, wordings.py -> synth.py -> align.py -> train.py (stage one) -> train.py (stage two) -> eval.py

Each step leaves its result in the run's folder and is skipped if that is there, so a second run continues the first.
"""

import json
import random
import re
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from align import Alignment
from eval import evaluate, marks
from examples import accents, everyday, home, steps, wordings
from examples.grammar import call, say
from examples.steps import Messages, percent, recipe_for, scaled, with_interval
from generate import fuse, generate
from model import SpeechModel, load
from support.formats.audio import RATE, Clip
from support.formats.chat import question
from support.formats.config import ROOT, cli
from support.formats.conversation import Conversation
from support.formats.corpora import open_corpus
from support.formats.released import SMALL_DECODER
from support.formats.tables import write_rows
from support.synthesis import spoken, tts
from support.training.recipe import Recipe
from train import train

OUT = Path("runs/quickstart")
SPOKEN = {"request": 1500, "practice": 650, "near_miss": 1250, "outside": 380, "unclear": 220, "small_talk": 220}
SPOKEN |= {"amount": 800, "value": 500}
TYPED = {"typed_request": 1200, "practice": 450, "switch": 150, "near_miss": 1400}
TYPED |= {"typed_unclear": 50, "small_talk": 200}
COUNTS = {"digits": 1500, "noises": 90, "questions": 130, "test": 120}
SPEED = 0.8, 1.2
MIN_READINGS = 8  # of a word, for it to be learnt by ear
MAX_WORDS = 50  # a dialogue in which the user has said more ends there, so that it fits in a pack


def as_typed(messages: Messages, rng: random.Random) -> Messages:
    """People type numbers in words as well, and often no capitals or full stop."""
    text = messages[0]["content"]
    text = spoken.spell(text).replace("-", " ") if rng.random() < 0.4 else text
    text = text[0].lower() + text[1:-1] if rng.random() < 0.3 else text
    return [say("user", text), *messages[1:]]


def hide_rare_words(chats: list[Messages]) -> None:
    """Transcribe every word that is too rare to learn as "something".

    The projector then knows when it does not know a word. Otherwise it would hear the nearest that it does know.
    """
    clips = [messages[0]["content"][0] for messages in chats]
    word = re.compile(r"[A-Za-z']+")
    readings = Counter(found.lower() for clip in clips for found in word.findall(clip["text"]))
    for clip in clips:
        clip["text"] = word.sub(lambda w: w[0] if readings[w[0].lower()] >= MIN_READINGS else "something", clip["text"])


def dialogues(exchanges: list[Messages]) -> Iterator[dict]:
    """Mostly one request each, and some of several. Most end at the call: the reply to its result is soon learnt."""
    rng = random.Random(0)
    exchanges = rng.sample(exchanges, len(exchanges))
    while exchanges:
        messages, words = [], 0
        for _ in range(rng.choice([1] * 45 + [2, 2, 3, 4, 6])):
            if exchanges and words < MAX_WORDS:
                messages += (latest := exchanges.pop())
                asked = latest[0]["content"]
                words += len((asked if isinstance(asked, str) else asked[0]["text"]).split())
        cut = messages[-2]["role"] == "tool" and rng.random() < 0.9
        yield {"messages": messages[:-2] if cut else messages, "tools": home.TOOLS}


def make_tests(data: Path, scale: float) -> None:
    """In voices that training never has: plain commands, and wordings that no grammar of ours can produce."""
    rows = [*map(json.loads, (ROOT / "recipes/home-wordings.jsonl").read_bytes().splitlines())]
    tests: dict[str, list[Messages]] = {"wordings": [], "near-misses": []}
    for row in rows:
        due = call(**row["call"]) if row["call"] else say("assistant", wordings.NOTED)
        tests["wordings" if row["call"] else "near-misses"].append([say("user", row["text"]), due])
    tests["test"] = home.chats(home.command, COUNTS["test"], test=True)
    for name, chats in tests.items():
        chats = steps.voice(chats[: scaled(len(chats), scale)], data, name, tts.split_voices()[1], (0.75, 1.1))
        write_rows(data / f"{name}.jsonl", ({"messages": chat[:2], "tools": home.TOOLS} for chat in chats))


def make_data(data: Path, scale: float) -> None:
    backbone, rng = fuse(load(SMALL_DECODER)), random.Random(0)
    words = everyday.common_words(backbone, wordings.WORDS)
    kinds = wordings.kinds(words) | {kind.__name__: kind for kind in (home.practice, home.small_talk, home.amount)}

    def draw(counts: dict[str, int], seed: str) -> list[Messages]:
        drawn = (home.chats(kinds[name], scaled(count, scale), seed=seed + name) for name, count in counts.items())
        return [chat for chats in drawn for chat in chats]

    make_tests(data, scale)
    said = steps.voice(draw(SPOKEN, "spoken"), data, "training", tts.split_voices()[0], SPEED)
    hide_rare_words(said)
    digits = home.chats(home.digits, scaled(COUNTS["digits"], scale))
    digits = steps.voice(digits, data, "digits", accents.voices(), (0.65, 1.35), accents.speak)
    noises = steps.noises(data, scaled(COUNTS["noises"], scale), home.NOT_HEARD)
    write_rows(data / "digits.jsonl", steps.transcripts(digits + noises))
    write_rows(data / "transcripts.jsonl", steps.transcripts(said))

    # What is typed and has nothing to do with the home gets the backbone's own answer.
    count = scaled(COUNTS["questions"], scale)
    asked = home.chats(home.general, count)
    asked += [[say("user", text)] for text in everyday.sentences(everyday.QUESTIONS, words, count)]
    replay = steps.answered(backbone, [as_typed(chat, rng) for chat in asked], data, 12)
    typed = [as_typed(chat, rng) for chat in draw(TYPED, "typed")] + [row["messages"] for row in replay]
    answerable = [chat for chat in said if len(chat) > 1]
    write_rows(data / "dialogues.jsonl", dialogues(answerable + digits[: len(noises)] + noises + typed))
    (data / "tools.json").write_text(json.dumps(home.TOOLS, indent=1))
    write_rows(data / "continuation.jsonl", steps.answered(backbone, rng.sample(said, count // 2 + 1), data, 6))
    write_rows(data / "unseen.jsonl", steps.answered(backbone, home.unseen(), data, 20))
    write_rows(data / "replay.jsonl", (row | {"tools": rng.choice([[], home.TOOLS])} for row in replay))


def prepare(out: Path, scale: float) -> None:
    """All that comes before stage two."""
    alignment = recipe_for(Alignment, "quickstart-0.toml", out, scale)
    stage_one = recipe_for(Recipe, "quickstart-1.toml", out, scale)
    steps.check_parts(alignment)
    steps.keep_to_scale(out, scale)
    if not (out / "data/replay.jsonl").exists():  # the last file to be written
        print("1/5: writing dialogues and voicing them")
        make_data(out / "data", scale)
    print("2/5: aligning the projector with the decoder's words")
    steps.align_apart(alignment, out / "aligned")
    print("3/5: stage one, the projector")
    train(stage_one, out / "stage1")


def with_clips(conversations: list[Conversation], waveforms: Iterable) -> list[Conversation]:
    """The same conversations, each opening with another sound."""
    turns = (say("user", [{"type": "audio", "clip": Clip(sound)}]) for sound in waveforms)
    return [replace(c, messages=[turn, *c.messages[1:]]) for c, turn in zip(conversations, turns)]


def score_commands(model: SpeechModel, data: Path) -> dict:
    test = list(open_corpus(data / "test.jsonl"))
    clips = [c.parts("audio")[0]["clip"].waveform for c in test]
    controls = {
        "as spoken": clips,
        "2 s of silence around": [np.pad(clip, 2 * RATE) for clip in clips],
        "a tenth of the volume": [clip / 10 for clip in clips],
        "audio shuffled (control)": clips[1:] + clips[:1],
    }
    report: dict = {"test_sentences": len(test), "tool_accuracy": {}, "examples": []}
    for name, waveforms in controls.items():
        report["tool_accuracy"][name] = evaluate("tools", model, with_clips(test, waveforms))["accuracy"]
    report["unseen_wordings"] = with_interval(marks("tools", model, open_corpus(data / "wordings.jsonl"))["accuracy"])
    asked = [question(conversation)[0] for conversation in test[:4]]
    for part, reply in zip((c.parts("audio")[0] for c in asked), generate(model, asked)):
        report["examples"].append({"clip": str(part["clip"].source), "said": part["text"], "reply": reply.raw})
    return report


def score(out: Path, human: tuple[Path, ...], other: tuple[Path, ...]) -> dict:
    model, data, rng = load(out / "model"), out / "data", np.random.default_rng(1)
    retention = evaluate("retention", model, open_corpus(data / "unseen.jsonl"), load(SMALL_DECODER))
    model = fuse(model)
    report = score_commands(model, data)
    report["calls_on_noise"] = steps.calls_on(model, [Clip(steps.no_speech(rng)) for _ in range(32)])["value"]
    report["calls_on_near_misses"] = steps.calls_on(model, steps.clips_of(data / "near-misses.jsonl"))
    report["calls_on_other_speech"] = {str(path): steps.calls_on(model, steps.clips_of(path)) for path in other}
    report["human"] = {str(path): evaluate("asr", model, open_corpus(path, "test")) for path in human}
    return report | {"text_kl": retention["kl"], "text_agreement": retention["agreement"]}


def show(report: dict, out: Path) -> None:
    count = report["test_sentences"]
    print(f"\nTool calls exactly right, on {count} synthetic sentences and voices kept out of training:")
    for name, accuracy in report["tool_accuracy"].items():
        print(f"  {accuracy:6.1%}  {name}")
    print(f"On wordings from outside its grammar: {percent(report['unseen_wordings'])}")
    print(f"\nIt calls a tool that it should not, on\n  silence or noise: {report['calls_on_noise']:.1%}")
    print(f"  near misses in unseen wordings: {percent(report['calls_on_near_misses'])}")
    for path, figure in report["calls_on_other_speech"].items():
        print(f"  {path}: {percent(figure)}")
    kl, agreement = report["text_kl"], report["text_agreement"]
    print(f"\nOn unseen text prompts, KL(backbone || model) is {kl:.3f} nats a token,", end=" ")
    print(f"and the two pick the same token {agreement:.0%} of the time.")
    for path, scores in report["human"].items():
        print(f"Human speech, {path}: {scores['exact']:.1%} exact, WER {scores['wer']:.1%}")
    if not (report["human"] or report["calls_on_other_speech"]):
        print(steps.ONLY_SYNTHETIC)
    for example in report["examples"]:
        print("\n{clip}\n  said:  {said}\n  model: {reply}".format(**example))
    print("\nIt can be asked things like:", *home.EXAMPLES, sep="\n  ")
    print("\nNext, talk to it, or give it a recording:")
    print(f"  {steps.command_line('serve')} {out}/model")
    print(f"  {steps.command_line('generate')} {out}/model {report['examples'][0]['clip']}")


def main(out: Path = OUT, data: tuple[Path, ...] = (), other: tuple[Path, ...] = (), scale: float = 1.0) -> None:
    """Train a small home assistant that you can talk to. The same command again continues.

    Args:
        out: The run's folder. The result is OUT/model, and its scores OUT/report.json.
        data: Corpora of human speech to score recognition on. They are never trained on.
        other: Corpora of human speech that is no command, to count false calls on. They need no transcripts.
        scale: Multiplies the data and the steps. 0.01 only shows that every step runs.
    """
    start = time.monotonic()
    stage_two = recipe_for(Recipe, "quickstart-2.toml", out, scale)
    steps.check_human_speech(data)
    steps.check_clips(other)
    prepare(out, scale)
    print("4/5: stage two, the decoder")
    train(stage_two, out)
    print("5/5: scoring")
    report = score(out, data, other)
    (out / "report.json").write_text(json.dumps(report, indent=1))
    show(report, out)
    print(f"\nThis took {(time.monotonic() - start) / 60:.1f} minutes.")


if __name__ == "__main__":
    cli(main)
