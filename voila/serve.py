"""A duplex call behind the Realtime protocol, so that serve.py and its page run Voila as they run any model.

The caller's sound is the clock: each 80 ms that comes in lets 80 ms go out, so a client must send its silences too.
The model takes its own turns, and the events that would manage them are refused.
"""

import asyncio
import base64
import statistics
import time
import timeit
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch

from support.server.protocol import PCM, BaseSession, Refusal, Send, Settings, new_id, pick
from voila.codec import FRAME, FRAME_SECONDS
from voila.duplex import Call, FrameOutput
from voila.model import TEMPERATURE
from voila.speak import VoilaPipeline

MAX_PERSONA = 10_000  # characters
LOAD = 0.7  # the share of the model's thread that calls may fill. Words, and a longer context, take the rest.
IDLE_S = 2  # a call that has sent no sound for so long gives up its place


class DuplexFactory:
    """The session factory. All calls share its model."""

    def __init__(self, model: str, voice: str | None, temperature: float | None) -> None:
        self.name, self.pipeline = Path(model).name, VoilaPipeline(model)
        self.voice = voice or self.pipeline.default_voice
        self.temperature = TEMPERATURE if temperature is None else temperature
        self.thread = ThreadPoolExecutor(1, "model")
        self.max_calls = 1  # until `warm_up` has timed a frame
        self.last_heard: dict[str, float] = {}  # of each call that has a place

    def new_session(self, send: Send) -> "DuplexSession":
        return DuplexSession(self, send)

    def describe(self) -> dict:
        voices = dict.fromkeys([self.voice, *self.pipeline.model.library.names()[:1000]])
        return {"id": self.name, "tools": [], "examples": [], "voices": list(voices)}

    def routes(self) -> list:
        return []

    async def warm_up(self) -> None:
        """Time the dearest kind of frame, in which the model speaks, to learn how many calls can keep up."""
        call, model = self.call(self.voice), self.pipeline.model

        @torch.inference_mode()
        def one_frame() -> None:
            call.hear(np.zeros(FRAME, np.float32))
            [codes] = model.audio_transformer.sample(model.head[:1], self.temperature)
            call.sound(FrameOutput(codes=codes))

        timed = partial(timeit.repeat, one_frame, repeat=16, number=1)
        seconds = statistics.median(await asyncio.get_running_loop().run_in_executor(self.thread, timed))
        self.max_calls = max(1, int(LOAD * FRAME_SECONDS / seconds))
        print(f"An 80 ms frame takes {1000 * seconds:.0f} ms here, so the most calls at once is {self.max_calls}.")

    def admit(self, session: str) -> None:
        """One call too many would make every call fall behind. A page that is only open takes no place."""
        now = time.monotonic()
        self.last_heard = {name: then for name, then in self.last_heard.items() if now - then < IDLE_S}
        if session not in self.last_heard and len(self.last_heard) >= self.max_calls:
            raise Refusal("too_many_calls", f"this server can keep up with {self.max_calls} at once; try again later")
        self.last_heard[session] = now

    def call(self, voice: str, persona: str = "") -> Call:
        """A client's voice is only ever a name in the library, never a path."""
        chat = self.pipeline.chat
        return Call(chat, self.pipeline.codec, chat.voice(voice), persona, self.temperature)


class DuplexSession(BaseSession):
    def __init__(self, factory: DuplexFactory, send: Send) -> None:
        self.factory, self.call, self.odd_byte = factory, factory.call(factory.voice), b""
        self.reply: dict = {}  # the ids of the one that is being spoken
        self.transcript = ""
        super().__init__(send, factory.name, factory.voice, Settings(detection=None))

    def handle(self, event: dict) -> None:
        message = "a duplex model takes only input_audio_buffer.append and session.update"
        raise Refusal("invalid_event", message)

    def update(self, fields: dict) -> None:
        """Another voice or persona starts the call afresh, since they open its context."""
        for side in ("input", "output"):
            pick(fields, f"audio.{side}.format.type", None, [PCM.type])
            pick(fields, f"audio.{side}.format.rate", None, [PCM.rate])
        voice = pick(fields, "audio.output.voice", self.voice, str)
        persona = pick(fields, "instructions", self.settings.instructions, str)
        if len(persona) > MAX_PERSONA:
            raise Refusal("invalid_value", f"instructions may have {MAX_PERSONA} characters")
        if (voice, persona) != (self.voice, self.settings.instructions):
            self.call = self.factory.call(voice, persona)
            self.voice, self.settings = voice, Settings(persona, detection=None)
            self.send_frame(FrameOutput(), np.zeros(0))

    async def hear(self, sound: bytes) -> None:
        def work(samples: np.ndarray) -> list[tuple[FrameOutput, np.ndarray]]:
            return [(output, self.call.sound(output)) for output in self.call.hear(samples)]

        sound = self.odd_byte + sound
        samples, self.odd_byte = PCM.decode(sound), sound[len(sound) // 2 * 2 :]
        loop = asyncio.get_running_loop()
        for start in range(0, len(samples), FRAME):  # a frame at a time, so that others get a turn
            self.factory.admit(self.id)
            frame = samples[start : start + FRAME]
            for output, waveform in await loop.run_in_executor(self.factory.thread, work, frame):
                self.send_frame(output, waveform)

    def close(self) -> None:
        self.factory.last_heard.pop(self.id, None)

    def send_frame(self, output: FrameOutput, waveform: np.ndarray) -> None:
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
            sound = base64.b64encode(PCM.encode(waveform)).decode()
            self.emit("response.output_audio.delta", **self.reply, delta=sound)
        elif self.reply:
            self.emit("response.output_audio.done", **self.reply)
            self.emit("response.done", response=self.response("completed") | {"output": [self.item("completed")]})
            self.reply = {}

    def item(self, status: str) -> dict:
        content = [{"type": "output_audio", "transcript": self.transcript}]
        message = {"type": "message", "role": "assistant", "status": status, "content": content}
        return {"id": self.reply["item_id"]} | message

    def response(self, status: str) -> dict:
        response = {"object": "realtime.response", "status": status, "output": []}
        return {"id": self.reply["response_id"]} | response
