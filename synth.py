"""Text chats -> checked, paired speech chats (Apriel Voice, 5 and A).

    choose spans -> spell them out -> speak them, in one voice for each conversation -> check -> export

Only users' turns change. A span becomes an audio part whose `text` is the span as written, so the text view of the
result is the source, to the character. Every step is a plain function, held in `Steps`. With no recogniser, and so
with no `transformers`:

    synthesise(conversations, Path("speech"), Steps(voices=("espeak:en-us+f3", "piper"), recognise=None))
"""

import functools
import hashlib
import importlib.util
import itertools
import json
import random
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from tqdm import tqdm

import export
from support.formats.audio import RATE, Clip
from support.formats.config import InputError, cli, located
from support.formats.conversation import Conversation
from support.formats.corpora import Corpus, open_corpus
from support.synthesis import fidelity, spans, spoken, tts
from support.synthesis.continuation import Outcome, continued
from support.synthesis.pool import cores, in_order

VOICES = (*6 * ["espeak"], "piper:en_US-ljspeech-medium", "piper:en_US-john-medium")


@dataclass(frozen=True)
class Steps:
    choose: Callable[[str, random.Random], list[str]] = spans.by_rules
    spell: Callable[[str], str] = spoken.spell
    speak: Callable[[str, str, float, float], np.ndarray] = tts.speak  # text, voice, speed, pitch
    recognise: Callable[[np.ndarray, str], str] | None = (
        fidelity.whisper
    )  # sound, script -> transcript
    judge: Callable[[str, str], None] | None = None  # a turn as written, and as heard
    voices: tuple[str, ...] = (
        VOICES  # each is as likely as the next, however many speakers it stands for
    )
    speed: tuple[float, float] = (0.85, 1.2)
    pitch: tuple[float, float] = (0.85, 1.2)
    max_seconds: float = 20.0
    tolerance: float = 0.1
    attempts: int = 3
    seed: int = 0


def convert(source: Conversation, index: int, steps: Steps) -> Conversation:
    """One conversation, spoken. Every draw depends only on the seed and the index, so a resumed run draws the same."""
    rng = random.Random(f"{steps.seed}/{index}")
    marked = [
        [piece for part in message["content"] for piece in mark(part, rng, steps)]
        if message["role"] == "user"
        else []
        for message in source.messages
    ]
    if not any(part["type"] == "span" for parts in marked for part in parts):
        raise InputError("spans: no user's turn has text to speak")
    for attempt in itertools.count(1):  # one hard voice should not cost a good conversation
        speaker = rng.choice(tts.speakers(rng.choice(steps.voices)))
        voice = speaker, rng.uniform(*steps.speed), rng.uniform(*steps.pitch)
        try:
            turns = [say_turn(parts, voice, steps) for parts in marked]
            break
        except InputError:
            if attempt >= steps.attempts:
                raise
    messages = [
        message | {"content": turn or message["content"]}
        for message, turn in zip(source.messages, turns)
    ]
    return replace(source, messages=messages, speaker=speaker)


def mark(part: dict, rng: random.Random, steps: Steps) -> list[dict]:
    """Cut a text part into the spans to speak and the text between them."""
    if part["type"] != "text":
        return [part]
    text, pieces, cursor = part["text"], [], 0
    with located("spans"):
        places = spans.locate(text, steps.choose(text, rng))
    for start, end in places:
        pieces += [
            {"type": "text", "text": text[cursor:start]},
            {"type": "span", "text": text[start:end]},
        ]
        cursor = end
    return [piece for piece in [*pieces, {"type": "text", "text": text[cursor:]}] if piece["text"]]


def say_turn(parts: list[dict], voice: tuple[str, float, float], steps: Steps) -> list[dict]:
    turn = []
    for part in parts:
        turn += say(part["text"], voice, steps) if part["type"] == "span" else [dict(part)]
    heard = "".join(part.pop("heard", part.get("text") or "") for part in turn)
    if steps.judge and turn != parts:
        with located("turn"):
            steps.judge("".join(part.get("text") or "" for part in parts), heard)
    return turn


def say(written: str, voice: tuple[str, float, float], steps: Steps) -> list[dict]:
    """A span's audio parts: one, or more if it would last too long."""
    said = " ".join(steps.spell(written).split())
    with located("spoken form"):
        fidelity.check_spoken_form(written, said)
    might_fit = len(said) < 20 * steps.max_seconds  # characters a second, for a fast speaker
    waveform = steps.speak(said, *voice) if might_fit else None
    if waveform is None or len(waveform) > steps.max_seconds * RATE:
        return [part for half in halves(written) for part in say(half, voice, steps)]
    with located(f"speech of {voice[0]}"):
        if not np.abs(waveform).max(initial=0) > 0.01:
            raise InputError(f"{said!r} came out as silence")
        heard = steps.recognise(waveform, said) if steps.recognise else said
        if heard != said:
            fidelity.check_transcript(said, heard, steps.tolerance)
    heard += written[len(written.rstrip()) :]
    return [
        {"type": "audio", "clip": Clip(waveform), "text": written, "spoken": said, "heard": heard}
    ]


def halves(text: str) -> tuple[str, str]:
    """Cut near the middle: between sentences, or else clauses, or else words, and never inside a date or a sum."""
    for boundary in (
        spans.SENTENCE_END,
        r"(?<=\D)[,;:] +|[，、]",
        r"(?<=[^\s\d]) +(?=[^\s\d])",
        " +",
    ):
        cuts = [match.end() for match in re.finditer(boundary, text)]
        for cut in sorted(cuts, key=lambda cut: abs(2 * cut - len(text))):
            if re.search(r"\w", text[:cut]) and re.search(r"\w", text[cut:]):
                return text[:cut], text[cut:]
    raise InputError(f"speech: {text[:60]!r} is too long for one clip, and has no place to cut it")


def process(source: Outcome, index: int, steps: Steps) -> Outcome:
    """A rejection is a result like any other. Any other error, such as a dead endpoint, stops the run."""
    if isinstance(source, InputError):
        return source
    try:
        with located(source.where):
            for part in source.parts("audio") + source.parts("image"):
                _ = part["clip"].waveform if part["type"] == "audio" else part["picture"].image
            return source if is_recorded(source) else convert(source, index, steps)
    except InputError as error:
        return error


def is_recorded(source: Conversation) -> bool:
    """Whether each of the user's turns has sound already, as in a speech corpus."""
    turns = [message["content"] for message in source.messages if message["role"] == "user"]
    return bool(turns) and all(any(part["type"] == "audio" for part in turn) for turn in turns)


def read(sources: Corpus | list[Conversation], index: int) -> Outcome:
    try:
        return sources[index]
    except InputError as error:
        return error


def fingerprint(sources: Corpus | list[Conversation]) -> str:
    """Of the rows' content, wherever the file lies. Ten thousand rows stand for a larger corpus."""
    digest = hashlib.sha256()
    for index in range(0, len(sources), len(sources) // 10_000 + 1):
        if isinstance(source := read(sources, index), Conversation):
            digest.update(
                json.dumps([index, source.messages, source.tools], default=lambda _: None).encode()
            )
    return f"{len(sources)} rows, {digest.hexdigest()[:16]}"


def synthesise(
    sources: Corpus | list[Conversation],
    out: Path,
    steps: Steps,
    workers: int = 0,
    backbone: str | None = None,
) -> export.Folder:
    """Fill the folder `out`, or finish filling it. With more workers than one, the steps must be picklable."""
    # A wrong setting should stop the run here, not reject every row.
    for name, (speed, pitch) in itertools.product(set(steps.voices), zip(steps.speed, steps.pitch)):
        hello = steps.speak("Hello.", tts.speakers(name)[0], speed, pitch)
    if steps.recognise:
        steps.recognise(hello, "Hello.")
    # Memory addresses differ from run to run, and a server may come back at another address.
    settings = {
        name: re.sub(r" at 0x\w+|@http[^']+", "", repr(value))
        for name, value in vars(steps).items()
    }
    with export.opened(
        out, settings | {"input": fingerprint(sources), "backbone": str(backbone)}
    ) as folder:
        jobs = ((read(sources, index), index, steps) for index in range(folder.done, len(sources)))
        outcomes = in_order(
            process, jobs, workers or min(cores(), (len(sources) - folder.done) // 16 + 1)
        )
        outcomes = continued(outcomes, backbone) if backbone else outcomes
        for outcome in (
            bar := tqdm(outcomes, "speaking", len(sources), initial=folder.done, mininterval=1)
        ):
            if isinstance(outcome, InputError):
                folder.reject(str(outcome), getattr(read(sources, folder.done), "row", None))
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
    recogniser: str | None = "openai/whisper-base",
    language: str = "en",
    tolerance: float = Steps.tolerance,
    attempts: int = Steps.attempts,
    max_seconds: float = Steps.max_seconds,
    backbone: str | None = None,
    workers: int = 0,
    seed: int = 0,
) -> None:
    """Speak the users' turns of text chats, into OUT/conversations.jsonl. The same command again resumes.

    Args:
        chats: Any corpus.
        out: The folder to fill.
        voices: Each conversation draws one: espeak, piper, espeak:en-us+f3, piper:NAME, openai:MODEL/VOICE@URL.
        speed: The range from which each conversation draws its speed.
        pitch: And its pitch.
        strategy: Which part of a turn is spoken.
        chooser: MODEL@URL of an LLM that chooses the spans, in place of the rules.
        judge: MODEL@URL of an LLM that checks each whole turn.
        recogniser: The Whisper model that checks the speech, or None.
        language: The chats' language, as Whisper names it. Only English is spelled out.
        tolerance: The share of letters that the recogniser may get wrong.
        attempts: How many voices to try before a conversation is rejected.
        max_seconds: The longest clip, up to 30.
        backbone: A text model that continues transcripts, and answers chats that end on the user's turn.
        workers: Processes; 0 is one for each core.
        seed: For the spans and the voices.
    """
    if not (
        voices and 1 <= max_seconds <= 30 and tolerance >= 0 and attempts >= 1 and workers >= 0
    ):
        raise InputError(
            "give a voice, --max-seconds of 1 to 30, --attempts of 1 or more, and nothing negative"
        )
    sources = open_corpus(chats)
    recogniser = None if str(recogniser).lower() == "none" else recogniser
    if recogniser and not importlib.util.find_spec("transformers"):
        raise InputError(
            "checking speech needs `pip install transformers`; or pass --recogniser None"
        )
    choose = functools.partial(spans.by_llm, llm=chooser) if chooser else spans.by_rules
    steps = Steps(
        choose=functools.partial(choose, strategy=strategy),
        spell=spoken.spell if language == "en" else str,
        recognise=functools.partial(fidelity.whisper, name=recogniser, language=language)
        if recogniser
        else None,
        judge=functools.partial(fidelity.judge_turn, llm=judge) if judge else None,
        voices=voices,
        speed=speed,
        pitch=pitch,
        max_seconds=max_seconds,
        tolerance=tolerance,
        attempts=attempts,
        seed=seed,
    )
    folder = synthesise(sources, out, steps, workers, backbone)
    print(
        f"{folder.kept} conversations in {out}/conversations.jsonl, {folder.rejected} in {out}/rejected.jsonl"
    )
    if not folder.kept:
        raise InputError(f"every row was rejected; {out}/rejected.jsonl says why")


if __name__ == "__main__":
    cli(main)
