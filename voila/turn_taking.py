"""Does a duplex model speak, and stop, at the right moments? A simulated caller tries four things on it (ours)."""

import random

import numpy as np

from examples import home, voila_data
from support.formats import audio
from support.scoring import scoring
from support.synthesis import spoken
from voila import codec
from voila.codec import FRAME, FRAME_SECONDS
from voila.duplex import Call, FrameOutput
from voila.speak import VoilaPipeline

ANSWER_WITHIN, YIELD_WITHIN = 1.0, 0.48  # seconds


class Caller:
    """Talks to a call and reacts to it, as a person would. Time is counted in frames."""

    def __init__(self, call: Call, voice: str, rng: random.Random) -> None:
        self.call, self.voice, self.rng, self.gain = call, voice, rng, rng.uniform(0.2, 1)
        self.noise, self.speaking, self.text = np.random.default_rng(rng.getrandbits(32)), [False], ""
        self.sent, self.outputs = list[np.ndarray](), [FrameOutput()]

    def send(self, speech: np.ndarray) -> None:
        self.sent.append((self.gain * speech + self.noise.normal(0, 5e-4, len(speech))).astype(np.float32))
        for output in self.call.hear(self.sent[-1]):
            self.outputs.append(output)
            self.speaking.append(output.codes is not None)
            self.text += output.text

    @property
    def now(self) -> float:
        return len(self.speaking) - 1 + len(self.call.unheard) / FRAME

    def say(self, text: str, pause: float = 0.0) -> tuple[float, float]:
        start, speech = self.now, voila_data.utter(text, self.voice, self.rng, pause)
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

    def ask(self, text: str, pause: float = 0.0) -> tuple[bool, float | None]:
        """When all is quiet. Returns whether the model let the caller finish, and how soon it then spoke."""
        self.until(False, self.now, 10)
        self.wait(self.rng.uniform(0.4, 1.0))
        self.text = ""
        start, end = self.say(text, pause)
        delay = self.until(True, end, ANSWER_WITHIN)
        return not any(self.speaking[int(start) : int(end) + 1]), delay if delay and delay <= ANSWER_WITHIN else None


def converse(caller: Caller, requests: list[str]) -> scoring.Marks:
    """Each behaviour once, in any order. A model that is not speaking when it should be interrupted has failed."""
    marks, rng = scoring.Marks(), caller.rng
    for trial in rng.sample(["answers", "waits", "yields", "talks_on"], 4):
        patient, delay = caller.ask(requests.pop(), rng.uniform(0.5, 1.0) if trial == "waits" else 0)
        passed = patient and delay is not None
        if trial == "answers" and patient and delay:
            marks["latency_s"] = [delay, 1]
        if trial in ("yields", "talks_on"):
            caller.wait(rng.uniform(0.2, 0.6))
            was_speaking = caller.speaking[-1]
            start, end = caller.say(requests.pop() if trial == "yields" else rng.choice(voila_data.BACKCHANNELS))
            stop = caller.until(False, start, 10) or np.inf
            finished = caller.text.endswith((".", "?", "!")) and stop > YIELD_WITHIN
            gave_way = stop <= YIELD_WITHIN and not any(
                caller.speaking[round(start + stop / FRAME_SECONDS) : int(end) + 1]
            )
            passed = was_speaking and (gave_way if trial == "yields" else finished)
            if trial == "yields":
                caller.until(True, end, ANSWER_WITHIN)  # it has been asked something new
        marks[trial] = [passed, 1]
    return marks


def recorded_call(pipeline: VoilaPipeline) -> np.ndarray:
    """(N, 2): one such call, to listen to."""
    call = Call(pipeline.chat, pipeline.codec, pipeline.voice(None))
    caller = Caller(call, "espeak:en-us+f3", random.Random(0))
    converse(caller, [spoken.spell(text) for text in [*home.EXAMPLES[:4], home.EXAMPLES[0]]])
    caller.wait(3)
    own = np.concatenate([np.pad(sound, (0, FRAME - len(sound))) for sound in map(call.sound, caller.outputs)])
    user = np.concatenate(caller.sent)
    return np.stack([own[: len(user)], user], 1)
