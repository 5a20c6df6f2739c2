"""A live conversation, without sockets: OpenAI Realtime events come in, and events go out (Apriel Voice, 3.1).

The listener says what the caller is doing, and each change has one consequence:

    started    interrupt the reply, and read the conversation so far into the KV cache
    paused     draft an answer to what has been said
    resumed    throw that draft away
    stopped    add the turn to the conversation and respond, with the draft if it still answers the same question

All of this runs on the event loop and waits for nothing, so there are no locks. The model and the voice are
elsewhere, in threads.
"""

import asyncio
import json
from collections.abc import Callable
from dataclasses import replace

from generate import Context
from support.formats.audio import RATE
from support.formats.config import InputError
from support.formats.conversation import expect, from_base64
from support.server.history import History, Item, parse_item, spoken_item
from support.server.listener import Listener
from support.server.protocol import (
    Detection,
    Refusal,
    Settings,
    describe_error,
    new_id,
    pick,
    take_event,
    write_event,
)
from support.server.response import Assistant, Draft, Response, launch

MIN_COMMIT_MS = 100
MAX_ITEM_BYTES = 2**20  # it is echoed twice, and the queue of output is bounded
LONGEST_DRAFT_MS = (
    30_000  # each pause encodes the whole turn again, which a monologue would make quadratic
)
HOLD_S = 2.0  # how long a response waits for the rest of its tools' results


class Session:
    def __init__(self, assistant: Assistant, send: Callable[[str], None]) -> None:
        self.assistant, self.send, self.id = assistant, send, new_id("sess")
        self.settings = Settings(effort="medium" if assistant.thinking else "none")
        self.listener, self.history, self.context = (
            Listener(self.settings.hears),
            History(self.emit),
            Context(),
        )
        self.turn_id = new_id("item")
        self.turn: Item | None = None  # what the caller had said when they paused
        self.draft: Draft | None = None
        self.response: Response | None = None
        self.owed = False  # a turn ended during a response that it was not allowed to interrupt
        self.held: asyncio.TimerHandle | None = None
        self.transcriber: asyncio.Task | None = None
        self.untranscribed: list[Item] = []
        self.describe("session.created")

    def emit(self, kind: str, **fields: object) -> None:
        self.send(write_event(kind, **fields))

    def describe(self, kind: str) -> None:
        voice = self.assistant.voice.name.partition("@")[
            0
        ]  # a remote voice's address is not the client's business
        self.emit(
            kind, session={"id": self.id} | self.settings.describe(self.assistant.name, voice)
        )

    async def receive(self, data: bytes) -> None:
        await take_event(data, self.handle, self.send)

    async def handle(self, event: dict) -> None:
        match event.get("type"):
            case "input_audio_buffer.append":
                await self.append(from_base64(expect(event.get("audio"), str, "audio")))
            case "input_audio_buffer.commit":
                self.commit_by_hand()
            case "input_audio_buffer.clear":
                self.clear()
                self.emit("input_audio_buffer.cleared")
            case "session.update":
                self.update(expect(event.get("session"), dict, "session"))
            case "conversation.item.create":
                self.create(
                    expect(event.get("item"), dict, "item"),
                    pick(event, "previous_item_id", None, str),
                )
            case "conversation.item.retrieve":
                self.emit(
                    "conversation.item.retrieved",
                    item=self.history.find(event.get("item_id"), "retrieve").wire,
                )
            case "conversation.item.delete":
                self.history.remove(
                    [self.settled(self.history.find(event.get("item_id"), "delete"))]
                )
            case "conversation.item.truncate":
                heard_ms = pick(event, "audio_end_ms", None, (0, 2**53))
                self.truncate(self.history.find(event.get("item_id"), "truncate"), heard_ms)
            case "response.create":
                self.request(pick(event, "response", {}, dict))
            case "response.cancel" if self.held:
                self.release()
            case "response.cancel":
                if not self.response or event.get("response_id") not in (None, self.response.id):
                    raise Refusal(
                        "response_cancel_not_active",
                        "Cancellation failed: no such response is active",
                    )
                self.response.end("cancelled", reason="client_cancelled")
            case kind:
                raise Refusal(
                    "invalid_event", f"{kind!r:.60} is not a type of event that this server takes"
                )

    def update(self, fields: dict) -> None:
        old, self.settings = self.settings, self.settings.updated(fields)
        if self.settings.hears != old.hears:
            self.clear()
            self.listener = Listener(self.settings.hears, self.listener.end_ms)
        if self.settings.detection is None:
            self.turn = None
        self.describe("session.updated")

    # The caller's turn

    async def append(self, sound: bytes) -> None:
        detection = self.settings.detection
        for change in self.listener.hear(sound, detection):
            if change and detection:
                self.take_turns(change, detection)
            await asyncio.sleep(
                0
            )  # one event may hold minutes of sound, and other callers are waiting

    def take_turns(self, change: str, detection: Detection) -> None:
        start_ms, now_ms = self.listener.start_ms, self.listener.now_ms
        if change == "started":
            self.emit(
                "input_audio_buffer.speech_started", item_id=self.turn_id, audio_start_ms=start_ms
            )
            self.interrupt(detection)
            nothing_yet = Item({"type": "message", "role": "user", "content": []})
            self.think_ahead(nothing_yet, replace(self.settings, modality="text", max_tokens=1))
        elif change == "paused":
            self.turn = spoken_item(self.turn_id, self.listener.clip(now_ms))
            if now_ms - start_ms <= LONGEST_DRAFT_MS:
                self.think_ahead(self.turn, self.settings)
        elif change == "resumed":
            self.turn = None
            self.discard_draft()
        elif change == "stopped":
            self.emit(
                "input_audio_buffer.speech_stopped", item_id=self.turn_id, audio_end_ms=now_ms
            )
            self.interrupt(
                detection
            )  # the client may have asked for a response while the caller spoke
            self.commit(now_ms)
            self.owed = detection.create_response
            self.answer_turn()

    def interrupt(self, detection: Detection) -> None:
        if detection.interrupt_response:
            self.owed = False
            self.release()
            if self.response:
                self.response.end("cancelled", reason="turn_detected")

    def think_ahead(self, turn: Item, settings: Settings) -> None:
        self.discard_draft()
        if self.assistant.drafts and not self.response:  # a response is using the cache
            self.draft = Draft(self.assistant, self.context, [*self.history.items, turn], settings)

    def discard_draft(self) -> None:
        if self.draft:
            self.draft.task.cancel()
        self.draft = None

    def commit_by_hand(self) -> None:
        end_ms = self.listener.end_ms
        if end_ms - self.listener.start_ms < MIN_COMMIT_MS:
            raise Refusal(
                "input_audio_buffer_commit_empty",
                f"a commit needs at least {MIN_COMMIT_MS} ms of audio",
            )
        if self.listener.turns.state != "quiet":
            self.emit(
                "input_audio_buffer.speech_stopped", item_id=self.turn_id, audio_end_ms=end_ms
            )
        self.commit(end_ms)
        self.listener.clear()

    def commit(self, end_ms: int) -> None:
        item = self.turn or spoken_item(self.turn_id, self.listener.clip(end_ms))
        self.turn, self.turn_id = None, new_id("item")
        self.listener.drop(end_ms)
        self.history.add(item)
        self.emit(
            "input_audio_buffer.committed",
            item_id=item.id,
            previous_item_id=self.history.before(item),
        )
        self.admit(item)

    def clear(self) -> None:
        self.listener.clear()
        self.discard_draft()
        self.turn, self.turn_id = None, new_id("item")

    # The conversation

    def create(self, source: dict, after: str | None) -> None:
        item = parse_item(source, self.settings.hears)
        if len(json.dumps(item.wire)) > MAX_ITEM_BYTES:
            raise InputError(f"an item may have {MAX_ITEM_BYTES >> 20} MiB of text")
        calls = [
            other.wire["call_id"] for other in self.history.items if other.kind == "function_call"
        ]
        if item.kind == "function_call_output" and item.wire["call_id"] not in calls:
            raise Refusal(
                "invalid_tool_call_id",
                "this output answers no call in the conversation; check its call_id",
            )
        self.history.add(item, after)
        self.admit(item)

    def admit(self, item: Item) -> None:
        self.history.announce("added", item)
        self.history.announce("done", item)
        if item.clips and self.settings.transcribes:
            self.untranscribed = [
                other for other in [*self.untranscribed, item] if other in self.history.items
            ]
            if self.transcriber is None or self.transcriber.done():
                self.transcriber = launch(self.transcribe_all())

    def settled(self, item: Item) -> Item:
        """A reply that is being cut or deleted has no reason to go on."""
        if self.response and self.response.message is item:
            self.response.end("cancelled", reason="client_cancelled")
        return item

    def truncate(self, item: Item, heard_ms: int | None) -> None:
        if not item.clauses or heard_ms is None:
            raise InputError("truncating takes a spoken reply's item_id, and an audio_end_ms")
        heard_ms = self.settled(item).truncate(heard_ms)
        self.emit(
            "conversation.item.truncated", item_id=item.id, content_index=0, audio_end_ms=heard_ms
        )

    async def transcribe_all(self) -> None:
        while self.untranscribed:
            item = self.untranscribed.pop(0)
            for index in item.clips:
                await self.transcribe(item, index)

    async def transcribe(self, item: Item, index: int) -> None:
        """For the client's eyes only: the model answers the sound, and never reads this."""
        engine, clip, text = self.assistant.engine, item.clips[index], ""
        kind, place = (
            "conversation.item.input_audio_transcription",
            {"item_id": item.id, "content_index": index},
        )
        try:
            with engine.running(await engine.transcriber(clip), has_tools=False) as replies:
                async for reply, _ in replies:
                    if delta := reply.content[len(text) :]:
                        self.emit(f"{kind}.delta", **place, delta=delta)
                    text = reply.content
        except Exception as error:
            return self.emit(f"{kind}.failed", **place, error=describe_error(error))
        item.wire["content"][index]["transcript"] = text
        usage = {"type": "duration", "seconds": len(clip.waveform) / RATE}
        self.emit(f"{kind}.completed", **place, transcript=text, usage=usage)

    # The assistant's turn

    def request(self, options: dict) -> None:
        if self.response:
            raise Refusal(
                "conversation_already_has_active_response",
                "a response is in progress; cancel it or wait",
            )
        settings = self.settings.updated(options)
        metadata = pick(options, "metadata", None, dict)
        for value in (metadata or {}).values():
            expect(value, str, "a value in metadata")
        aside = pick(options, "conversation", "auto", ["auto", "none"]) == "none"
        sources = pick(options, "input", None, list)
        items = None if sources is None else [self.referred(source) for source in sources]
        ordinary = items is None and not aside
        if self.held and not ordinary:
            raise Refusal(
                "conversation_already_has_active_response",
                "a response is waiting for its tools' results",
            )
        self.release()
        if (
            ordinary and self.history.awaits_results()
        ):  # some clients ask after every result, and mean one answer
            self.held = asyncio.get_running_loop().call_later(
                HOLD_S, self.respond, settings, metadata
            )
        else:
            self.respond(settings, metadata, items, aside)

    def referred(self, source: dict) -> Item:
        if pick(source, "type", None, str) == "item_reference":
            return self.history.find(source.get("id"), "retrieve")
        return parse_item(source, self.settings.hears)

    def release(self) -> None:
        if self.held:
            self.held.cancel()
        self.held = None

    def answer_turn(self) -> None:
        if self.owed and not self.response:
            self.respond(self.settings)

    def respond(
        self,
        settings: Settings,
        metadata: dict | None = None,
        items: list[Item] | None = None,
        aside: bool = False,
    ) -> None:
        """An answer to `items`, or else to the conversation, which it joins unless it is an `aside`."""
        items = self.history.items if items is None else items
        if not (self.draft and self.draft.answers(items, settings)):
            self.discard_draft()
        draft = self.draft or Draft(self.assistant, self.context, items, settings)
        self.release()
        self.draft, self.owed = None, False
        self.response = Response(
            draft, History(self.emit) if aside else self.history, metadata, self.ended
        )

    def ended(self) -> None:
        self.response = None
        self.answer_turn()

    def close(self) -> None:
        """Stop all work, and let go of the large things now rather than at the next garbage collection."""
        self.interrupt(Detection())
        self.clear()
        if self.transcriber:
            self.transcriber.cancel()
        self.history.items, self.untranscribed, self.context = [], [], Context()
