"""Text chats -> checked, paired speech chats (Apriel Voice, 5 and A).

    choose spans -> spell them out -> speak them -> check the speech -> export

Only users' turns change. A span becomes an audio part whose `text` is the span as written, so the
text view of the result is the source, to the character. Every step is a hook: a plain function,
held in `Steps`. With no recogniser, and so with no `transformers`:

    synthesise(conversations, Path("speech"), Steps(voices=("espeak", "piper"), recognise=None))
"""

import importlib.util
import itertools
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
from tqdm import tqdm

from support.formats.audio import RATE, Clip
from support.formats.config import InputError, cli, located
from support.formats.conversation import Conversation
from support.formats.corpora import open_corpus
from support.synthesis import ambiguous, export, fidelity, spans, spoken, tts
from support.synthesis.continuation import add_replies
from support.synthesis.export import Outcome, Sources, read
from support.synthesis.workers import CORES, in_order

VOICES = (*6 * ["espeak"], "piper:en_US-ljspeech-medium", "piper:en_US-john-medium")
LETTERS_A_SECOND = 20  # for a fast speaker
SILENCE = 0.01  # a clip whose peak is no higher says nothing
ROWS_A_WORKER = 16  # fewer would not repay the start of a process
Voice = tuple[str, float, float]  # a speaker, a speed and a pitch


@dataclass
class Steps:
    """The hooks, in the order in which they run, and their settings."""

    choose: Callable[[str, random.Random], list[str]] = spans.by_rules  # a turn -> its spans
    leave: Callable[[str, str], list[tuple[int, int]]] = ambiguous.find  # what must stay text
    spell: Callable[[str], str] = spoken.spell  # "$5" -> "five dollars"
    speak: Callable[[str, str, float, float], np.ndarray] = tts.speak  # text, *voice -> sound
    recognise: Callable[[np.ndarray, str], str] | None = fidelity.whisper  # sound, script -> text
    judge: Callable[[str, str], None] | None = None  # compares a turn as written and as heard
    voices: tuple[str, ...] = VOICES  # equally likely, however many speakers each stands for
    speed: tuple[float, float] = (0.85, 1.2)
    pitch: tuple[float, float] = (0.85, 1.2)
    max_seconds: float = 20.0
    tolerance: float = 0.1
    attempts: int = 3
    seed: int = 0
    language: str = ""  # if empty, that of the voices

    def __post_init__(self) -> None:
        """The default voices, spelling and recogniser are for English. Adapt them to any other."""
        self.language = self.language.lower().partition("-")[0]
        if self.voices == VOICES and self.language not in ("", "en"):
            self.voices = ("espeak",)
        self.voices, self.language = tts.match_language(self.voices, self.language)
        if self.language != "en" and self.spell is spoken.spell:
            self.spell = str  # the text goes to the voice as it is
        if self.language != "en" and self.recognise is fidelity.whisper:
            self.recognise = partial(fidelity.whisper, language=self.language)


def say_span(written: str, voice: Voice, steps: Steps) -> list[dict]:
    """Spell, speak and check a span. It becomes one audio part, or more if it lasts too long."""
    said = " ".join(steps.spell(written).split())
    if steps.language == "en":  # the check knows only English readings
        with located("spoken form"):
            fidelity.check_spoken_form(written, said)

    might_fit = len(said) < LETTERS_A_SECOND * steps.max_seconds
    waveform = steps.speak(said, *voice) if might_fit else None
    if waveform is None or len(waveform) > steps.max_seconds * RATE:
        first, second = spans.halves(written)
        return say_span(first, voice, steps) + say_span(second, voice, steps)

    with located(f"speech of {voice[0]}"):
        if not np.abs(waveform).max(initial=0) > SILENCE:
            raise InputError(f"{said!r} came out as silence")
        heard = steps.recognise(waveform, said) if steps.recognise else said
        if heard != said:
            fidelity.check_transcript(said, heard, steps.tolerance, steps.language)
    heard += written[len(written.rstrip()) :]  # the space before the next part
    clip = Clip(waveform)
    return [{"type": "audio", "clip": clip, "text": written, "spoken": said, "heard": heard}]


def say_turn(message: dict, voice: Voice, steps: Steps) -> dict:
    """Speak a message's spans, and let the judge compare the whole turn with what was heard."""
    parts = []
    for part in message["content"]:
        parts += say_span(part["text"], voice, steps) if part["type"] == "span" else [dict(part)]
    written = "".join(part.get("text") or "" for part in parts)
    heard = "".join(part.pop("heard", part.get("text") or "") for part in parts)
    if steps.judge and parts != message["content"]:
        with located("turn"):
            steps.judge(written, heard)
    return message | {"content": parts}


def mark_spans(message: dict, rng: random.Random, steps: Steps) -> dict:
    """Cut a user's text into parts of type "span", to be spoken, and the text between them."""
    parts = []
    for part in message["content"]:
        if message["role"] == "user" and part["type"] == "text":
            text = part["text"]
            parts += spans.split(text, steps.choose(text, rng), steps.leave(text, steps.language))
        else:
            parts.append(part)
    return message | {"content": parts}


def convert(source: Conversation, index: int, steps: Steps) -> Conversation:
    """One conversation, spoken in one voice."""
    rng = random.Random(f"{steps.seed}/{index}")  # seeded by the row: a resumed run draws the same
    with located("spans"):
        marked = replace(source, messages=[mark_spans(m, rng, steps) for m in source.messages])
        if not marked.parts("span"):
            raise InputError("no user's turn has text to speak")

    for _ in range(steps.attempts):  # one unclear voice should not cost a good conversation
        speaker = rng.choice(tts.speakers(rng.choice(steps.voices)))
        voice = speaker, rng.uniform(*steps.speed), rng.uniform(*steps.pitch)
        try:
            messages = [say_turn(message, voice, steps) for message in marked.messages]
            return replace(source, messages=messages, speaker=speaker)
        except InputError as error:
            rejection = error
    raise rejection


def process(source: Outcome, index: int, steps: Steps) -> Outcome:
    """A row, or the InputError that rejects it. Other errors, as of a dead server, stop the run."""
    if isinstance(source, InputError):
        return source
    turns = [message["content"] for message in source.messages if message["role"] == "user"]
    has_sound = [any(part["type"] == "audio" for part in turn) for turn in turns]
    try:
        with located(source.where):
            for part in source.parts("audio") + source.parts("image"):  # decode, to find bad files
                _ = part["clip"].waveform if part["type"] == "audio" else part["picture"].image
            return source if turns and all(has_sound) else convert(source, index, steps)
    except InputError as error:
        return error


def synthesise(
    sources: Sources, out: Path, steps: Steps, workers: int = 0, backbone: str | None = None
) -> export.Folder:
    """Fill the folder `out`, or finish filling it. With several workers, the steps must pickle."""
    # Try every voice first: a wrong setting should stop the run, not reject every row.
    for name, extreme in itertools.product(set(steps.voices), zip(steps.speed, steps.pitch)):
        hello = steps.speak("Hello.", tts.speakers(name)[0], *extreme)
    if steps.recognise:
        steps.recognise(hello, "Hello.")

    with export.open_folder(out, export.describe(steps, sources, backbone)) as folder:
        remaining = range(folder.done, len(sources))
        jobs = ((read(sources, index), index, steps) for index in remaining)
        workers = workers or min(CORES, len(remaining) // ROWS_A_WORKER + 1)
        outcomes = in_order(process, jobs, workers)
        if backbone:
            outcomes = add_replies(outcomes, backbone)
        bar = tqdm(outcomes, "speaking", len(sources), initial=folder.done, mininterval=1)
        for outcome in bar:
            if isinstance(outcome, InputError):
                folder.reject(str(outcome), read(sources, folder.done))
                bar.set_postfix(rejected=folder.rejected, refresh=False)
            else:
                folder.keep(outcome)
    return folder


def main(
    chats: Path,
    out: Path,
    /,
    voices: tuple[str, ...] = Steps.voices,
    speed: tuple[float, float] = Steps.speed,
    pitch: tuple[float, float] = Steps.pitch,
    strategy: spans.Strategy = "whole",
    chooser: str | None = None,
    judge: str | None = None,
    recogniser: str | None = fidelity.WHISPER,
    language: str = "",
    tolerance: float = Steps.tolerance,
    attempts: int = Steps.attempts,
    max_seconds: float = Steps.max_seconds,
    backbone: str | None = None,
    workers: int = 0,
    seed: int = 0,
) -> None:
    """Speak the users' turns of text chats, into OUT/conversations.jsonl. Run again, it resumes.

    Args:
        chats: Any corpus.
        out: The folder to fill.
        voices: Each chat draws one: espeak, piper, espeak:en+f3, piper:NAME, openai:MODEL/VOICE@URL
        speed: The range from which each chat draws its speed.
        pitch: And its pitch.
        strategy: Which part of a turn is spoken.
        chooser: MODEL@URL of an LLM that chooses the spans, in place of the rules.
        judge: MODEL@URL of an LLM that checks each whole turn.
        recogniser: The Whisper model that checks the speech, or None.
        language: The chats' language, such as en or nl. By default, that of the voices.
        tolerance: The share of letters that the recogniser may get wrong.
        attempts: How many voices to try before a conversation is rejected.
        max_seconds: The longest clip, up to 30.
        backbone: A text model that continues transcripts, and answers unanswered chats.
        workers: Processes; 0 is one for each core.
        seed: For the spans and the voices.
    """
    if not voices or not 1 <= max_seconds <= 30:
        raise InputError("give at least one voice, and --max-seconds of 1 to 30")
    if not (attempts >= 1 and tolerance >= 0 and workers >= 0):
        raise InputError("--attempts must be 1 or more, and --tolerance and --workers 0 or more")
    sources = open_corpus(chats)
    choose = partial(spans.by_llm, llm=chooser) if chooser else spans.by_rules
    steps = Steps(
        choose=partial(choose, strategy=strategy),
        recognise=None,
        judge=partial(fidelity.judge_turn, llm=judge) if judge else None,
        voices=voices,
        speed=speed,
        pitch=pitch,
        max_seconds=max_seconds,
        tolerance=tolerance,
        attempts=attempts,
        seed=seed,
        language=language,
    )
    if str(recogniser).lower() != "none":
        if not importlib.util.find_spec("transformers"):
            raise InputError("checks need `pip install transformers`; or pass --recogniser None")
        steps.recognise = partial(fidelity.whisper, name=str(recogniser), language=steps.language)
    folder = synthesise(sources, out, steps, workers, backbone)
    kept = f"{folder.kept} conversations in {out}/conversations.jsonl"
    print(f"{kept}, {folder.rejected} in {out}/rejected.jsonl")
    if not folder.kept:
        raise InputError(f"no row was kept; {out}/rejected.jsonl says why")


if __name__ == "__main__":
    cli(main)
