"""A Realtime response: what the client asked for, and the events that carry the reply to it."""

import base64
import json
from dataclasses import dataclass

from support.formats.chat import Slot
from support.formats.conversation import expect
from support.server.engine import Job
from support.server.history import History, Item, parse_item
from support.server.protocol import Settings, new_id, pick

BUSY = "conversation_already_has_active_response"  # the code that clients look for


@dataclass
class Request:
    settings: Settings
    metadata: dict | None = None
    items: list[Item] | None = None  # what to answer, if not the conversation
    out_of_band: bool = False  # the reply does not join the conversation

    @property
    def ordinary(self) -> bool:
        return self.items is None and not self.out_of_band


def parse_request(event: dict, settings: Settings, history: History) -> Request:
    def resolve(source: dict) -> Item:
        if pick(source, "type", None, str) == "item_reference":
            return history.find(source.get("id"), "retrieve")
        return parse_item(source, settings.input_format)

    options = pick(event, "response", {}, dict)
    metadata = pick(options, "metadata", None, dict)
    for value in (metadata or {}).values():
        expect(value, str, "a value in metadata")
    out_of_band = pick(options, "conversation", "auto", ["auto", "none"]) == "none"
    sources = pick(options, "input", None, list)
    items = None if sources is None else [resolve(source) for source in sources]
    return Request(settings.updated(options), metadata, items, out_of_band)


class Response:
    def __init__(self, request: Request, history: History, job: Job, forgotten: list[Item]) -> None:
        self.history = History(history.emit, history.engine) if request.out_of_band else history
        self.emit, self.job, self.forgotten = history.emit, job, forgotten
        self.id, self.kind = new_id("resp"), request.settings.modality
        self.metadata = request.metadata
        # What the protocol calls a message's words, and the events that carry them.
        self.key = "transcript" if self.kind == "audio" else "text"
        self.stream = "response.output_" + ("audio_transcript" if self.kind == "audio" else "text")
        self.output: list[Item] = []
        self.message: Item | None = None  # while it is open
        self.emit("response.created", response=self.describe("in_progress", None))

    def send_text(self, text: str, duration_ms: float) -> None:
        if self.message is None:
            self.message = self.open({"type": "message", "role": "assistant", "content": []})
            self.message.wire["content"].append({"type": f"output_{self.kind}", self.key: ""})
            self.emit_part("response.content_part.added", part={"type": self.kind, self.key: ""})
        self.message.wire["content"][0][self.key] += text
        self.emit_part(f"{self.stream}.delta", delta=text)
        if self.kind == "audio":
            self.message.clauses.append((text, duration_ms))

    def send_audio(self, sound: bytes) -> None:
        self.emit_part("response.output_audio.delta", delta=base64.b64encode(sound).decode())

    def close_message(self, status: str) -> None:
        if self.message:
            words = {self.key: self.message.wire["content"][0][self.key]}
            if self.kind == "audio":
                self.emit_part("response.output_audio.done")
            self.emit_part(f"{self.stream}.done", **words)
            self.emit_part("response.content_part.done", part={"type": self.kind, **words})
            self.close(self.message, status)
            self.message = None

    def send_calls(self, calls: list[dict]) -> None:
        """Close the message, and send all the calls together."""
        self.close_message("completed" if self.job.finish == "stop" else "incomplete")
        for call in calls:
            name, arguments, call_id = call["name"], json.dumps(call["arguments"]), new_id("call")
            item = self.open(dict(type="function_call", name=name, call_id=call_id, arguments=""))
            item.wire["arguments"] = arguments
            kind, ids = "response.function_call_arguments", {"item_id": item.id, "call_id": call_id}
            self.emit_item(f"{kind}.delta", **ids, delta=arguments)
            self.emit_item(f"{kind}.done", **ids, name=name, arguments=arguments)
            self.close(item, "completed")

    def open(self, wire: dict) -> Item:
        self.output.append(item := Item(wire | {"status": "in_progress"}))
        self.emit_item("response.output_item.added", item=item.wire)
        self.history.add(item)
        self.history.announce("added", item)
        return item

    def close(self, item: Item, status: str) -> None:
        item.wire["status"] = status
        self.history.announce("done", item)
        self.emit_item("response.output_item.done", item=item.wire)

    def end(self, status: str, **details: object) -> None:
        self.close_message("incomplete")
        self.history.remove(self.forgotten)
        described = self.describe(status, {"type": status, **details} if details else None)
        self.emit("response.done", response=described | {"usage": self.usage()})

    def emit_item(self, kind: str, **fields: object) -> None:
        self.emit(kind, response_id=self.id, output_index=len(self.output) - 1, **fields)

    def emit_part(self, kind: str, **fields: object) -> None:
        self.emit_item(kind, item_id=self.output[-1].id, content_index=0, **fields)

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
        read, written = len(self.job.prompt), len(self.job.tokens)
        audio = sum(isinstance(token, Slot) for token in self.job.prompt)
        details = {"text_tokens": read - audio, "audio_tokens": audio}
        return {
            "total_tokens": read + written,
            "input_tokens": read,
            "output_tokens": written,
            "input_token_details": details | {"cached_tokens": self.job.cached},
            "output_token_details": {"text_tokens": written, "audio_tokens": 0},
        }
