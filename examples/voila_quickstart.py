"""`make voila`: the second paper, small, from sentences to scores.

    examples/voila_data.py -> voila/speaker.py -> voila/encode.py -> train.py -> voila/eval.py

Each step leaves its result in the run's folder and is skipped if that is there, so a second run continues the first.
"""

import json
import random
import time
from itertools import cycle
from pathlib import Path

import numpy as np
import torch

from examples import home, steps, voila_data
from examples.steps import recipe_for, scaled
from support.formats import audio
from support.formats.config import InputError, cli
from support.formats.conversation import SAY
from support.formats.corpora import open_corpus
from support.formats.released import SMALL_ENCODER
from support.scoring import scoring
from support.scoring.backends import Recogniser, whisper
from support.synthesis import spoken
from train import train
from voila import codec
from voila import eval as voila_eval
from voila.duplex import Call
from voila.encode import CorpusEncoder, speak_timed
from voila.speak import VoilaPipeline, request
from voila.speaker import STEPS, Library
from voila.train import VoilaRecipe

OUT, CALLS = Path("runs/voila"), 50


def prepare(out: Path, recipe: VoilaRecipe, encoder: CorpusEncoder, scale: float) -> None:
    data, library = out / "data", Library(out / "voices")
    if not (data / "calls.jsonl").exists():  # the last file to be written
        print("1/5: voicing questions, answers and calls")
        counts = {name: scaled(count, scale) for name, count in voila_data.COUNTS.items()}
        voila_data.make(data, counts)
    if not (library.folder / "encoder.safetensors").exists():
        print("2/5: learning to tell speakers apart")
        library.train(data / "speakers.jsonl", scaled(STEPS, scale))
    for i, name in enumerate(voila_data.VOICES):
        if name not in library.names():
            library.add(name, data / f"references/{i}.flac")
    print("3/5: turning sound into codes")
    for source in recipe.sources:
        if not Path(source.path).exists():
            sound = data / f"{source.name}.jsonl"
            encoder.write(sound, Path(source.path), stereo=source.name == "calls")


def unseen_voice(pipeline: VoilaPipeline, out: Path, rows: list, recognise: Recogniser) -> dict:
    """A speaker that neither the model nor the speaker encoder has heard: is the result clear, and is it like her?"""
    library = pipeline.model.library
    voice = library.make(out / f"data/references/{len(voila_data.VOICES)}.flac")
    texts = [row.parts("audio")[0]["text"] for row in rows]
    said = [speech.heard for speech in pipeline.reply((request(SAY + text), voice) for text in texts)]
    audio.write(sample := out / "samples/unseen-voice.flac", np.concatenate(said))
    scores: dict = {"wer": steps.word_error_rate(texts, recognise(said))}
    try:
        result = np.array(library.make(sample))
    except InputError as error:  # a barely trained model may say too little for a voice to be measured
        return scores | {"error": str(error)}
    nearest = max(library.names(), key=lambda name: result @ library.saved(name))
    scores |= {"nearest_trained_voice": nearest, "cosine_to_reference": result @ voice}
    return scores | {"cosine_to_nearest": result @ library.saved(nearest)}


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


def score(out: Path, human: tuple[Path, ...], recognise: Recogniser, scale: float) -> dict:
    torch.manual_seed(0)
    pipeline, data = VoilaPipeline(out / "model"), out / "data"
    questions = list(open_corpus(data / "test-questions.jsonl"))
    readings = list(open_corpus(data / "test-readings.jsonl"))
    trained = open_corpus(data / "tts.jsonl")
    examples = [trained[-i] for i in range(1, 1 + scaled(240, scale))]
    every_answer = [answer for _, answer in voila_data.exchanges(home.practice, scaled(5000, scale))]
    (out / "samples").mkdir(exist_ok=True)
    write_samples(pipeline, out)
    records = {
        "asr": voila_eval.recognition(pipeline, questions),
        "tts": voila_eval.synthesis(pipeline, readings, recognise, examples),
        "answers": voila_eval.answers(pipeline, questions, recognise, every_answer),
        "turns": voila_eval.turns(pipeline, questions, scaled(CALLS, scale)),
    }
    for path in human:
        records[str(path)] = voila_eval.recognition(pipeline, list(open_corpus(path, "test")))
    (out / "records.json").write_text(json.dumps(records, indent=1))
    report = {name: voila_eval.summarise(rows) for name, rows in records.items()}
    return report | {"unseen_voice": unseen_voice(pipeline, out, readings[:24], recognise)}


def main(out: Path = OUT, data: tuple[Path, ...] = (), scale: float = 1.0) -> None:
    """Train a small Voila model that listens while it speaks. The same command again continues.

    Args:
        out: The run's folder. The result is OUT/model, its scores OUT/report.json, and its speech OUT/samples.
        data: Corpora of human speech to score recognition on. They are never trained on.
        scale: Multiplies the data and the steps. 0.001 only shows that every step runs.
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
    prepare(out, first, encoder, scale)
    print("4/5: training, in two stages")
    train(first, out / "stage1")
    train(second, out)
    print("5/5: scoring, on sentences and callers kept out of training")
    report = score(out, data, recognise, scale)
    (out / "report.json").write_text(json.dumps(report, indent=1))
    for task, scores in report.items():
        lines = (f"  {name:24}{x:.3f}" for name, x in scores.items() if isinstance(x, float))
        print(f"\n{task}", *lines, sep="\n")
    if not data:
        print(steps.ONLY_SYNTHETIC)
    print(f"\nListen to {out}/samples, or call it: nanovoice serve {out}/model")
    print(f"This took {(time.monotonic() - start) / 60:.1f} minutes.")


if __name__ == "__main__":
    cli(main)
