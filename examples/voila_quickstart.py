"""`make voila`: the second paper, small, from sentences to scores.

    voila_data.py -> voila/speaker.py -> voila/encode.py -> voila_tasks.py -> train.py -> voila/eval.py

Each step leaves its result in the run's folder and is skipped if that is there, so a second run continues the first.
"""

import json
import random
import time
from dataclasses import replace
from itertools import cycle
from pathlib import Path

import numpy as np
import torch

from examples import home, steps, voila_data, voila_tasks
from examples.steps import recipe_for, scaled
from support.formats import audio
from support.formats.config import InputError, cli
from support.formats.conversation import Conversation
from support.formats.corpora import open_corpus
from support.formats.released import SMALL_ENCODER
from support.scoring import scoring
from support.scoring.backends import Recogniser, whisper
from support.synthesis import spoken
from support.synthesis.workers import on_threads
from train import train
from voila import codec
from voila import eval as voila_eval
from voila.duplex import Call
from voila.encode import CorpusEncoder, speak_timed
from voila.speak import VoilaPipeline, request
from voila.speaker import STEPS, Library
from voila.train import VoilaRecipe

OUT, CALLS = Path("runs/voila"), 50


def references(data: Path) -> dict[str, Path]:
    """Ten seconds of each named voice, and of each unseen one."""
    rows = voila_tasks.read_rows(data / "references.jsonl")
    return {row["voice"]: data / voila_data.reply_of(row)["path"] for row in rows}


def prepare(out: Path, encoder: CorpusEncoder, scale: float) -> None:
    data, library = out / "data", Library(out / "voices")
    if not (data / "words.txt").exists():  # the last file to be written
        print("1/5: voicing callers and the assistant")
        counts = {name: scaled(count, scale) for name, count in voila_data.COUNTS.items()}
        voila_data.make(data, counts)
    if not (data / "tapes.jsonl").exists():
        raise InputError(f"{out} holds the data of another recipe; choose another --out")
    if not (library.folder / "encoder.safetensors").exists():
        print("2/5: learning to tell speakers apart")
        library.train(data / "speakers.jsonl", scaled(STEPS, scale))
    clips = references(data)
    for name in voila_data.NAMES:
        if name not in library.names():
            library.add(name, clips[name])
    print("3/5: turning sound into codes, and those into tasks")
    for name in "tts.jsonl", "tapes.jsonl", "numbers.jsonl":
        if not (data / "encoded" / name).exists():
            encoder.write(data / name, data / "encoded" / name)
    if not (data / "codes/calls.jsonl").exists():  # again the last
        voila_tasks.make(data, library)


def in_copied_voices(pipeline: VoilaPipeline, data: Path, split: str) -> list[Conversation]:
    """Readings by unseen speakers, each of whom the model knows only by the vector of a reference."""
    clips = references(data)
    vectors = {name: list(pipeline.voice(str(clips[name]))) for name in voila_data.unseen_voices()}
    rows = open_corpus(data / f"{split}-copies.jsonl")
    return [replace(row, row={"voice": vectors[(row.row or {})["voice"]]}) for row in rows]


def personas(pipeline: VoilaPipeline, questions: list[Conversation]) -> list[dict]:
    """In a call, does the answer open in the manner of its persona, and of no other?"""

    def one_call(asked: tuple[Conversation, str]) -> dict:
        row, persona = asked
        speech = voila_eval.in_a_call(pipeline, row.parts("audio")[0]["clip"], pipeline.voice(None), persona)
        shown = "".join(who for who, manner in voila_data.PERSONAS.items() if speech.text.strip().startswith(manner))
        followed = bool(speech.text) and shown == persona
        return {"wanted": persona, "got": speech.text, "marks": {"followed": [followed, 1]}}

    return list(on_threads(one_call, zip(questions, cycle([*voila_data.PERSONAS, ""]))))


def recorded_call(pipeline: VoilaPipeline) -> np.ndarray:
    """(N, 2): one call of the turn-taking trials, to listen to."""
    call = Call(pipeline.chat, pipeline.codec, pipeline.voice(None))
    caller = voila_eval.Caller(call, "espeak:en-us+f3", random.Random(0))
    voila_eval.converse(caller, [spoken.spell(home.EXAMPLES[i % 4]) for i in range(5)])
    caller.wait(3)
    frames = map(call.sound, caller.outputs)
    own = np.concatenate([np.pad(frame, (0, codec.FRAME - len(frame))) for frame in frames])
    user = np.concatenate(caller.sent)
    return np.stack([own[: len(user)], user], 1)


def write_samples(pipeline: VoilaPipeline, out: Path) -> None:
    """An answer in each voice, and a call with the model on the left and a caller on the right."""
    names = pipeline.model.library.names()
    requests = cycle(request(spoken.spell(text)) for text in home.EXAMPLES)
    asked = zip(requests, map(pipeline.voice, names))
    for name, speech in zip(names, pipeline.reply(asked)):
        audio.write(out / f"samples/{name}.flac", speech.waveform, codec.RATE)
    audio.write(out / "samples/call.flac", recorded_call(pipeline), codec.RATE)


def score(out: Path, split: str, human: tuple[Path, ...], recognise: Recogniser, scale: float) -> dict:
    torch.manual_seed(0)
    pipeline, data = VoilaPipeline(out / "model"), out / "data"
    corpora = (open_corpus(data / f"{split}-{name}.jsonl") for name in ("questions", "piper", "readings"))
    questions, piper, readings = map(list, corpora)
    every_answer = [answer for _, answer in voila_data.exchanges(home.practice, scaled(5000, scale))]
    (out / "samples").mkdir(exist_ok=True)
    write_samples(pipeline, out)
    records = {
        "asr": voila_eval.recognition(pipeline, questions),
        "tts": voila_eval.synthesis(pipeline, readings, recognise),
        "unseen_voices": voila_eval.synthesis(pipeline, in_copied_voices(pipeline, data, split), recognise),
        "answers": voila_eval.answers(pipeline, questions, recognise, every_answer),
        "answers_to_piper": voila_eval.answers(pipeline, piper, recognise, every_answer),
        "personas": personas(pipeline, questions[::2]),
        "turns": voila_eval.turns(pipeline, questions, scaled(CALLS, scale), voila_data.held_out_callers(split)),
    }
    for path in human:
        records[str(path)] = voila_eval.recognition(pipeline, list(open_corpus(path, "test")))
    return records


def main(out: Path = OUT, data: tuple[Path, ...] = (), scale: float = 1.0, dev: bool = False) -> None:
    """Train a small Voila model that listens while it speaks. The same command again continues.

    Args:
        out: The run's folder. The result is OUT/model, its scores OUT/report.json, and its speech OUT/samples.
        data: Corpora of human speech to score recognition on. They are never trained on.
        scale: Multiplies the data and the steps. 0.001 only shows that every step runs.
        dev: Score on the development split, to choose settings by, into OUT/dev-report.json.
    """
    start = time.monotonic()
    first, second = (recipe_for(VoilaRecipe, f"voila-{n}.toml", out, scale) for n in (1, 2))
    steps.check_human_speech(data)
    # Every part is loaded now, so that a broken install fails in seconds.
    encoder, recognise = CorpusEncoder(), whisper(SMALL_ENCODER, "en")
    for voice in (voila_data.MAN, voila_data.WOMAN, voila_data.UNSEEN):
        speak_timed("Hello.", voice, 1.0, codec.RATE)
    scoring.recognition("Hello.", "Hello.")
    steps.keep_to_scale(out, scale)
    prepare(out, encoder, scale)
    print("4/5: training, in two stages")
    train(first, out / "stage1")
    train(second, out)
    print("5/5: scoring, on sentences and callers kept out of training")
    records = score(out, "dev" if dev else "test", data, recognise, scale)
    report = {task: voila_eval.summarise(rows) for task, rows in records.items()}
    prefix = "dev-" if dev else ""
    (out / f"{prefix}records.json").write_text(json.dumps(records, indent=1))
    (out / f"{prefix}report.json").write_text(json.dumps(report, indent=1))
    for task, scores in report.items():
        lines = (f"  {name:24}{x:.3f}" for name, x in scores.items() if isinstance(x, float))
        print(f"\n{task}", *lines, sep="\n")
    if not data:
        print(steps.ONLY_SYNTHETIC)
    print(f"\nListen to {out}/samples, or call it: nanovoice serve {out}/model")
    print(f"This took {(time.monotonic() - start) / 60:.1f} minutes.")


if __name__ == "__main__":
    cli(main)
