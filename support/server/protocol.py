"""What comes over the wire, checked once: JSON, raw audio, and the settings of an OpenAI Realtime session.

Clients send many fields that mean nothing here, such as the names of voices. Those are ignored. A field that we
do use must be right, or the whole event is refused and nothing changes.
"""

import functools
import io
import json
import logging
import reprlib
import secrets
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Protocol

import numpy as np
import soundfile

from support.formats.config import InputError
from support.formats.conversation import expect, from_base64, from_json, parse_tool, shallow
from support.formats.tool_calls import write_tools
from support.server.engine import MAX_REPLY_TOKENS

MAX_AUDIO_SECONDS = 300
MAX_JSON_VALUES = 200_000
BOOLEAN = [False, True]
EFFORTS = ["none", "minimal", "low", "medium", "high", "xhigh"]  # the first two mean no thinking
SILENCE_MS = {"low": 1000, "medium": 500, "auto": 500, "high": 300}  # stands in for semantic_vad's eagerness

Send = Callable[[str], None]  # hands one event to the client, without waiting


class Refusal(InputError):
    """An error that clients recognise by its code."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


def describe_error(error: Exception) -> dict:
    if isinstance(error, InputError):
        code = getattr(error, "code", "invalid_value")
        return {"type": "invalid_request_error", "code": code, "message": str(error), "param": None}
    logging.error("a request failed", exc_info=error)
    return {"type": "server_error", "code": "server_error", "message": "see the server's log", "param": None}


def new_id(kind: str) -> str:
    return f"{kind}_{secrets.token_hex(10)}"


def read_json(data: bytes) -> dict:
    if sum(map(data.count, b",[{")) > MAX_JSON_VALUES:
        raise InputError(f"the JSON has more than {MAX_JSON_VALUES:,} commas and brackets")
    parsed = from_json(data.decode(errors="replace"), parse_constant=str)  # a bare NaN must not be echoed
    return shallow(expect(parsed, dict, "the message"))


def pick(source: Any, path: str, default: Any, allowed: type | list | tuple[float, float]) -> Any:
    """The value at a dotted path, unless it is missing or null. `allowed` is a type, the choices, or a range."""
    for key in path.split("."):
        source = expect(source, dict, f"the parent of {key} in {path}").get(key)
        if source is None:
            return default
    if isinstance(allowed, type):
        return expect(source, allowed, path)
    if isinstance(allowed, list):
        if source not in allowed:
            raise InputError(f"{path} must be {' or '.join(map(repr, allowed))}, not {reprlib.repr(source)}")
        return allowed[allowed.index(source)]
    low, high = allowed
    if type(source) not in (int, float) or not low <= source <= high:
        raise InputError(f"{path} must be a number from {low} to {high}, not {reprlib.repr(source)}")
    return type(low)(source)


def offered(tools: list[dict], choice: Any) -> tuple[list[dict], bool]:
    """The tools that a `tool_choice` leaves, and whether one of them has to be called."""
    write_tools(tools)  # a bad schema fails now, rather than in every later prompt
    if choice in (None, "auto", "none"):
        return [] if choice == "none" else tools, False
    if choice != "required":
        name = parse_tool(expect(choice, dict, "tool_choice, if not auto, none or required,"))["function"]["name"]
        tools = [tool for tool in tools if tool["function"]["name"] == name]
    if not tools:
        raise InputError("tool_choice asks for a tool that is not in tools")
    return tools, True


@dataclass(frozen=True)
class Format:
    """Headerless mono samples."""

    type: str
    subtype: str  # libsndfile's name
    rate: int
    width: int  # bytes in a sample

    @property
    def bytes_per_ms(self) -> int:
        return self.rate * self.width // 1000

    @functools.cached_property
    def levels(self) -> np.ndarray:
        codes = io.BytesIO(np.arange(256**self.width, dtype=f"<u{self.width}").tobytes())
        layout = {"samplerate": self.rate, "channels": 1, "subtype": self.subtype, "endian": "LITTLE"}
        return soundfile.read(codes, dtype="float32", format="RAW", **layout)[0]

    def decode(self, data: bytes | bytearray) -> np.ndarray:
        return self.levels[np.frombuffer(data, f"<u{self.width}", len(data) // self.width)]

    def encode(self, waveform: np.ndarray) -> bytes:
        file = io.BytesIO()
        soundfile.write(file, waveform.clip(-1, 1), self.rate, self.subtype, "LITTLE", "RAW")
        return file.getvalue()

    def describe(self) -> dict:
        return {"type": self.type} | ({"rate": self.rate} if self is PCM else {})


PCM = Format("audio/pcm", "PCM_16", 24_000, 2)
FORMATS = {f.type: f for f in (PCM, Format("audio/pcmu", "ULAW", 8000, 1), Format("audio/pcma", "ALAW", 8000, 1))}


def pick_format(source: dict, path: str, default: Format) -> Format:
    chosen = FORMATS[pick(source, f"{path}.type", default.type, [*FORMATS])]
    pick(source, f"{path}.rate", None, [chosen.rate])
    return chosen


@dataclass(frozen=True)
class Detection:
    threshold: float = 0.5
    prefix_padding_ms: int = 300
    silence_duration_ms: int = 500
    create_response: bool = True
    interrupt_response: bool = True

    def updated(self, new: dict) -> "Detection":
        semantic = pick(new, "type", None, ["server_vad", "semantic_vad"]) == "semantic_vad"
        silence_ms = SILENCE_MS[pick(new, "eagerness", "auto", [*SILENCE_MS])] if semantic else self.silence_duration_ms
        return Detection(
            pick(new, "threshold", self.threshold, (0.0, 1.0)),
            pick(new, "prefix_padding_ms", self.prefix_padding_ms, (0, 10_000)),
            pick(new, "silence_duration_ms", silence_ms, (0, 10_000)),
            pick(new, "create_response", self.create_response, BOOLEAN),
            pick(new, "interrupt_response", self.interrupt_response, BOOLEAN),
        )


@dataclass(frozen=True)
class Settings:
    instructions: str = ""
    tools: list[dict] = field(default_factory=list)
    tool_choice: str | dict = "auto"
    modality: str = "audio"
    max_tokens: int = MAX_REPLY_TOKENS
    effort: str = "none"
    input_format: Format = PCM
    output_format: Format = PCM
    speed: float = 1.0
    transcribes: bool = False
    detection: Detection | None = Detection()

    @property
    def thinking(self) -> bool:
        return self.effort in EFFORTS[2:]

    def updated(self, new: dict) -> "Settings":
        """With the fields of a session.update, or those that one response.create overrides."""
        if beta := new.keys() & {"input_audio_format", "output_audio_format", "turn_detection"}:
            raise InputError(f"{min(beta)} is from the beta protocol; it now goes under audio.input or audio.output")
        unlimited = new.get("max_output_tokens") == "inf"
        lengths = (1, MAX_REPLY_TOKENS)
        settings = replace(
            self,
            instructions=pick(new, "instructions", self.instructions, str),
            tools=[parse_tool(tool) for tool in pick(new, "tools", self.tools, list)],
            tool_choice=new.get("tool_choice") or self.tool_choice,
            modality=pick(new, "output_modalities", [self.modality], [["audio"], ["text"]])[0],
            max_tokens=MAX_REPLY_TOKENS if unlimited else pick(new, "max_output_tokens", self.max_tokens, lengths),
            effort=pick(new, "reasoning.effort", self.effort, EFFORTS),
            input_format=pick_format(new, "audio.input.format", self.input_format),
            output_format=pick_format(new, "audio.output.format", self.output_format),
            speed=pick(new, "audio.output.speed", self.speed, (0.25, 1.5)),
        )
        offered(settings.tools, settings.tool_choice)
        audio_input = pick(new, "audio.input", {}, dict)  # for these two, null means off
        if "transcription" in audio_input:
            settings = replace(settings, transcribes=audio_input["transcription"] is not None)
        if "turn_detection" in audio_input:
            asked, old = audio_input["turn_detection"], self.detection or Detection()
            settings = replace(settings, detection=None if asked is None else old.updated(asked))
        return settings

    def describe(self, model: str, voice: str) -> dict:
        audio_input = {
            "format": self.input_format.describe(),
            "transcription": {"model": model} if self.transcribes else None,
            "turn_detection": self.detection and {"type": "server_vad", **asdict(self.detection)},
        }
        audio_output = {"format": self.output_format.describe(), "voice": voice, "speed": self.speed}
        return {
            "type": "realtime",
            "object": "realtime.session",
            "model": model,
            "instructions": self.instructions,
            "tools": [{"type": "function", **tool["function"]} for tool in self.tools],
            "tool_choice": self.tool_choice,
            "output_modalities": [self.modality],
            "max_output_tokens": self.max_tokens,
            "audio": {"input": audio_input, "output": audio_output},
        }


class BaseSession:
    """The envelope of a Realtime session, whether its model takes turns (serve.py) or is duplex (Voila)."""

    def __init__(self, send: Send, name: str, voice: str, settings: Settings) -> None:
        self.id, self.send = new_id("sess"), send
        self.name, self.voice, self.settings = name, voice, settings
        self.describe("session.created")

    def emit(self, kind: str, **fields: object) -> None:
        self.send(json.dumps({"type": kind, "event_id": new_id("event"), **fields}))

    def describe(self, kind: str) -> None:
        self.emit(kind, session={"id": self.id} | self.settings.describe(self.name, self.voice))

    async def receive(self: Any, data: bytes) -> None:
        """Pass an event to the subclass's `hear`, `update` or `handle`. A bad one gets an `error` event."""
        event_id = None
        try:
            event = read_json(data)
            event_id = pick(event, "event_id", None, str)
            if event.get("type") == "input_audio_buffer.append":
                await self.hear(from_base64(expect(event.get("audio"), str, "audio")))
            elif event.get("type") == "session.update":
                self.update(expect(event.get("session"), dict, "session"))
                self.describe("session.updated")
            else:
                self.handle(event)
        except Exception as error:
            self.emit("error", error=describe_error(error) | {"event_id": event_id})

    def close(self) -> None:
        """Stop whatever runs between events."""


class SessionFactory(Protocol):
    def new_session(self, send: Send) -> BaseSession: ...
    def describe(self) -> dict: ...  # for /v1/models
    def routes(self) -> list: ...  # besides the page, /v1/models and /v1/realtime
    async def warm_up(self) -> None: ...
