"""Whoever is being examined: a saved model, a server, or a cascade of Whisper and either (Apriel Voice, 8.5).

Each is a function from a batch of conversations to their replies. A conversation that cannot be answered gets an
error in place of its reply, and spoils no other.
"""

import base64
import functools
import hashlib
import io
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

from generate import generate
from model import SpeechModel
from support.formats import endpoint, weights
from support.formats.audio import RATE
from support.formats.config import InputError, located
from support.formats.conversation import TRANSCRIBE, Conversation, parse_call
from support.formats.released import SMALL_ENCODER
from support.formats.tool_calls import Reply
from support.layers.hardware import hardware
from support.scoring.questions import as_text, text_of
from voila.speak import VoilaPipeline

Respondent = Callable[[list[Conversation]], list[Reply | InputError]]
Recogniser = Callable[[list[np.ndarray]], list[str]]
REQUESTS_AT_ONCE = 8


def is_address(name: str) -> bool:
    return "://" in name


def files_digest(paths: list[Path]) -> str:
    digest = hashlib.sha256()
    for path in sorted(paths):
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def model_digest(name: str) -> str:
    """Of a model's content, with the parts that it only names. A path or a date says little about that."""
    if is_address(name):
        return name
    folder = weights.fetch(name)
    parts = [part for key, part in weights.read_config(folder).items() if key.endswith("_model_id") and part]
    files = {path for pattern in (*weights.MODEL_FILES, "*.safetensors") for path in folder.glob(pattern)}
    return files_digest(list(files)) + "".join(map(model_digest, parts))


def local(model: SpeechModel, max_tokens: int, thinking: bool, batch: list[Conversation]) -> list[Reply | InputError]:
    try:
        return list(generate(model, batch, max_tokens, thinking=thinking))
    except InputError as error:  # halve the batch until the prompt at fault is alone
        if len(batch) == 1:
            return [error]
        halves = batch[: len(batch) // 2], batch[len(batch) // 2 :]
        return [reply for half in halves for reply in local(model, max_tokens, thinking, half)]


def voila(
    pipeline: VoilaPipeline, recognise: Recogniser | None, max_tokens: int, batch: list[Conversation]
) -> list[Reply | InputError]:
    """With a recogniser, Voila answers aloud, and its reply is what was heard of that (Voila, 4.2)."""
    voice, replies = pipeline.voice(None) if recognise else None, list[Reply | InputError]()
    for conversation in batch:
        try:
            [speech] = pipeline.reply([(conversation, voice)], max_tokens=max_tokens)
            replies.append(Reply(recognise([speech.heard])[0] if recognise else speech.text, []))
        except InputError as error:
            replies.append(error)
    return replies


def remote(name: str, max_tokens: int, thinking: bool, batch: list[Conversation]) -> list[Reply | InputError]:
    model, _, url = name.rpartition("@")
    post = functools.partial(endpoint.post, url, "chat/completions")
    settings = {"model": model, "temperature": 0, "max_completion_tokens": max_tokens}
    settings |= {"reasoning_effort": "medium"} if thinking else {}

    def ask(conversation: Conversation) -> Reply | InputError:
        request = {"messages": [*map(wire_message, conversation.messages)], "tools": conversation.tools}
        try:
            with located(conversation.where):
                return read_completion(post(settings | {key: value for key, value in request.items() if value}))
        except InputError as error:
            return error
        except ConnectionError as error:
            with suppress(InputError):  # if even this gets no answer, the row is not at fault, and the run stops
                post(settings | {"messages": [{"role": "user", "content": "Hello."}], "max_completion_tokens": 1})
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


def read_completion(body: bytes) -> Reply:
    try:
        message = json.loads(body)["choices"][0]["message"]
        content = (message.get("content") or "").rpartition("</think>")[2].strip()
    except (ValueError, LookupError, TypeError, AttributeError):
        raise InputError(f"the server did not answer with a chat completion: {body[:200]!r}") from None
    return Reply(content, [parse_call(call, "call")["function"] for call in message.get("tool_calls") or []])


def whisper(name: str, language: str) -> Recogniser:
    try:
        import transformers
    except ImportError:
        raise InputError("Whisper as a recogniser needs `pip install transformers`") from None
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    (device, dtype), folder = hardware(), weights.fetch(name)
    if weights.read_config(folder).get("model_type") != "whisper":
        raise InputError(f"the recogniser must be a Whisper model, such as {SMALL_ENCODER}, and {name} is not one")
    pipeline: Any = transformers.pipeline("automatic-speech-recognition", str(folder), device=device, dtype=dtype)
    languages = getattr(pipeline.model.generation_config, "lang_to_id", None)
    if f"<|{language}|>" not in (languages or ["<|en|>"]):
        raise InputError(f"{name} has no language {language!r}; give a code such as en or de")
    settings = {"num_beams": 1} | ({"language": language, "task": "transcribe"} if languages else {})

    def recognise(sounds: list[np.ndarray]) -> list[str]:
        # Past 30 s Whisper moves on by its timestamps, and the pipeline cannot pad such a clip's neighbours.
        is_long = any(len(sound) > 30 * RATE for sound in sounds)
        found = pipeline(sounds, batch_size=1 if is_long else 8, return_timestamps=is_long, generate_kwargs=settings)
        return [result["text"].strip() for result in found]

    return recognise


def cascade(recognise: Recogniser, reader: Respondent, batch: list[Conversation]) -> list[Reply | InputError]:
    """Each clip is written down, and `reader` answers the text. A request for a transcript needs no reader."""
    clips = list(dict.fromkeys(part["clip"] for asked in batch for part in asked.parts("audio")))
    heard = dict(zip(clips, recognise([clip.waveform for clip in clips]) if clips else []))
    written = [as_text(asked, lambda part: heard[part["clip"]]) for asked in batch]
    texts = [text_of(asked.messages[-1]) for asked in written]
    replies = iter(reader([asked for asked, text in zip(written, texts) if not text.startswith(TRANSCRIBE)]))
    return [
        Reply(text.removeprefix(TRANSCRIBE), []) if text.startswith(TRANSCRIBE) else next(replies) for text in texts
    ]
