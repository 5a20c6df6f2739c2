"""What the server's tests share: a tiny model that says what it is told to, and a caller who checks every event."""

import base64
import functools
import json
import shutil

import numpy as np
import pydantic
from openai.types.realtime import RealtimeServerEvent
from tiny import eventually, tiny_model

from serve import Pipeline
from support.formats.chat import Slot
from support.server.engine import Engine
from support.server.protocol import PCM
from support.synthesis import tts

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
EVENT = pydantic.TypeAdapter(RealtimeServerEvent)
TIMER = {
    "type": "function",
    "name": "timer",
    "description": "Start a timer.",
    "parameters": {"type": "object", "properties": {"minutes": {"type": "integer"}}, "required": ["minutes"]},
}
CALL = '<call>timer{"minutes": 5}'
STORY = "Once there was a fox. It lived in a deep dark wood. Every night it went down to the river. The end."


class Scripted(Engine):
    """The real forward pass and caches, but the reply is `script(prompt)`. In a prompt's text, ~ is a slot."""

    def __init__(self, script, context_tokens=2048, **options):
        super().__init__(tiny_model(), context_tokens, "tiny", **options)
        self.script, self.prompt_text, self.largest_batch = script, "", 0

    def show(self, tokens):
        return self.model.tokenizer.decode([ord("~") if isinstance(token, Slot) else token for token in tokens])

    def step(self, batch):
        self.largest_batch = max(self.largest_batch, len(batch))
        super().step(batch)
        return [[self.line(job)] for job in batch]

    def line(self, job):
        prompt = self.show(job.context.tokens[: len(job.prompt)])
        if "Transcribe: " in prompt:
            text = "Set a timer."
        else:
            self.prompt_text, text = prompt, self.script(prompt)
        return [*text.encode(), *self.model.tokenizer.stops][len(job.tokens)]


def butler(prompt):
    """Calls the timer if there is one, and then confirms it."""
    if "<|im_start|>tool" in prompt.rpartition("<|im_start|>user")[2]:
        return "Timer set."
    return CALL if "timer(" in prompt else "Hello."


def scripted(script=butler, context_tokens=2048, lead_s=1000.0, **options):
    engine = Scripted(script if callable(script) else lambda _: script, context_tokens)
    return Pipeline(engine, "espeak:en-us", lead_s=lead_s, **options)


@functools.cache
def speech(text="Set a timer for five minutes.", format=PCM):
    return format.encode(tts.speak(text, "espeak:en-us+f3", rate=format.rate))


def silence(ms, format=PCM):
    return format.encode(np.zeros(format.rate * ms // 1000))


def b64(data):
    return base64.b64encode(data).decode()


def user_text(text, **fields):
    return {"type": "message", "role": "user", "content": [{"type": "input_text", "text": text}], **fields}


class Caller:
    """A session with no socket. Every event that it sends must be one of the SDK's types."""

    def __init__(self, pipeline):
        self.events, self.invalid, self.read, self.engine = [], [], 0, pipeline.engine
        self.session = pipeline.new_session(self.note)

    def note(self, text):
        self.events.append(json.loads(text))
        try:
            EVENT.validate_python(self.events[-1])
        except pydantic.ValidationError:
            self.invalid.append(text)

    def all(self, kind):
        assert not self.invalid
        return [event for event in self.events if event["type"].endswith(kind)]

    async def next(self, kind):
        """The first such event after the one that was last waited for."""
        await eventually(lambda: any(event["type"].endswith(kind) for event in self.events[self.read :]))
        assert not self.invalid
        self.read = next(i + 1 for i, e in enumerate(self.events) if i >= self.read and e["type"].endswith(kind))
        return self.events[self.read - 1]

    async def done(self):
        return (await self.next("response.done"))["response"]

    async def send(self, kind, **fields):
        await self.session.receive(json.dumps({"type": kind, **fields}).encode())

    async def set(self, **fields):
        await self.send("session.update", session=fields)

    async def detect(self, detection):
        await self.set(audio={"input": {"turn_detection": detection}})

    async def play(self, sound, size=960):
        for start in range(0, len(sound), size):
            await self.send("input_audio_buffer.append", audio=b64(sound[start : start + size]))

    async def speak(self, *text):
        await self.play(speech(*text) + silence(800))

    async def write(self, text, **options):
        await self.send("conversation.item.create", item=user_text(text))
        await self.send("response.create", response=options)

    async def ask(self, text, **options):
        await self.write(text, **options)
        return await self.done()


def words(response):
    parts = [part for item in response["output"] for part in item.get("content", [])]
    return "".join(part.get("text") or part["transcript"] for part in parts)
