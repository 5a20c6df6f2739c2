"""Made-up data that needs no file and no synthesiser: each letter is "spoken" as a beep of its own pitch."""

import random

import numpy as np

from support.formats.audio import RATE, Clip
from support.formats.config import InputError
from support.formats.conversation import Conversation, parse, transcription

LETTERS = "abcdefgh"
TOOL = {"name": "ring", "parameters": {"type": "object", "properties": {"who": {"type": "string"}}}}


def beeps(word: str) -> Clip:
    time = np.arange(RATE * 160 // 1000) / RATE  # one audio token long
    return Clip(np.concatenate([0.3 * np.sin(2 * np.pi * 300 * (1 + LETTERS.index(c)) * time) for c in word]))


class ToyCorpus:
    def __init__(self, path: str) -> None:
        kind = path.removeprefix("toy:")
        if kind not in ("transcripts", "calls", "chats", "text"):
            raise InputError(f"there is no toy:{kind}; use toy:transcripts, toy:calls, toy:chats or toy:text")
        self.kind = kind

    def __len__(self) -> int:
        return 101

    def __getitem__(self, index: int) -> Conversation:
        rng = random.Random(f"{self.kind} {index}")
        word = "".join(rng.choices(LETTERS, k=rng.randint(1, 6)))
        if self.kind == "transcripts":
            return transcription(beeps(word), word)
        messages: list[dict] = [{"role": "user", "content": word}]
        if self.kind == "calls":
            messages.append({"role": "assistant", "tool_calls": [{"name": "ring", "arguments": {"who": word}}]})
            messages.append({"role": "tool", "content": "ok"})
        messages.append({"role": "assistant", "content": word[::-1]})
        row = {"messages": messages, "tools": [TOOL] if self.kind == "calls" else []}
        conversation = parse(row, None, f"toy:{self.kind}, row {index}")
        if self.kind != "text":
            conversation.messages[0]["content"] = [{"type": "audio", "clip": beeps(word), "text": word}]
        return conversation
