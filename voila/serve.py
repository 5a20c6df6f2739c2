"""A duplex call behind the Realtime protocol, so that serve.py and its page run Voila as they run any model.

The caller's sound is the clock: each 80 ms that comes in lets 80 ms go out, so a client must send its silences too.
The model takes its own turns, and the events that would manage them are refused.
"""

import asyncio
import base64
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from support.formats.conversation import expect, from_base64
from support.server.protocol import PCM, Refusal, Settings, new_id, pick, take_event, write_event
from voila.codec import FRAME, LEVELS
from voila.duplex import Call, FrameOutput
from voila.model import TEMPERATURE
from voila.speak import VoilaPipeline

MAX_PERSONA = 10_000  # characters


class Host:
    """What all calls share."""

    def __init__(self, name: str, pipeline: VoilaPipeline, voice: str = "", temperature: float | None = None) -> None:
        self.name, self.pipeline, self.thread = name, pipeline, ThreadPoolExecutor(1, "model")
        self.voice = voice or pipeline.default_voice
        self.temperature = TEMPERATURE if temperature is None else temperature

    def warm_up(self) -> None:
        call = self.call(self.voice)
        call.hear(np.zeros(FRAME, np.float32))
        call.sound(FrameOutput(codes=(0,) * LEVELS))

    def call(self, voice: str, persona: str = "") -> Call:
        """A client's voice is only ever a name in the library, never a path."""
        chat = self.pipeline.chat
        return Call(chat, self.pipeline.codec, chat.voice(voice), persona, self.temperature)


class DuplexSession:
    def __init__(self, host: Host, send: Callable[[str], None]) -> None:
        self.host, self.send, self.id, self.voice, self.persona = host, send, new_id("sess"), host.voice, ""
        self.call, self.odd_byte = host.call(self.voice), b""
        self.reply: dict = {}  # the ids of the one that is being spoken
        self.transcript = ""
        self.describe("session.created")

    def emit(self, kind: str, **fields: object) -> None:
        self.send(write_event(kind, **fields))

    def describe(self, kind: str) -> None:
        settings = Settings(self.persona, detection=None).describe(self.host.name, self.voice)
        self.emit(kind, session={"id": self.id} | settings)

    async def receive(self, data: bytes) -> None:
        await take_event(data, self.handle, self.send)

    async def handle(self, event: dict) -> None:
        if event.get("type") == "input_audio_buffer.append":
            await self.append(from_base64(expect(event.get("audio"), str, "audio")))
        elif event.get("type") == "session.update":
            self.update(expect(event.get("session"), dict, "session"))
        else:
            raise Refusal("invalid_event", "a duplex model takes only input_audio_buffer.append and session.update")

    def update(self, fields: dict) -> None:
        """Another voice or persona starts the call afresh, since they open its context."""
        for side in ("input", "output"):
            pick(fields, f"audio.{side}.format.type", None, [PCM.type])
            pick(fields, f"audio.{side}.format.rate", None, [PCM.rate])
        voice, persona = (
            pick(fields, "audio.output.voice", self.voice, str),
            pick(fields, "instructions", self.persona, str),
        )
        if len(persona) > MAX_PERSONA:
            raise Refusal("invalid_value", f"instructions may have {MAX_PERSONA} characters")
        if (voice, persona) != (self.voice, self.persona):
            self.call, self.voice, self.persona = self.host.call(voice, persona), voice, persona
            self.tell(FrameOutput(), np.zeros(0))
        self.describe("session.updated")

    async def append(self, sound: bytes) -> None:
        def work(samples: np.ndarray) -> list[tuple[FrameOutput, np.ndarray]]:
            return [(output, self.call.sound(output)) for output in self.call.hear(samples)]

        sound = self.odd_byte + sound
        samples, self.odd_byte = PCM.decode(sound), sound[len(sound) // 2 * 2 :]
        for start in range(0, len(samples), FRAME):  # a frame at a time, since other callers are waiting
            loop = asyncio.get_running_loop()
            for output, waveform in await loop.run_in_executor(self.host.thread, work, samples[start : start + FRAME]):
                self.tell(output, waveform)

    def tell(self, output: FrameOutput, waveform: np.ndarray) -> None:
        if output.codes and not self.reply:
            ids = {"response_id": new_id("resp"), "item_id": new_id("item")}
            self.reply, self.transcript = ids | {"output_index": 0, "content_index": 0}, ""
            self.emit("response.created", response=self.response("in_progress"))
            self.emit("conversation.item.added", item=self.item("in_progress"))
        if output.codes and output.text:
            text = output.text if self.transcript else output.text.lstrip()
            self.transcript += text
            self.emit("response.output_audio_transcript.delta", **self.reply, delta=text)
        if output.codes:
            self.emit(
                "response.output_audio.delta", **self.reply, delta=base64.b64encode(PCM.encode(waveform)).decode()
            )
        elif self.reply:
            self.emit("response.output_audio.done", **self.reply)
            self.emit("response.done", response=self.response("completed") | {"output": [self.item("completed")]})
            self.reply = {}

    def item(self, status: str) -> dict:
        content = [{"type": "output_audio", "transcript": self.transcript}]
        return {
            "id": self.reply["item_id"],
            "type": "message",
            "role": "assistant",
            "status": status,
            "content": content,
        }

    def response(self, status: str) -> dict:
        return {"id": self.reply["response_id"], "object": "realtime.response", "status": status, "output": []}

    def close(self) -> None:
        """Nothing runs between two events, so there is nothing to stop."""
