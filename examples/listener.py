"""`make listener`: general English, from five hours of audiobooks and some synthetic sentences.

    audiobooks + everyday.py -> synth.py -> align.py -> train.py (stage one) -> train.py (stage two) -> eval.py

The paper's point is that what a model knows as text carries over to speech. This model is never taught an answer: it
learns to transcribe, and to react to a sentence as its backbone does to the same words typed. Then it takes a quiz.

Each step leaves its result in the run's folder and is skipped if that is there, so a second run continues the first.
"""

import gzip
import json
import math
import re
import tarfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from urllib.request import urlopen

import numpy as np
import torch
from tqdm import tqdm

import align
from align import Alignment
from eval import bootstrap, estimate, evaluate, marks
from examples import everyday, home, quiz, steps
from examples.grammar import say
from examples.steps import percent, recipe_for, scaled, with_interval
from generate import fuse
from model import SpeechModel, load
from support.formats import audio, inputs
from support.formats.config import InputError, cli, located, replacing
from support.formats.conversation import Conversation
from support.formats.corpora import Corpus, open_corpus
from support.formats.released import SMALL_DECODER, SMALL_ENCODER
from support.formats.tables import write_rows
from support.formats.tokenizer import Tokenizer
from support.scoring import backends
from support.scoring.calls import VOICE
from support.scoring.questions import as_text
from support.synthesis import tts
from support.training import heard
from support.training.recipe import Recipe
from train import train

OUT = Path("runs/listener")
MINI_LIBRISPEECH = "https://www.openslr.org/resources/31"
WORDS = 5000
COUNTS = {"statements": 5500, "questions": 1500, "more_statements": 1000, "more_questions": 900, "noises": 60}
COUNTS |= {"replay": 100, "quiz": len(quiz.QUIZ)}
SPEED = 0.95, 1.4
QUIZ_TOKENS, DEV_CLIPS = 32, 250
CURVE_STEPS, CURVE_WIDTH = 500, 1024  # small projectors, so that the curve of WER against hours is quick
FRAMES_AN_HOUR = 50 * 3600


def unpack(stream: Any, folder: Path) -> None:
    """Only plain files, and only inside `folder`."""
    with tarfile.open(fileobj=stream, mode="r|") as archive:
        for member in archive:
            if member.isfile() and re.fullmatch(r"LibriSpeech(/\w[\w.-]*)+", member.name):
                file: Any = archive.extractfile(member)
                (folder / member.name).parent.mkdir(parents=True, exist_ok=True)
                (folder / member.name).write_bytes(file.read())
    stream.read()  # gzip's checksum is at the very end


def download(part: str, folder: Path, address: str = MINI_LIBRISPEECH) -> Path:
    """Unpack one part of mini LibriSpeech as it arrives."""
    if not (folder / part).exists():
        url = f"{address}/{part}.tar.gz"
        try:
            with (
                replacing(folder / part) as scratch,
                urlopen(url, timeout=60) as response,
                tqdm.wrapattr(response, "read", response.length, desc=part) as counted,
                gzip.open(counted) as stream,
            ):
                unpack(stream, scratch)
        except (OSError, EOFError, tarfile.TarError) as error:
            raise InputError(f"could not download {url}: {error}. Try again, or give a corpus as DATA=") from None
    return folder / part / "LibriSpeech" / part


def keep_to_corpus(out: Path, corpus: Corpus) -> None:
    """The run trains on its own copy of the corpus, so it would not notice that it was given another."""
    record, digest = out / "corpus.txt", inputs.corpus_digest(corpus)
    if record.exists() and (out / "data/human.jsonl").exists() and record.read_text() != digest:
        raise InputError(f"{out} was begun on other --data; give that again, or choose another --out")
    record.write_text(digest)


def human_transcripts(corpus: Corpus, data: Path, tokenizer: Tokenizer, scale: float) -> list[dict]:
    """LibriSpeech is written in one case. "ENGLAND" and "england" are several tokens, and "England" is one."""
    rows = []
    (data / "human").mkdir(parents=True, exist_ok=True)
    for i in tqdm(range(scaled(len(corpus), min(scale, 1))), "copying", mininterval=1):
        conversation = corpus[i]
        match conversation.parts("audio"):
            case [{"clip": clip, "text": str(text)}]:
                with located(conversation.where):
                    audio.write(data / f"human/{i}.flac", clip.waveform)
            case _:
                raise InputError(f"{conversation.where}: a row needs one clip, and its transcript")
        if text.isupper() or text.islower():
            text = everyday.usual_case(text, tokenizer)
        rows.append({"audio_filepath": f"human/{i}.flac", "text": text[:1].upper() + text[1:]})
    return rows


def make_data(corpus: Corpus, data: Path, scale: float) -> None:
    counts = {name: scaled(count, scale) for name, count in COUNTS.items()}
    backbone = fuse(load(SMALL_DECODER))
    words = everyday.common_words(backbone, WORDS)
    write_rows(data / "human.jsonl", human_transcripts(corpus, data, backbone.tokenizer, scale))

    def voiced(name: str, grammars: list[str]) -> list[list[dict]]:
        texts = everyday.sentences(grammars, words, counts[name], seed=name)
        return steps.voice([[say("user", text)] for text in texts], data, name, tts.split_voices()[0], SPEED)

    noises = steps.noises(data, counts["noises"], "")
    spoken = voiced("statements", everyday.STATEMENTS) + voiced("questions", everyday.QUESTIONS)
    write_rows(data / "synthetic.jsonl", steps.transcripts(spoken + noises))
    # The decoder practises on clips that the projector was not aligned on, and so learns how it errs.
    statements = voiced("more_statements", everyday.STATEMENTS)
    questions = voiced("more_questions", everyday.QUESTIONS)
    write_rows(data / "transcripts.jsonl", steps.transcripts(statements + questions[::3] + noises))
    write_rows(data / "continuation.jsonl", steps.answered(backbone, questions, data, 14))
    write_rows(data / "unseen.jsonl", steps.answered(backbone, home.unseen(), data, 20))
    steps.voice([[say("user", text)] for text in quiz.QUIZ][: counts["quiz"]], data, "quiz", (VOICE,), (1, 1))
    write_rows(data / "replay.jsonl", steps.answered(backbone, home.chats(home.general, counts["replay"]), data, 32))


def sample(dev: Path) -> list[Conversation]:
    """At most DEV_CLIPS, spread over all the speakers."""
    corpus = open_corpus(dev, "test")
    return [corpus[i] for i in range(0, len(corpus), math.ceil(len(corpus) / DEV_CLIPS))]


def sized(recipe: Alignment) -> Alignment:
    """The recipe, changed to hear each clip about once, whatever the size of the corpus."""
    sources = [replace(source, weight=float(len(source.open()))) for source in recipe.sources]
    return replace(recipe, sources=sources, clips=int(sum(source.weight for source in sources)))


def wer_by_hours(recipe: Alignment, out: Path, dev: Path, scale: float) -> list[dict]:
    """Align on an eighth, a quarter, a half and all of the human speech, and score each projector with no decoder."""
    model = align.new_model(recipe)
    folder = heard.open_folder(out / "aligned", recipe, inputs.record(recipe))  # the main run will find the frames
    human = [clip for clip in align.listen(model, recipe, folder) if clip.source == 0]
    parts = [conversation.parts("audio")[0] for conversation in sample(dev)]
    frames = [torch.cat(model.encoder([model.waveform(part["clip"])])) for part in parts]
    small = replace(recipe, model=replace(recipe.model, projector_width=CURVE_WIDTH), batch_size=16)
    curve = []
    for share in (1 / 8, 1 / 4, 1 / 2, 1) if human else ():
        clips, model = human[: scaled(len(human), share)], align.new_model(small)
        align.fit(model, clips, replace(small, steps=scaled(CURVE_STEPS, scale * share**0.5)))
        errors = steps.word_errors([part["text"] for part in parts], align.nearest_words(model, frames))
        hours = sum(len(clip.frames) for clip in clips) / FRAMES_AN_HOUR
        curve.append({"hours": hours, "wer": with_interval(errors)})
    return curve


def take_quiz(model: SpeechModel, backbone: SpeechModel, data: Path) -> dict:
    spoken = list(open_corpus(data / "quiz"))
    typed = [as_text(conversation) for conversation in spoken]
    questions = [conversation.parts("audio")[0]["text"] for conversation in spoken]
    ask_model, ask_backbone = (partial(backends.local, m, QUIZ_TOKENS, False) for m in (model, backbone))
    replies: dict = {
        "the backbone, typed": ask_backbone(typed),
        "Whisper, then the backbone": backends.cascade(backends.whisper(SMALL_ENCODER, "en"), ask_backbone, spoken),
        "the listener, typed": ask_model(typed),
        "the listener, spoken": ask_model(spoken),
    }
    draws = {}
    for name, said in replies.items():
        right = [[quiz.is_right(asked, reply.content), 1] for asked, reply in zip(questions, said)]
        draws[name] = bootstrap("accuracy", np.array([right]))
    return {
        "accuracy": {name: estimate(scores) for name, scores in draws.items()},
        "speech_gap": estimate(draws["the listener, spoken"] - draws["the backbone, typed"]),
        "replies": {asked: reply.content for asked, reply in zip(questions, replies["the listener, spoken"])},
    }


def score(out: Path, dev: Path | None) -> dict:
    model, backbone = load(out / "model"), load(SMALL_DECODER)
    retention = evaluate("retention", model, open_corpus(out / "data/unseen.jsonl"), backbone)
    model, backbone = fuse(model), fuse(backbone)
    found: dict = {"text_kl": retention["kl"], "quiz": take_quiz(model, backbone, out / "data")}
    if dev:
        found["wer"] = with_interval(marks("asr", model, sample(dev))["wer"])
        curves = json.loads((out / "hours.json").read_bytes()) if (out / "hours.json").exists() else {}
        found["wer_by_hours"] = curves.get(str(dev), [])  # it can be measured only while the frames are on disk
    return found


def show(report: dict, out: Path) -> None:
    print(f"\nRight answers to {len(report['quiz']['replies'])} questions, with 95% intervals:")
    for name, figure in report["quiz"]["accuracy"].items():
        print(f"  {name:28}{percent(figure)}")
    print(f"  {'the speech gap':28}{percent(report['quiz']['speech_gap'])}")
    print(f"On unseen text prompts, KL(backbone || model) is {report['text_kl']:.3f} nats a token.")
    if "wer" in report:
        print(f"WER on human speech: {percent(report['wer'])}")
        for point in report["wer_by_hours"]:
            print(f"  a projector alone, from {point['hours']:.1f} hours of it: {percent(point['wer'])}")
    else:
        print("No human speech was given to score on (--dev, or DEV= for make).")
    print(f"\nNext, talk to it:\n  {steps.command_line('serve')} {out}/model")


def main(out: Path = OUT, data: Path | None = None, dev: Path | None = None, scale: float = 1.0) -> None:
    """Train a small model that hears general English. The same command again continues.

    Args:
        out: The run's folder. The result is OUT/model, and its scores OUT/report.json.
        data: Transcribed human speech to train on. By default mini LibriSpeech is downloaded, which is 460 MB.
        dev: Other speakers to score on. With no --data, it is mini LibriSpeech's own dev set.
        scale: Multiplies the data and the steps. 0.005 only shows that every step runs.
    """
    start = time.monotonic()
    alignment = recipe_for(Alignment, "listener-0.toml", out, scale)
    stage_one, stage_two = (recipe_for(Recipe, f"listener-{n}.toml", out, scale) for n in (1, 2))
    if not data:
        data, dev = download("train-clean-5", out), dev or download("dev-clean-2", out)
    steps.check_human_speech((dev,) if dev else ())
    corpus = open_corpus(data, "train")
    steps.check_parts(alignment)
    backends.whisper(SMALL_ENCODER, "en")
    steps.keep_to_scale(out, scale)
    keep_to_corpus(out, corpus)
    if not (out / "data/replay.jsonl").exists():  # the last file to be written
        print("1/5: copying the human speech, and voicing everyday sentences")
        make_data(corpus, out / "data", scale)
    print("2/5: aligning the projector with the decoder's words")
    alignment = sized(alignment)
    if dev and not (out / "aligned").exists() and not (out / "hours.json").exists():
        with replacing(out / "hours.json") as scratch:
            scratch.write_text(json.dumps({str(dev): wer_by_hours(alignment, out, dev, scale)}))
    steps.align_apart(alignment, out / "aligned")
    print("3/5: stage one, the projector")
    train(stage_one, out / "stage1")
    print("4/5: stage two, the projector and the decoder")
    train(stage_two, out)
    print("5/5: scoring")
    report = score(out, dev)
    (out / "report.json").write_text(json.dumps(report, indent=1))
    show(report, out)
    print(f"\nThis took {(time.monotonic() - start) / 60:.1f} minutes.")


if __name__ == "__main__":
    cli(main)
