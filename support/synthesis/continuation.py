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

CONTINUE = "Continue this text in a sentence or two: "
Outcome = Conversation | InputError


def continued(outcomes: Iterator[Outcome], backbone: str) -> Iterator[Outcome]:
    """A transcript is continued, and a chat that ends on the user's turn is answered."""
    model = fuse(load(backbone))
    chat = Chat(model)

    def prompt(outcome: Outcome) -> Outcome:
        if isinstance(outcome, InputError):
            return outcome
        match outcome.messages[0]["content"]:
            case [{"type": "text", "text": task}, {"clip": clip, "text": said}] if task == TRANSCRIBE:
                outcome = replace(outcome, messages=speech_task(CONTINUE, clip, said, None).messages, row=None)
        try:
            with located(outcome.where):
                if len(chat.prompt(outcome, text_view=True)) >= model.decoder.config.max_position_embeddings:
                    raise InputError("too long for the backbone")
        except InputError as error:
            return error
        return outcome

    while batch := [prompt(outcome) for outcome in itertools.islice(outcomes, 32)]:
        unanswered = [c for c in batch if isinstance(c, Conversation) and c.messages[-1]["role"] != "assistant"]
        for conversation, reply in zip(unanswered, generate(model, unanswered, text_view=True)):
            calls = [{"type": "function", "function": call} for call in reply.calls]
            answer: dict = {"role": "assistant", "content": [{"type": "text", "text": reply.content}]}
            answer |= {"finish_reason": "length"} if reply.cut else {}
            conversation.messages = [*conversation.messages, answer | ({"tool_calls": calls} if calls else {})]
        yield from batch
