"""Targets that the backbone writes for itself, from the text view (Apriel Voice, 4.1).

A student that is taught the backbone's own reply to a clip's words learns that hearing them is as good as reading them.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from generate import fuse, generate
from model import load
from support.formats.chat import Chat
from support.formats.config import InputError, located
from support.formats.conversation import TRANSCRIBE, Conversation, speech_task
from support.synthesis.export import Outcome

CONTINUE = "Continue this text in a sentence or two: "


def as_request(row: Outcome, chat: Chat, max_tokens: int) -> Outcome:
    """A transcription becomes a request to continue its text. Any other chat stays as it is."""
    if isinstance(row, InputError):
        return row
    match row.messages[0]["content"]:
        case [{"type": "text", "text": task}, {"clip": clip, "text": said}] if task == TRANSCRIBE:
            row = replace(row, messages=speech_task(CONTINUE, clip, said, None).messages, row=None)
    try:
        with located(row.where):
            if len(chat.prompt(row, text_view=True)) >= max_tokens:
                raise InputError("too long for the backbone")
    except InputError as error:
        return error
    return row


def add_replies(rows: Iterator[Outcome], backbone: str) -> Iterator[Outcome]:
    """A transcript is continued, and a chat that ends on the user's turn is answered."""
    model = fuse(load(backbone))
    chat, max_tokens = Chat(model), model.decoder.config.max_position_embeddings
    while batch := [as_request(row, chat, max_tokens) for row in itertools.islice(rows, 32)]:
        kept = [row for row in batch if isinstance(row, Conversation)]
        unanswered = [row for row in kept if row.messages[-1]["role"] != "assistant"]
        for row, reply in zip(unanswered, generate(model, unanswered, text_view=True)):
            content = [{"type": "text", "text": reply.content}]
            answer: dict = {"role": "assistant", "content": content}
            if reply.calls:
                answer["tool_calls"] = [{"type": "function", "function": c} for c in reply.calls]
            if reply.cut:
                answer["finish_reason"] = "length"
            row.messages = [*row.messages, answer]
        yield from batch
