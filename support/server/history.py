"""A Realtime conversation is a list of items, which the client may edit at any time. The model reads it as a chat.

Nothing here knows about the KV cache. After any edit, the next prompt simply has less in common with the last.
"""

import asyncio
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field

from support.formats import audio
from support.formats.audio import RATE, Clip
from support.formats.chat import Token
from support.formats.config import InputError
from support.formats.conversation import Conversation, expect, from_base64, parse_call
from support.server.engine import Engine, TooLong, launch
from support.server.protocol import MAX_AUDIO_SECONDS, Format, Refusal, Settings, describe_error, new_id, offered, pick

MAX_ITEMS, MAX_BYTES = 1000, 64 * 2**20
MAX_ITEM_BYTES = 2**20  # an item is echoed twice, and the queue of output is bounded
PROMPT_SHARE = 0.75  # of the context: the rest is for the reply
PARTS = {"system": ["input_text"], "user": ["input_text", "input_audio"], "assistant": ["output_text", "output_audio"]}


@dataclass(eq=False)
class Item:
    wire: dict  # as the client sees it
    clips: dict[int, Clip] = field(default_factory=dict)  # by their place in the content
    clauses: list[tuple[str, float]] = field(default_factory=list)  # of a spoken reply: the text, and its ms of sound

    def __post_init__(self) -> None:
        self.wire = {"id": new_id("item"), "object": "realtime.item", "status": "completed"} | self.wire
        self.id, self.kind = self.wire["id"], self.wire.get("role", self.wire["type"])
        self.size = len(json.dumps(self.wire)) + sum(clip.waveform.nbytes for clip in self.clips.values())

    def parts(self) -> list[dict]:
        texts = [part.get("text") or part.get("transcript") or "" for part in self.wire["content"]]
        return [
            {"type": "audio", "clip": self.clips[i]} if i in self.clips else {"type": "text", "text": text}
            for i, text in enumerate(texts)
            if text or i in self.clips
        ]

    def truncate(self, heard_ms: int) -> int:
        """Keep the words that were played, assuming an even pace within a clause. Returns how long they last."""
        kept, left_ms = [], float(heard_ms)
        for text, ms in self.clauses:
            if left_ms < ms:
                ends = [word.end() for word in re.finditer(r"\S+", text) if word.end() <= len(text) * left_ms / ms]
                kept.append((text[: max(ends, default=0)], left_ms))
                break
            kept.append((text, ms))
            left_ms -= ms
        self.clauses, self.wire["content"][0]["transcript"] = kept, "".join(text for text, _ in kept)
        return round(sum(ms for _, ms in kept))


def spoken_item(item_id: str, clip: Clip) -> Item:
    content = [{"type": "input_audio", "transcript": None}]
    return Item({"id": item_id, "type": "message", "role": "user", "content": content}, {0: clip})


def parse_item(source: dict, format: Format) -> Item:
    kind = pick(source, "type", "message", ["message", "function_call", "function_call_output"])
    wire: dict = {"id": pick(source, "id", None, str) or new_id("item"), "type": kind}
    if kind == "function_call_output":
        return Item(wire | {key: expect(source.get(key), str, key) for key in ("call_id", "output")})
    if kind == "function_call":
        wire |= {key: expect(source.get(key), str, key) for key in ("name", "arguments")}
        return Item(wire | {"call_id": pick(source, "call_id", parse_call(wire, "")["id"], str)})
    role, content, clips = pick(source, "role", "user", [*PARTS]), [], {}
    for i, part in enumerate(expect(source.get("content"), list, "content")):
        kind = pick(part, "type", PARTS[role][0], PARTS[role])
        key = "text" if kind.endswith("text") else "transcript"
        content.append({"type": kind, key: pick(part, key, "", str)})
        if kind == "input_audio" and (data := from_base64(pick(part, "audio", "", str))):
            if not format.bytes_per_ms <= len(data) <= MAX_AUDIO_SECONDS * 1000 * format.bytes_per_ms:
                raise InputError(f"a clip must last from 1 ms to {MAX_AUDIO_SECONDS} s")
            clips[i] = Clip(audio.resample(format.decode(data), format.rate, RATE))
    return Item(wire | {"role": role, "content": content}, clips)


def as_chat(items: list[Item], settings: Settings) -> Conversation:
    """Templates want one system message, at the top, and each result straight after the message that called for it."""
    notes = [settings.instructions, *(part["text"] for item in items if item.kind == "system" for part in item.parts())]
    system = "\n\n".join(filter(None, notes))
    messages: list[dict] = [{"role": "system", "content": [{"type": "text", "text": system}]}] if system else []
    outputs = {item.wire["call_id"]: item.wire["output"] for item in items if item.kind == "function_call_output"}
    calling: dict | None = None  # the assistant message that a call joins
    for item in items:
        if item.kind == "function_call":
            if calling is None:
                messages.append({"role": "assistant", "content": []})
                calling = messages[-1]
            call = parse_call(item.wire | {"id": item.wire["call_id"]}, "")
            calling.setdefault("tool_calls", []).append(call)
            if call["id"] in outputs:
                result = {"role": "tool", "content": [{"type": "text", "text": outputs[call["id"]]}]}
                messages.append(result | {"tool_call_id": call["id"], "name": item.wire["name"]})
        elif item.kind == "function_call_output":
            calling = None
        elif item.kind == "user" or (item.kind == "assistant" and item.parts()):
            messages.append({"role": item.kind, "content": item.parts()})
            calling = messages[-1] if item.kind == "assistant" else None
    opener = [{"role": "user", "content": []}]  # a client may ask for a greeting before there is anything to answer
    return Conversation(messages or opener, offered(settings.tools, settings.tool_choice)[0])


def older_half(items: list[Item]) -> list[Item]:
    """The items to drop. Dropping any invalidates the KV cache, so many go at once, in whole turns."""
    starts = [i for i, item in enumerate(items) if item.kind == "user"]
    return [item for item in items[: starts[len(starts) // 2]] if item.kind != "system"] if len(starts) > 1 else []


async def fit_prompt(engine: Engine, items: list[Item], settings: Settings, forgotten: list[Item]) -> list[Token]:
    """The prompt for the items. The oldest turns go to `forgotten` until the rest fit."""
    while True:
        kept = [item for item in items if item not in forgotten]
        older, chat = older_half(kept), as_chat(kept, settings)
        try:
            prompt = await asyncio.to_thread(engine.prompt, chat, settings.thinking)
            if len(prompt) <= PROMPT_SHARE * engine.limit or not older:
                return prompt
        except TooLong:
            if not older:
                raise
        forgotten += older


class History:
    def __init__(self, emit: Callable[..., None], engine: Engine) -> None:
        self.emit, self.engine = emit, engine
        self.items: list[Item] = []
        self.untranscribed: list[Item] = []
        self.transcriber: asyncio.Task | None = None

    def edit(self, event: dict, settings: Settings, stop_writing: Callable[[Item], None]) -> None:
        """Carry out a conversation.item event."""
        item_id = event.get("item_id")
        match event.get("type"):
            case "conversation.item.create":
                item = parse_item(expect(event.get("item"), dict, "item"), settings.input_format)
                self.check(item)
                self.add(item, pick(event, "previous_item_id", None, str))
                self.confirm(item, settings)
            case "conversation.item.retrieve":
                self.emit("conversation.item.retrieved", item=self.find(item_id, "retrieve").wire)
            case "conversation.item.delete":
                item = self.find(item_id, "delete")
                stop_writing(item)
                self.remove([item])
            case "conversation.item.truncate":
                heard_ms = pick(event, "audio_end_ms", None, (0, 2**53))
                item = self.find(item_id, "truncate")
                if not item.clauses or heard_ms is None:
                    raise InputError("truncating takes a spoken reply's item_id, and an audio_end_ms")
                stop_writing(item)
                place = {"item_id": item.id, "content_index": 0}
                self.emit("conversation.item.truncated", **place, audio_end_ms=item.truncate(heard_ms))
            case kind:
                message = f"{kind!r:.60} is not a type of event that this server takes"
                raise Refusal("invalid_event", message)

    def check(self, item: Item) -> None:
        if len(json.dumps(item.wire)) > MAX_ITEM_BYTES:
            raise InputError(f"an item may have {MAX_ITEM_BYTES >> 20} MiB of text")
        calls = [other.wire["call_id"] for other in self.items if other.kind == "function_call"]
        if item.kind == "function_call_output" and item.wire["call_id"] not in calls:
            message = "this output answers no call in the conversation; check its call_id"
            raise Refusal("invalid_tool_call_id", message)

    def find(self, item_id: object, action: str) -> Item:
        for item in self.items:
            if item.id == item_id:
                return item
        raise Refusal(f"item_{action}_invalid_item_id", f"there is no item {item_id!r:.60}")

    def add(self, item: Item, after: str | None = None) -> None:
        if any(other.id == item.id for other in self.items):
            raise Refusal("item_create_duplicate_item_id", f"there is an item {item.id!r:.60} already")
        if after is None:
            self.items.append(item)
        else:
            self.items.insert(0 if after == "root" else self.items.index(self.find(after, "create")) + 1, item)
        while len(self.items) > 1 and (len(self.items) > MAX_ITEMS or sum(i.size for i in self.items) > MAX_BYTES):
            others = [other for other in self.items if other is not item]
            self.remove(older_half(others) or others[:1])

    def remove(self, items: list[Item]) -> None:
        for item in items:
            if item in self.items:
                self.items.remove(item)
                self.emit("conversation.item.deleted", item_id=item.id)

    def before(self, item: Item) -> str | None:
        place = self.items.index(item)
        return self.items[place - 1].id if place else None

    def announce(self, stage: str, item: Item) -> None:
        if item in self.items:
            self.emit(f"conversation.item.{stage}", item=item.wire, previous_item_id=self.before(item))

    def awaits_results(self) -> bool:
        """Whether the client has sent some of the results of the latest calls, but not all."""
        calls, outputs = set(), set()
        for item in reversed(self.items):
            if item.kind == "function_call":
                calls.add(item.wire["call_id"])
            elif item.kind == "function_call_output" and not calls:
                outputs.add(item.wire["call_id"])
            else:
                break
        return bool(outputs and calls - outputs)

    def confirm(self, item: Item, settings: Settings) -> None:
        """Tell the client that its item is in, and queue its clips for transcription."""
        self.announce("added", item)
        self.announce("done", item)
        if item.clips and settings.transcribes:
            self.untranscribed = [i for i in [*self.untranscribed, item] if i in self.items]
            if self.transcriber is None or self.transcriber.done():
                self.transcriber = launch(self.transcribe_all())

    async def transcribe_all(self) -> None:
        while self.untranscribed:
            item = self.untranscribed.pop(0)
            for index in item.clips:
                await self.transcribe(item, index)

    async def transcribe(self, item: Item, index: int) -> None:
        """The transcript is only for the client to display. The model answers the sound itself."""
        kind = "conversation.item.input_audio_transcription"
        place, clip, text = {"item_id": item.id, "content_index": index}, item.clips[index], ""
        try:
            job = await self.engine.transcription_job(clip)
            with self.engine.running(job, has_tools=False) as replies:
                async for reply, _ in replies:
                    if delta := reply.content[len(text) :]:
                        self.emit(f"{kind}.delta", **place, delta=delta)
                    text = reply.content
        except Exception as error:
            return self.emit(f"{kind}.failed", **place, error=describe_error(error))
        item.wire["content"][index]["transcript"] = text
        usage = {"type": "duration", "seconds": len(clip.waveform) / RATE}
        self.emit(f"{kind}.completed", **place, transcript=text, usage=usage)

    def close(self) -> None:
        if self.transcriber:
            self.transcriber.cancel()
        self.items, self.untranscribed = [], []
