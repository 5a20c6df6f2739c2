"""Does Voila say it clearly, in the right voice, and at the right moment? (Voila, 4.2 and 4.3; the turns are ours.)

The judges are independent of the model. Whisper writes down what it said, and a classifier that has heard only the
corpus's own recordings says whose voice that was. Both also get those recordings through the codec, which is the best
that any model of these codes could do. For turn-taking, a simulated caller tries four things on a duplex call.
"""

import json as jsonlib
import random
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

import eval as evaluation
from support.formats import audio
from support.formats.audio import Clip
from support.formats.chat import question
from support.formats.config import InputError, cli, located
from support.formats.conversation import TRANSCRIBE, Conversation
from support.formats.corpora import open_corpus
from support.formats.released import SMALL_ENCODER
from support.formats.tool_calls import Reply
from support.scoring import predictions, scoring
from support.scoring.backends import Ask, Recogniser, Replies, Run, whisper
from support.scoring.questions import text_of
from support.synthesis import tts
from support.synthesis.workers import on_threads
from voila import codec
from voila.codec import FRAME, FRAME_SECONDS
from voila.duplex import Call, FrameOutput
from voila.encode import speak_timed, trimmed
from voila.sequence import script
from voila.speak import MAX_TOKENS, Speech, VoilaPipeline, request
from voila.speaker import BANDS, Vector, speech_columns

FOLDS = 4
ANSWER_WITHIN, YIELD_WITHIN = 1.0, 0.48  # seconds
BACKCHANNELS = ["Hmm.", "Uh huh.", "Yeah.", "Yes.", "Right.", "Sure."]
Record = dict  # what was "wanted" and "got", and its "marks", as in eval.py


def respond(
    pipeline: VoilaPipeline, recognise: Recogniser | None, max_tokens: int, batch: list[Conversation]
) -> Replies:
    """With a recogniser, Voila answers aloud, and its reply is the transcript of that (Voila, 4.2)."""
    voice, replies = pipeline.voice(None) if recognise else None, Replies()
    for conversation in batch:
        try:
            [speech] = pipeline.reply([(conversation, voice)], max_tokens=max_tokens)
            replies.append(Reply(recognise([speech.heard])[0] if recognise else speech.text, [], cut=speech.cut))
        except InputError as error:
            replies.append(error)
    return replies


def make_ask(run: Run) -> Ask:
    """Voila as a backend of eval.py. Transcripts and translations are written, and the rest is spoken."""
    recognise = None if run.task in ("asr", "translation") else whisper(SMALL_ENCODER, run.language)
    return partial(respond, VoilaPipeline(run.model), recognise, run.max_tokens)


def voice_of(pipeline: VoilaPipeline, row: Conversation) -> Vector:
    with located(row.where):
        return pipeline.chat.voice((row.row or {}).get("voice") or pipeline.default_voice)


def first_clip(row: Conversation) -> dict:
    if not row.parts("audio") or row.parts("audio")[0]["text"] is None:
        raise InputError(f"{row.where}: scoring recognition takes a clip with its transcript")
    return row.parts("audio")[0]


def recognition(pipeline: VoilaPipeline, rows: list[Conversation]) -> list[Record]:
    """A clip that is too long for the model counts as not heard."""
    clips = [first_clip(row) for row in rows]
    replies = respond(pipeline, None, MAX_TOKENS, [request(TRANSCRIBE, part["clip"]) for part in clips])
    pairs = [(part["text"], getattr(reply, "content", "")) for part, reply in zip(clips, replies)]
    return [{"wanted": wanted, "got": got, "marks": scoring.recognition(wanted, got)} for wanted, got in pairs]


def voice_classifier(waveforms: list[np.ndarray], voices: list[int]) -> Callable[[np.ndarray], int]:
    """A small network guesses from each 25 ms alone, and a clip goes to the voice with the most evidence."""

    def columns(waveform: np.ndarray) -> Tensor:
        mel = speech_columns(waveform)
        return 4 * (mel - mel.mean(1, keepdim=True))

    clips = [columns(waveform) for waveform in waveforms]
    x = torch.cat(clips)
    y = torch.tensor(voices).repeat_interleave(torch.tensor([*map(len, clips)]))
    network = nn.Sequential(nn.Linear(BANDS, 256), nn.ReLU(), nn.Linear(256, max(voices) + 1))
    optimizer = torch.optim.AdamW(network.parameters(), 3e-3)
    for batch in torch.randint(len(x), (1000, 256)):
        F.cross_entropy(network(x[batch]), y[batch]).backward()
        optimizer.step()
        optimizer.zero_grad()
    return lambda waveform: int(network(columns(waveform)).softmax(1).sum(0).argmax())


def synthesis(pipeline: VoilaPipeline, rows: list[Conversation], recognise: Recogniser) -> list[Record]:
    """Each row asks "Say: ...", and has a recording of that in its voice. The classifier learns from the others'."""
    for row in rows:
        kinds = [part["type"] for part in row.messages[-1]["content"]]
        if script(row) is None or kinds != ["audio"]:
            raise InputError(f'{row.where}: a row of this task is a request "Say: ..." and one clip as the reply')
    voices, mimi = [voice_of(pipeline, row) for row in rows], pipeline.codec
    clips = [row.parts("audio")[-1]["clip"] for row in rows]
    requests = [(question(row)[0], voice) for row, voice in zip(rows, voices)]
    made = [speech.heard for speech in pipeline.reply(requests)]
    real = [Speech("", mimi.decode(mimi.encode(clip.at(codec.RATE)))).heard for clip in clips]
    records: list[Record] = []
    for row, got, best in zip(rows, recognise(made), recognise(real)):
        wer, floor = (scoring.recognition(script(row) or "", heard)["wer"] for heard in (got, best))
        marks = {"wer": wer, "round_trip_wer": floor}
        records.append({"wanted": script(row), "got": got, "marks": marks})
    numbers = [[*dict.fromkeys(voices)].index(voice) for voice in voices]
    # Each voice's rows are dealt out in turn, so that every fold has every voice.
    folds = [numbers[:i].count(numbers[i]) % FOLDS for i in range(len(rows))]
    for fold in {*folds} if max(numbers) and max(folds) else ():
        others = [i for i in range(len(rows)) if folds[i] != fold]
        classify = voice_classifier([real[i] for i in others], [numbers[i] for i in others])
        for i in (i for i in range(len(rows)) if folds[i] == fold):
            records[i]["marks"]["voice_match"] = [classify(made[i]) == numbers[i], 1]
            records[i]["marks"]["round_trip_voice_match"] = [classify(real[i]) == numbers[i], 1]
    return records


def is_right(heard: str, wanted: str, answers: Sequence[str]) -> bool:
    """Most of the wanted letters were heard, and no other answer is as near: "fifty" will not do for "fifteen"."""

    def letters(text: str) -> str:
        return " ".join(scoring.words(text).replace(" ", ""))

    rivals = (answer for answer in answers if scoring.words(answer) != scoring.words(wanted))
    got = letters(heard)
    wrong, length = scoring.edits(letters(wanted), got)
    return wrong <= length / 4 and all(wrong < scoring.edits(letters(r), got)[0] for r in rivals)


def in_a_call(pipeline: VoilaPipeline, clip: Clip, voice: Vector, persona: str = "") -> Speech:
    """The model's reply to a caller who plays one clip, and hangs up if none has begun within ANSWER_WITHIN."""
    call = Call(pipeline.chat, pipeline.codec, voice, persona)
    caller = Caller(call, "", random.Random(0))
    caller.wait(0.5)
    caller.send(clip.at(codec.RATE))
    caller.wait(ANSWER_WITHIN)
    caller.until(False, caller.now - 1, 10)  # the end of its reply
    codes = [output.codes for output in caller.outputs if output.codes]
    return Speech(caller.text, pipeline.codec.decode(torch.tensor(codes)))


def answers(
    pipeline: VoilaPipeline, rows: list[Conversation], recognise: Recogniser, rivals: Sequence[str] = ()
) -> list[Record]:
    """As in the Voila benchmark: ask aloud, write down the spoken answer, and judge that. Here a rule judges.

    An answer is written first and read out, or spoken directly, or spoken in a call.
    """

    def in_its_call(request: tuple[Conversation, Vector]) -> Speech:
        chat, voice = request
        persona = " ".join(text_of(message) for message in chat.messages if message["role"] == "system")
        return in_a_call(pipeline, chat.parts("audio")[-1]["clip"], voice, persona)

    asked, wanted = zip(*((chat, text_of(reply)) for chat, reply in map(question, rows)))
    requests = list(zip(asked, (voice_of(pipeline, row) for row in rows)))
    ways = {"": list(pipeline.reply(requests)), "direct_": list(pipeline.reply(requests, direct=True))}
    if all(chat.parts("audio") for chat in asked):
        ways["call_"] = list(on_threads(in_its_call, requests))
    # The ways often give the very same sound, which is written down once.
    sounds = {speech.waveform.tobytes(): speech.heard for speeches in ways.values() for speech in speeches}
    transcripts = dict(zip(sounds, recognise(list(sounds.values()))))
    records: list[Record] = [{"wanted": due, "marks": {}} for due in wanted]
    known = list({*wanted, *rivals})
    for way, speeches in ways.items():
        for record, due, speech in zip(records, wanted, speeches):
            record[way + "got"] = heard = transcripts[speech.waveform.tobytes()]
            record["marks"][way + "accuracy"] = [is_right(heard, due, known), 1]
            record["marks"][way + "text_accuracy"] = [scoring.words(speech.text) == scoring.words(due), 1]
            if way == "call_":
                record["marks"]["call_answered"] = [len(speech.waveform) > 0, 1]
    return records


def callers(test: bool = False) -> list[str]:
    return [voice for voice in tts.split_voices()[test] if voice.startswith("espeak")]


def utter(text: str, voice: str, rng: random.Random, pause: float = 0.0) -> tuple[np.ndarray, list[float]]:
    """A caller's words at 16 kHz, with any `pause` somewhere in their first half, and the second that each starts."""
    speed, pitch = rng.uniform(0.8, 1.1), rng.uniform(0.85, 1.2)
    waveform, starts = speak_timed(text, voice, pitch, audio.RATE, speed)
    if pause:
        word = rng.randint(1, len(starts) // 2)
        waveform = np.insert(waveform, round(starts[word] * audio.RATE), np.zeros(round(pause * audio.RATE)))
        starts[word:] = [start + pause for start in starts[word:]]
    return trimmed(waveform, starts, audio.RATE)


class Caller:
    """Talks to a call and reacts to it, as a person would. Time is counted in frames."""

    def __init__(self, call: Call, voice: str, rng: random.Random, hiss: float = 5e-4) -> None:
        self.call, self.voice, self.rng, self.gain = call, voice, rng, rng.uniform(0.2, 1)
        self.hiss, self.noise = hiss, np.random.default_rng(rng.getrandbits(32))
        self.speaking, self.text = [False], ""  # the model: whether in each frame, and its words
        self.sent, self.outputs = list[np.ndarray](), [FrameOutput()]

    def send(self, speech: np.ndarray) -> None:
        noise = self.noise.normal(0, self.hiss, len(speech))
        self.sent.append((self.gain * speech + noise).astype(np.float32))
        for output in self.call.hear(self.sent[-1]):
            self.outputs.append(output)
            self.speaking.append(output.codes is not None)
            self.text += output.text

    @property
    def now(self) -> float:
        return len(self.speaking) - 1 + len(self.call.unheard) / FRAME

    def say(self, text: str, pause: float = 0.0) -> tuple[float, float]:
        start = self.now
        speech, _ = utter(text, self.voice, self.rng, pause)
        self.send(audio.resample(speech, audio.RATE, codec.RATE))
        return start, self.now

    def wait(self, seconds: float) -> None:
        self.send(np.zeros(round(seconds * codec.RATE)))

    def until(self, speaking: bool, since: float, patience: float) -> float | None:
        """The seconds from `since` to the first frame in which the model is speaking, or is not."""
        while speaking not in (later := self.speaking[int(since) + 1 :]):
            if (self.now - since) * FRAME_SECONDS > patience:
                return None
            self.wait(FRAME_SECONDS)
        return (int(since) + 1 + later.index(speaking) - since) * FRAME_SECONDS

    def quiet(self, start: float, end: float) -> bool:
        return not any(self.speaking[int(start) : int(end) + 1])

    def ask(self, text: str, pause: float = 0.0) -> tuple[bool, float | None]:
        """Wait for silence, then ask. Returns whether the model let the caller finish, and how soon it then spoke."""
        self.until(False, self.now, 10)
        self.wait(self.rng.uniform(0.4, 1.0))
        self.text = ""
        start, end = self.say(text, pause)
        delay = self.until(True, end, ANSWER_WITHIN)
        return self.quiet(start, end), delay if delay and delay <= ANSWER_WITHIN else None


def converse(caller: Caller, requests: list[str]) -> scoring.Marks:
    """Each behaviour once, in any order. A model that is not speaking when it should be interrupted has failed."""
    marks, rng = scoring.Marks(), caller.rng
    for trial in rng.sample(["answers", "waits", "yields", "talks_on"], 4):
        pause = rng.uniform(0.5, 1.0) if trial == "waits" else 0
        patient, delay = caller.ask(requests.pop(), pause)
        passed = patient and delay is not None
        if trial == "answers" and patient and delay:
            marks["latency_s"] = [delay, 1]
        if trial in ("yields", "talks_on"):
            caller.wait(rng.uniform(0.2, 0.6))
            was_speaking = caller.speaking[-1]
            start, end = caller.say(requests.pop() if trial == "yields" else rng.choice(BACKCHANNELS))
            stop = caller.until(False, start, 10) or np.inf
            whole_sentence = caller.text.endswith((".", "?", "!"))
            finished = whole_sentence and YIELD_WITHIN < stop < np.inf
            broke_off = stop <= YIELD_WITHIN and not whole_sentence
            gave_way = broke_off and caller.quiet(round(start + stop / FRAME_SECONDS), end)
            passed = was_speaking and (gave_way if trial == "yields" else finished)
            if trial == "yields":
                caller.until(True, end, ANSWER_WITHIN)  # it has been asked something new
        marks[trial] = [passed, 1]
    return marks


def turns(pipeline: VoilaPipeline, rows: list[Conversation], calls: int, voices: list[str]) -> list[Record]:
    """The requests are the rows' own words, spoken live in these voices."""
    pairs = [(text_of(chat.messages[-1]), text_of(reply)) for chat, reply in map(question, rows)]
    # A request must be long enough to pause in, and its answer to be interrupted well before its end.
    requests = [q for q, answer in pairs if len(q.split()) >= 4 and len(answer.split()) >= 5]
    if not requests:
        raise InputError("this task needs requests of four words or more, with answers of five or more")

    def one_call(seed: int) -> Record:
        rng = random.Random(seed)
        call = Call(pipeline.chat, pipeline.codec, voice_of(pipeline, rng.choice(rows)))
        asked = rng.choices(requests, k=5)
        caller = Caller(call, rng.choice(voices), rng, hiss=rng.choice([1e-4, 5e-4, 3e-3]))
        return {"asked": asked, "marks": converse(caller, list(asked))}

    return list(tqdm(on_threads(one_call, range(calls)), "calls", calls, leave=False))


def summarise(records: list[Record]) -> dict:
    return evaluation.report([record | {"error": None} for record in records])


def main(
    task: Literal["tts", "answers", "turns"],
    model: str,
    data: Path,
    /,
    json: Path | None = None,
    recogniser: str = SMALL_ENCODER,
) -> None:
    """Score what a Voila model says. For what it hears, and for an LLM as the judge, there is eval.py.

    Args:
        task: What to score; docs/voila.md describes each.
        model: A saved Voila model's folder.
        data: A corpus.
        json: Where the scores go, with every row's record.
        recogniser: The Whisper model that writes the speech down.
    """
    rows, pipeline = list(open_corpus(data, "test")), VoilaPipeline(model)
    if json:
        predictions.check_replaceable(json, len(rows))
    torch.manual_seed(0)
    if task == "turns":
        records = turns(pipeline, rows, len(rows), callers(test=True))
    else:
        examine = synthesis if task == "tts" else answers
        records = examine(pipeline, rows, whisper(recogniser, "en"))
    report = summarise(records)
    for name, (low, high) in report["intervals"].items():
        print(f"{name:24}{report[name]:7.3f}  [{low:.3f}, {high:.3f}]")
    if json:
        json.parent.mkdir(parents=True, exist_ok=True)
        json.write_text(jsonlib.dumps(report | {"records": records}, indent=1))


if __name__ == "__main__":
    cli(main)
