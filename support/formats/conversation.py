"""The one form that every example and every request takes: an OpenAI chat whose user turns may hold sound.

A part {"type": "audio", "path": ..., "text": ...} is the paper's pair of views (Apriel Voice, 5.3): the student
hears the clip and the teacher reads the text. People write chats in many dialects. After `parse` there is one:

    content      always a list of {"type": "text", "text"}, {"type": "audio", "clip", "text"} and
                 {"type": "image", "picture"}; for Voila, audio may have "starts", and becomes {"type": "codes"}
    assistant    may have reasoning_content, a weight of 0 (do not learn this turn), a finish_reason of "length"
                 (do not learn to stop here), and
                 tool_calls: [{"id", "type", "function": {"name", "arguments": dict}}]
    tool         has tool_call_id and name
    tools        [{"type": "function", "function": {"name", "description", "parameters"}}]
"""

import base64
import functools
import io
import json
import math
import reprlib
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from support.formats.audio import MAX_SECONDS, RATE, Clip, TooLong
from support.formats.config import InputError, located, shallow

if TYPE_CHECKING:
    from PIL.Image import Image

TRANSCRIBE, SAY = "Transcribe: ", "Say: "
ROLES = {"developer": "system", "function": "tool"} | {role: role for role in ("system", "user", "assistant", "tool")}
KINDS: dict[type, str] = {str: "a string", list: "a list", dict: "an object"}
MAX_PIXELS = 50_000_000


@dataclass(eq=False)
class Picture:
    """An image file or its bytes. Nothing is read until it is needed."""

    source: Path | bytes = field(repr=False)

    @functools.cached_property
    def image(self) -> "Image":
        from PIL import Image, ImageOps

        name = self.source if isinstance(self.source, Path) else "the image"
        file = self.source if isinstance(self.source, Path) else io.BytesIO(self.source)
        try:
            with Image.open(file, formats=["PNG", "JPEG", "WEBP", "GIF", "BMP"]) as image:
                if image.width * image.height <= MAX_PIXELS:
                    return ImageOps.exif_transpose(image).convert("RGB")
        except FileNotFoundError:
            raise InputError(f"{name} not found") from None
        except (OSError, SyntaxError, ValueError):
            raise InputError(f"{name} is corrupt, or not a PNG, JPEG, WebP, GIF or BMP") from None
        except Image.DecompressionBombError:
            pass
        raise InputError(f"{name} has more than {MAX_PIXELS:,} pixels")


@dataclass
class Conversation:
    messages: list[dict]
    tools: list[dict] = field(default_factory=list)
    where: str = ""  # such as "chats.jsonl, line 41"
    speaker: str | None = None
    row: dict | None = field(default=None, repr=False, compare=False)  # as it was written, if it came from `parse`

    def parts(self, kind: str) -> list[dict]:
        return [part for message in self.messages for part in message["content"] if part["type"] == kind]

    def read_clips(self, max_seconds: float, reason: str) -> None:
        """Decode the clips now, and give up as soon as they are known to last too long together."""
        left = max_seconds
        for clip in (part["clip"] for part in self.parts("audio")):
            clip.max_seconds = left
            with suppress(TooLong):
                left -= len(clip.waveform) / RATE
                if left >= 0:
                    continue
            raise InputError(f"the sound lasts over {max_seconds:.0f} s, {reason}; cut it up")


def transcription(clip: Clip, text: str | None) -> Conversation:
    return speech_task(TRANSCRIBE, clip, text, text)


def speech_task(instruction: str, clip: Clip, said: str | None, answer: str | None) -> Conversation:
    request = [{"type": "text", "text": instruction}, {"type": "audio", "clip": clip, "text": said}]
    messages = [{"role": "user", "content": request}]
    if answer is not None:
        messages.append({"role": "assistant", "content": [{"type": "text", "text": answer}]})
    return Conversation(messages)


def parse(row: dict, folder: Path | None, where: str, max_seconds: float = MAX_SECONDS) -> Conversation:
    """Check one chat row. Paths start at `folder`; without one the row came from the network, and may name no file."""
    with located(where):
        listed = expect(expect(row, dict, "a chat").get("messages"), list, "messages")
        if not listed:
            raise InputError("messages is empty")
        messages: list[dict] = []
        for i, message in enumerate(listed):
            with located(f"messages[{i}]"):
                messages.append(parse_message(message, messages, folder))
        tools = expect(row.get("tools") or row.get("functions") or [], list, "tools", encoded=True)
        speaker = None if row.get("speaker") is None else str(row["speaker"])
        chat = Conversation(messages, [parse_tool(tool) for tool in tools], where, speaker, row)
    for part in chat.parts("audio"):
        part["clip"].max_seconds = max_seconds
    return chat


def parse_message(message: Any, earlier: list[dict], folder: Path | None) -> dict:
    role = ROLES.get(expect(expect(message, dict, "a message").get("role"), str, "role").strip().lower())
    if role is None:
        raise InputError(f"role must be system, user, assistant or tool, not {reprlib.repr(message['role'])}")
    content = message.get("refusal") or message.get("content")
    for key in ("audio", "audios", "image", "images"):
        if role == "user" and message.get(key):
            raise InputError(f"{key} beside content is not read; make each file a part of the content")
    if role == "tool" and not isinstance(content, str) and not is_parts(content):
        content = json.dumps(content, ensure_ascii=False)  # a result that was left as data
    if content is None and role == "assistant" or content == "":
        content = []
    if isinstance(content, str):
        content = [{"type": "text", "text": content}]
    parts = [parse_part(part, folder) for part in expect(content, list, "content, if not a string,")]
    if role != "user" and any(part["type"] == "image" for part in parts):
        raise InputError(f"only the user's turns may hold images, not the {role}'s")
    parsed: dict = {"role": role, "content": parts}
    if role == "assistant":
        if reasoning := message.get("reasoning_content") or message.get("reasoning") or message.get("thinking"):
            parsed["reasoning_content"] = expect(reasoning, str, "reasoning_content")
        if calls := message.get("tool_calls") or (message.get("function_call") and [message["function_call"]]):
            calls = expect(calls, list, "tool_calls", encoded=True)
            parsed["tool_calls"] = [parse_call(call, f"call_{len(earlier)}_{i}") for i, call in enumerate(calls)]
        if 0 in (message.get("weight"), message.get("loss"), message.get("train")):  # OpenAI, ms-swift, Axolotl
            parsed["weight"] = 0
        if message.get("finish_reason") == "length":
            parsed["finish_reason"] = "length"
    if role == "tool":
        call = answered_call(message, earlier)
        parsed |= {"tool_call_id": call["id"], "name": call["function"]["name"]}
    return parsed


def is_parts(content: Any) -> bool:
    return isinstance(content, list) and {isinstance(p, dict) and p.get("type") == "text" for p in content} == {True}


def parse_part(part: Any, folder: Path | None) -> dict:
    match part:
        case {"type": "text" | "input_text" | "output_text", "text": text}:
            return {"type": "text", "text": expect(text, str, "text")}
        case {"type": "codes", "codes": [*_]}:  # voila/sequence.py checks it, since only a model knows its codec
            return dict(part)
        case {"type": "input_audio", "input_audio": {"data": str(data)}}:
            clip = Clip(from_base64(data))
        case {"type": "audio", "path": str(place)} | {"type": "audio_url", "audio_url": {"url": str(place)}}:
            clip = stretch(locate(place, folder), part)
        case {"type": "image", "path": str(place)} | {
            "type": "image_url",
            "image_url": {"url": str(place)} | str(place),
        }:
            return {"type": "image", "picture": Picture(locate(place, folder))}
        case _:
            raise InputError(
                f"{reprlib.repr(part)} is not a content part; use text, audio or image with a path, "
                "input_audio with base64 data, or image_url with a data: URL"
            )
    said = None if part.get("text") is None else expect(part["text"], str, "an audio part's text")
    timed = {"starts": word_starts(part["starts"], said)} if part.get("starts") is not None else {}
    return {"type": "audio", "clip": clip, "text": said} | timed


def word_starts(value: Any, text: str | None) -> list[float]:
    starts, words = [seconds(start, "each of starts") for start in expect(value, list, "starts")], (text or "").split()
    if len(starts) != len(words) or starts != sorted(starts):
        raise InputError(f"starts must hold one time for each of the text's {len(words)} words, in order")
    return starts


def stretch(source: Path | bytes, row: dict) -> Clip:
    """Without an offset, a duration only describes the file, often rounded down: it must not cut the last word."""
    if row.get("offset") in (None, ""):
        with suppress(InputError):  # it serves only as a check, so a duration such as "0:03" does no harm
            return Clip(source, listed_seconds=seconds(row.get("duration"), "duration"))
        return Clip(source)
    duration = None if row.get("duration") in (None, "") else seconds(row["duration"], "duration")
    return Clip(source, seconds(row["offset"], "offset"), duration)


def seconds(value: Any, name: str) -> float:
    try:
        if 0 <= float(value) < math.inf:
            return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise InputError(f"{name} must be a number of seconds, such as 1.5, not {reprlib.repr(value)}")


def locate(place: str, folder: Path | None) -> Path | bytes:
    if place.startswith("data:"):
        return from_base64(place)
    if folder is None:
        raise InputError("a request cannot name a path or a URL; send the bytes in base64")
    if "://" in place:
        raise InputError(f"{place} is a URL; download it and give its path")
    return folder / place.strip().replace("\\", "/")


def from_base64(data: str) -> bytes:
    try:
        return base64.b64decode("".join(data.rpartition("base64,")[2].split()), validate=True)
    except ValueError:
        raise InputError("the data is not base64") from None


def parse_call(call: Any, spare_id: str) -> dict:
    function = expect(expect(call, dict, "a tool call").get("function", call), dict, "a tool call's function")
    name = expect(function.get("name"), str, "a tool call's name")
    arguments = expect(function.get("arguments") or {}, dict, f"the arguments of {name}", encoded=True)
    call_id = expect(call.get("id") or spare_id, str, "a tool call's id")
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def answered_call(result: dict, earlier: list[dict]) -> dict:
    """The latest call with the result's id; failing that, the first that still waits for a result of this name."""
    answered = set()
    for message in reversed(earlier):
        answered.add(message.get("tool_call_id"))
        calls = message.get("tool_calls", [])
        fitting = [call for call in calls if call["id"] == result.get("tool_call_id")] or [
            call
            for call in calls
            if call["id"] not in answered and result.get("name") in (None, call["function"]["name"])
            if not result.get("tool_call_id")
        ]
        if fitting:
            return fitting[0]
    raise InputError("this tool result answers no earlier tool call; check its tool_call_id")


def parse_tool(tool: Any) -> dict:
    function = expect(expect(tool, dict, "a tool").get("function", tool), dict, "a tool's function")
    name = expect(function.get("name"), str, "a tool's name")
    description = expect(function.get("description") or "", str, f"the description of {name}")
    schema = function.get("parameters") or {"type": "object", "properties": {}}
    schema = expect(schema, dict, f"the parameters of {name}", encoded=True)
    expect(json.dumps(schema, ensure_ascii=False, default=str), str, f"the parameters of {name}")
    return {"type": "function", "function": {"name": name, "description": description, "parameters": schema}}


def expect(value: Any, kind: type, name: str, encoded: bool = False) -> Any:
    """Return `value` if it is a `kind`. With `encoded`, it may also be a string that holds one as JSON."""
    if encoded and isinstance(value, str):
        with located(name):
            value = shallow(from_json(value))
    if not isinstance(value, kind):
        raise InputError(f"{name} is missing" if value is None else f"{name} must be {KINDS[kind]}, not {value!r:.60}")
    if isinstance(value, str) and value.encode(errors="ignore").decode() != value:
        raise InputError(f"{name} holds half of a surrogate pair, which is not text")
    return value


def from_json(text: str, **options: Any) -> Any:
    try:
        return json.loads(text, **options)
    except (ValueError, RecursionError) as error:
        raise InputError(f"not valid JSON ({str(error).replace('line 1 ', '')})") from None
