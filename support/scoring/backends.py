"""Who answers: a saved model, a server, or a cascade of Whisper and either (Apriel Voice, 8.5).

Each backend is a function from a batch of conversations to their replies. A conversation that
cannot be answered gets an error in place of its reply, and the others are still answered.
"""

import base64
import io
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import soundfile

from generate import fuse, generate
from model import SpeechModel, load
from support.formats import endpoint, weights
from support.formats.audio import RATE
from support.formats.config import InputError, located
from support.formats.conversation import TRANSCRIBE, Conversation
from support.formats.released import SMALL_ENCODER, model_type
from support.formats.tool_calls import Reply
from support.layers.hardware import hardware
from support.scoring import scoring
from support.scoring.questions import as_text, text_of

Replies = list[Reply | InputError]
Ask = Callable[[list[Conversation]], Replies]
Recogniser = Callable[[list[np.ndarray]], list[str]]
REQUESTS_AT_ONCE = 8


def is_address(name: str) -> bool:
    return "://" in name


def is_voila(name: str) -> bool:
    return not is_address(name) and model_type(name) == "voila"


@dataclass
class Run:
    """All that decides a row's marks, besides the row. eval.py's help explains the fields."""

    task: str
    model: str
    max_tokens: int
    thinking: bool
    cascade: str
    language: str
    judge: str
    backbone: str
    voice: str

    def check(self, view: str) -> None:
        """Refuse flags that do not go together, before any weights are loaded."""
        task, has_server = self.task, is_address(self.model) or is_address(self.backbone)
        if (task == "judged") != bool(self.judge) or self.judge and not is_address(self.judge):
            raise InputError("the task judged, and no other, takes --judge MODEL@URL")
        if (task == "retention") != bool(self.backbone):
            raise InputError("the task retention, and no other, takes --backbone TEXT_MODEL")
        if task == "retention" and (has_server or self.thinking):
            raise InputError("retention compares logits, so it takes no address and no --thinking")
        if task in ("calls", "retention") and (self.cascade or view != "audio"):
            raise InputError(f"the task {task} takes no --cascade and no --view")
        if self.cascade and view == "text":
            raise InputError("a cascade always listens: leave out --view text")
        needs_more = self.cascade or self.thinking or task in ("tools", "calls", "retention")
        if needs_more and is_voila(self.model):
            raise InputError("Voila has no tools, thinking, cascade or backbone; see docs/voila.md")
        if task == "instructions":
            scoring.ifeval()  # raises if the checker is not installed


def open_model(name: str) -> SpeechModel | str:
    return name if is_address(name) else fuse(load(name))


def make_ask(run: Run) -> Ask:
    backend: Callable = remote if is_address(run.model) else local
    ask = partial(backend, open_model(run.model), run.max_tokens, run.thinking)
    return partial(cascade, whisper(run.cascade, run.language), ask) if run.cascade else ask


def local(model: SpeechModel, max_tokens: int, thinking: bool, batch: list[Conversation]) -> Replies:
    try:
        return list(generate(model, batch, max_tokens, thinking=thinking))
    except InputError as error:  # halve the batch until the prompt at fault is alone
        if len(batch) == 1:
            return [error]
        halves = batch[: len(batch) // 2], batch[len(batch) // 2 :]
        return [reply for half in halves for reply in local(model, max_tokens, thinking, half)]


def remote(name: str, max_tokens: int, thinking: bool, batch: list[Conversation]) -> Replies:
    settings: dict = {"max_completion_tokens": max_tokens}
    settings |= {"reasoning_effort": "medium"} if thinking else {}

    def ask(conversation: Conversation) -> Reply | InputError:
        request = settings | {"messages": [*map(wire_message, conversation.messages)]}
        request |= {"tools": conversation.tools} if conversation.tools else {}
        try:
            with located(conversation.where):
                return endpoint.chat(name, request)
        except InputError as error:
            return error
        except ConnectionError as error:
            # Is it this row, or the server? If a greeting fails too, its error stops the run.
            greeting = [{"role": "user", "content": "Hello."}]
            with suppress(InputError):
                endpoint.chat(name, {"messages": greeting, "max_completion_tokens": 1})
            return InputError(f"{conversation.where}: {error}")

    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as threads:
        return list(threads.map(ask, batch))


def wire_message(message: dict) -> dict:
    has_media = any(part["type"] != "text" for part in message["content"])
    wire = {key: message[key] for key in ("role", "tool_call_id") if key in message}
    wire["content"] = [*map(wire_part, message["content"])] if has_media else text_of(message)
    for call in message.get("tool_calls", []):
        function = call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}
        wire.setdefault("tool_calls", []).append(call | {"function": function})
    return wire


def wire_part(part: dict) -> dict:
    """A clip goes without its transcript, which would give the answer away."""
    file = io.BytesIO()
    if part["type"] == "audio":
        soundfile.write(file, part["clip"].waveform.clip(-1, 1), RATE, format="WAV")
        sound = {"data": base64.b64encode(file.getvalue()).decode(), "format": "wav"}
        return {"type": "input_audio", "input_audio": sound}
    if part["type"] == "image":
        part["picture"].image.save(file, "PNG")
        url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
        return {"type": "image_url", "image_url": {"url": url}}
    return part


def whisper(name: str, language: str) -> Recogniser:
    try:
        import transformers
    except ImportError:
        raise InputError("Whisper as a recogniser needs `pip install transformers`") from None
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    (device, dtype), folder = hardware(), weights.fetch(name)
    if weights.read_config(folder).get("model_type") != "whisper":
        raise InputError(f"the recogniser {name} is not a Whisper model, such as {SMALL_ENCODER}")
    task: Any = "automatic-speech-recognition"
    pipeline: Any = transformers.pipeline(task, str(folder), device=device, dtype=dtype)
    languages = getattr(pipeline.model.generation_config, "lang_to_id", None)
    if f"<|{language}|>" not in (languages or ["<|en|>"]):
        raise InputError(f"{name} has no language {language!r}; give a code such as en or de")
    settings = {"num_beams": 1} | ({"language": language, "task": "transcribe"} if languages else {})

    def recognise(sounds: list[np.ndarray]) -> list[str]:
        # Whisper needs timestamps to go past 30 s, and the pipeline cannot batch such clips.
        is_long = any(len(sound) > 30 * RATE for sound in sounds)
        batching = {"batch_size": 1 if is_long else 8, "return_timestamps": is_long}
        found = pipeline(sounds, generate_kwargs=settings, **batching)
        return [result["text"].strip() for result in found]

    return recognise


def cascade(recognise: Recogniser, reader: Ask, batch: list[Conversation]) -> Replies:
    """Transcribe each clip for `reader`. A request for a transcript is answered without it."""
    clips = list(dict.fromkeys(part["clip"] for asked in batch for part in asked.parts("audio")))
    heard = dict(zip(clips, recognise([clip.waveform for clip in clips]) if clips else []))
    written = [as_text(asked, lambda part: heard[part["clip"]]) for asked in batch]
    transcripts = {}
    for i, asked in enumerate(written):
        if (text := text_of(asked.messages[-1])).startswith(TRANSCRIBE):
            transcripts[i] = Reply(text.removeprefix(TRANSCRIBE), [])
    replies = iter(reader([asked for i, asked in enumerate(written) if i not in transcripts]))
    return [transcripts.get(i) or next(replies) for i in range(len(batch))]
