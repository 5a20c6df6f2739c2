"""One answer, in two halves: a `Draft` works it out in private, and a `Response` tells the client.

That split is what lets the server use the pause (ours). A draft starts when the caller falls silent. If they go
on, it is thrown away, and nobody knows. If they have finished, its first clause is already waiting as sound.
"""

import asyncio
import base64
import json
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass

from generate import Context
from support.formats.chat import Slot, Token
from support.server.engine import Engine, Job, TooLong
from support.server.history import History, Item, as_chat, older_half
from support.server.protocol import EFFORTS, Settings, describe_error, new_id, offered
from voice import Voice, clause_end

CHUNK_MS = 100
PROMPT_SHARE = 0.75  # of the context: the rest is for the reply


@dataclass
class Assistant:
    """What all conversations share. None of it remembers any of them."""

    name: str
    engine: Engine
    voice: Voice
    temperature: float = 0.0
    thinking: bool = False
    lead_s: float = 0.5  # how far sound is sent ahead of its playing: some clients cannot take back what they have
    drafts: bool = True  # whether to work during pauses


def launch(work: Coroutine) -> asyncio.Task:
    """A cancelled task keeps its frames, and so a KV cache, until it is asked how it ended. So ask at once."""

    def ask(task: asyncio.Task) -> None:
        with suppress(asyncio.CancelledError):
            if task.cancelled():
                task.result()

    task = asyncio.create_task(work)
    task.add_done_callback(ask)
    return task


class Draft:
    def __init__(self, assistant: Assistant, context: Context, items: list[Item], settings: Settings) -> None:
        self.assistant, self.items, self.settings = assistant, list(items), settings
        self.question = as_chat(items, settings)
        self.job = Job([], context, settings.max_tokens, assistant.temperature)
        self.forgotten: list[Item] = []
        self.pieces: asyncio.Queue[tuple[str, bytes] | None] = asyncio.Queue()  # text and its sound, then None
        self.task = launch(self.write())
        self.task.add_done_callback(lambda _: self.pieces.put_nowait(None))

    def answers(self, items: list[Item], settings: Settings) -> bool:
        return settings == self.settings and as_chat(items, settings) == self.question

    def fit(self) -> list[Token]:
        """The prompt, without as many of the oldest turns as it takes."""
        engine, thinking = self.assistant.engine, self.settings.effort in EFFORTS[2:]
        while True:
            kept = [item for item in self.items if item not in self.forgotten]
            older = older_half(kept)
            try:
                prompt = engine.prompt(as_chat(kept, self.settings), thinking)
                if len(prompt) <= PROMPT_SHARE * engine.limit or not older:
                    return prompt
            except TooLong:
                if not older:
                    raise
            self.forgotten += older

    async def write(self) -> list[dict]:
        """Fill `pieces`, and return the tool calls."""
        engine, voice, settings = self.assistant.engine, self.assistant.voice, self.settings
        tools, must_call = offered(settings.tools, settings.tool_choice)
        self.job.prompt, self.job.tokens = await asyncio.to_thread(self.fit), engine.opening(tools, must_call)
        aloud, said = settings.modality == "audio", 0
        with engine.running(self.job, has_tools=aloud or bool(tools)) as replies:  # even a stray call is never spoken
            async for reply, finished in replies:
                while (end := clause_end(reply.content, said, finished) if aloud else len(reply.content)) > said:
                    await self.pieces.join()  # one clause ahead is enough, and leaves the cores to other callers
                    text, said = reply.content[said:end], end
                    sound = await voice.say(text, settings.speed, settings.speaks) if aloud else b""
                    self.pieces.put_nowait((text, sound))
        return reply.calls if tools else []


class Response:
    def __init__(self, draft: Draft, history: History, metadata: dict | None, ended: Callable[[], None]) -> None:
        self.draft, self.history, self.emit, self.metadata, self.ended = draft, history, history.emit, metadata, ended
        self.id, self.kind = new_id("resp"), draft.settings.modality
        # What the protocol calls a message's words, and the events that carry them.
        self.key = "transcript" if self.kind == "audio" else "text"
        self.stream = "response.output_audio_transcript" if self.kind == "audio" else "response.output_text"
        self.output: list[Item] = []
        self.message: Item | None = None  # while it is open
        self.playing_until = 0.0
        self.emit("response.created", response=self.describe("in_progress", None))
        self.task = launch(self.deliver())

    async def deliver(self) -> None:
        try:
            while piece := await self.draft.pieces.get():
                self.draft.pieces.task_done()
                await self.say(*piece)
            calls = await self.draft.task
        except Exception as error:
            return self.end("failed", error=describe_error(error))
        complete = self.draft.job.finish == "stop"
        self.close_message("completed" if complete else "incomplete")
        for call in calls:  # no await from here on: a client sees all the calls and the end together
            self.call(call["name"], json.dumps(call["arguments"]))
        return self.end("completed") if complete else self.end("incomplete", reason="max_output_tokens")

    async def say(self, text: str, sound: bytes) -> None:
        if self.message is None:
            self.message = self.open({"type": "message", "role": "assistant", "content": []})
            self.message.wire["content"].append({"type": f"output_{self.kind}", self.key: ""})
            self.tell_part("response.content_part.added", part={"type": self.kind, self.key: ""})
        self.message.wire["content"][0][self.key] += text
        self.tell_part(f"{self.stream}.delta", delta=text)
        per_ms = self.draft.settings.speaks.bytes_per_ms
        if self.kind == "audio":
            self.message.clauses.append((text, len(sound) / per_ms))
        for start in range(0, len(sound), CHUNK_MS * per_ms):
            chunk = sound[start : start + CHUNK_MS * per_ms]
            self.tell_part("response.output_audio.delta", delta=base64.b64encode(chunk).decode())
            self.playing_until = max(self.playing_until, time.monotonic()) + len(chunk) / per_ms / 1000
            await asyncio.sleep(max(0, self.playing_until - time.monotonic() - self.draft.assistant.lead_s))

    def close_message(self, status: str) -> None:
        if self.message:
            words = {self.key: self.message.wire["content"][0][self.key]}
            if self.kind == "audio":
                self.tell_part("response.output_audio.done")
            self.tell_part(f"{self.stream}.done", **words)
            self.tell_part("response.content_part.done", part={"type": self.kind, **words})
            self.close(self.message, status)
            self.message = None

    def call(self, name: str, arguments: str) -> None:
        item = self.open({"type": "function_call", "name": name, "call_id": new_id("call"), "arguments": ""})
        item.wire["arguments"], ids = arguments, {"item_id": item.id, "call_id": item.wire["call_id"]}
        self.tell("response.function_call_arguments.delta", **ids, delta=arguments)
        self.tell("response.function_call_arguments.done", **ids, name=name, arguments=arguments)
        self.close(item, "completed")

    def open(self, wire: dict) -> Item:
        self.output.append(item := Item(wire | {"status": "in_progress"}))
        self.tell("response.output_item.added", item=item.wire)
        self.history.add(item)
        self.history.announce("added", item)
        return item

    def close(self, item: Item, status: str) -> None:
        item.wire["status"] = status
        self.history.announce("done", item)
        self.tell("response.output_item.done", item=item.wire)

    def end(self, status: str, **details: object) -> None:
        """Stop at once, and close whatever is open: the next response may start in the very next line."""
        self.task.cancel()
        self.draft.task.cancel()
        self.close_message("incomplete")
        self.history.remove(self.draft.forgotten)
        described = self.describe(status, {"type": status, **details} if details else None)
        self.emit("response.done", response=described | {"usage": self.usage()})
        self.ended()

    def tell(self, kind: str, **fields: object) -> None:
        self.emit(kind, response_id=self.id, output_index=len(self.output) - 1, **fields)

    def tell_part(self, kind: str, **fields: object) -> None:
        self.tell(kind, item_id=self.output[-1].id, content_index=0, **fields)

    def describe(self, status: str, details: dict | None) -> dict:
        return {
            "id": self.id,
            "object": "realtime.response",
            "status": status,
            "status_details": details,
            "output": [item.wire for item in self.output],
            "output_modalities": [self.kind],
            "metadata": self.metadata,
        }

    def usage(self) -> dict:
        job = self.draft.job
        read, written, heard = len(job.prompt), len(job.tokens), sum(isinstance(token, Slot) for token in job.prompt)
        return {
            "total_tokens": read + written,
            "input_tokens": read,
            "output_tokens": written,
            "input_token_details": {"text_tokens": read - heard, "audio_tokens": heard, "cached_tokens": job.cached},
            "output_token_details": {"text_tokens": written, "audio_tokens": 0},
        }
