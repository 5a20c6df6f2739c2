"""A conversation -> Voila's tokens. One format serves every task, and replies bear the loss (Voila, 3.2 and 3.3).

    <system> persona <voice start> <voice> <voice end> <human> words or frames <in audio> <voila> reply <eos>

Recognition, translation and synthesis are chats whose request begins "Transcribe: ", "Translate to German: " or
"Say: ". A spoken reply interleaves text and sound, each word just before its own frames:

    Hello ▮▮▮▮▮ I ▮▮ am ▮▮ Voila ▮▮▮▮▮▮

A call has no turns. Every frame holds both sides, and text takes no time:

    own      <listen> <listen> <voila> Hello ▮ ▮ ▮ there ▮ ▮ <eos> <listen>
    heard       ▮        ▮                   ▮ ▮ ▮       ▮ ▮          ▮

The authors released neither sequence, so the details are ours. So is <listen>, where they may have had silent frames.
And so is this: if a user's turn has word times, its frames bear loss too, though not in a call. Each names the latest
word that has been heard in part, which gives a model with little data a lesson in every frame.
"""

import functools
import re
from bisect import bisect
from itertools import pairwise
from typing import Any

from support.formats.chat import Token, Turn
from support.formats.config import InputError
from support.formats.conversation import SAY, Conversation, expect
from voila.codec import LEVELS
from voila.model import Codes, Frame, VoiceMark, VoilaModel
from voila.speaker import Vector, as_vector

WORD_DELAY = 3  # frames of a word that are heard before it is a target


class VoilaChat:
    def __init__(self, model: VoilaModel) -> None:
        self.model, self.marks = model, model.marks
        self.encode_word = functools.lru_cache(2**16)(model.tokenizer.encode)

    def words(self, text: str) -> list[list[int]]:
        """Each word takes the space before it, so it has the same tokens whether it is written or spoken."""
        return [self.encode_word(word) for word in re.findall(r"\s*\S+", " " + text.strip())]

    def text(self, text: str) -> list[Token]:
        return [token for word in self.words(text) for token in word]

    def codes(self, part: dict) -> list[Codes]:
        if part["type"] != "codes":
            raise InputError(f"Voila trains on text and codes, not on {part['type']}; run `nanovoice encode` first")
        for frame in part["codes"]:
            fits = type(frame) is list and len(frame) == LEVELS
            if not (fits and all(type(code) is int and 0 <= code < self.model.K for code in frame)):
                raise InputError(f"a frame must be {LEVELS} codes from 0 to {self.model.K - 1}, not {frame!r:.60}")
        return list(map(tuple, part["codes"]))

    def timed_words(self, part: dict) -> tuple[list[list[int]], list[int]]:
        """A part's words, and the frame in which each begins."""
        words = self.words(expect(part.get("text"), str, "the text of a part with word times"))
        firsts = expect(part.get("first_frames"), list, "first_frames")
        in_order = {*map(type, firsts)} == {int} and [0, *firsts] == sorted([0, *firsts])
        if len(firsts) != len(words) or not in_order:
            raise InputError(f"first_frames must hold one frame for each of the text's {len(words)} words, in order")
        return words, firsts

    def interleave(self, part: dict) -> list[Token]:
        """Any frames before the first word go with it."""
        codes = self.codes(part)
        words, firsts = self.timed_words(part)
        tokens: list[Token] = []
        for word, (start, end) in zip(words, pairwise([0, *firsts[1:], len(codes)])):
            tokens += [*word, *(Frame(frame, None) for frame in codes[start:end])]
        return tokens

    def heard(self, part: dict) -> list[Token]:
        """A user's frames. A word's first token stands for it."""
        codes = self.codes(part)
        words, firsts = self.timed_words(part) if "first_frames" in part else ([], [])
        latest = [None, *(word[0] for word in words)]  # by how many words have begun
        begun = (bisect(firsts, i - WORD_DELAY) for i in range(len(codes)))
        return [Frame(self.marks.listen, frame, latest[count]) for frame, count in zip(codes, begun)]

    def separate(self, tokens: list[Any]) -> tuple[str, list[Codes]]:
        """The inverse of `interleave`."""
        words = [t for t in tokens if isinstance(t, int) and t < self.marks.system]
        text = self.model.tokenizer.decode(words)
        return text.strip(), [token.own for token in tokens if isinstance(token, Frame)]  # type: ignore[misc]

    def content(self, message: dict) -> list[Token]:
        if message["role"] == "tool" or message.get("tool_calls"):
            raise InputError("Voila's format has no tool calls")
        tokens: list[Token] = []
        for part in message["content"]:
            if part["type"] == "text":
                tokens += self.text(part["text"])
            elif message["role"] == "assistant":
                tokens += self.interleave(part)
            else:
                tokens += self.heard(part)
        return tokens

    def voice(self, given: Any) -> Vector:
        """A name in the model's library, or a vector."""
        if given is None:
            raise InputError('the assistant speaks, so the row needs a "voice": a name in the library, or a vector')
        vector = self.model.library.saved(given) if isinstance(given, str) else as_vector(given)
        if len(vector) != (width := self.model.voice_projector.in_features):
            raise InputError(f"the voice has {len(vector)} numbers, and this model's voice_width is {width}")
        return vector

    def opening(self, conversation: Conversation, voice: Vector | None) -> list[Token]:
        m = self.marks
        tokens: list[Token] = [m.system]
        for message in conversation.messages:
            if message["role"] == "system":
                tokens += self.content(message)
        if voice is None:
            return tokens
        if script(conversation) is None:
            return [*tokens, m.chat_voice_start, VoiceMark(m.chat_voice, voice), m.chat_voice_end]
        return [*tokens, m.tts_voice_start, VoiceMark(m.tts_voice, voice), m.tts_voice_end]

    def sequence(self, conversation: Conversation, voice: Vector | None) -> Turn:
        turn = Turn(self.opening(conversation, voice), [])
        for message in conversation.messages:
            if message["role"] == "assistant":
                kind = self.marks.in_audio if speaks(message) else self.marks.in_text
                turn.tokens += [kind, self.marks.voila]
                reply = self.content(message)
                if message.get("finish_reason") != "length":
                    reply.append(self.marks.eos)
                if message.get("weight") != 0:
                    turn.supervised += range(len(turn.tokens), len(turn.tokens) + len(reply))
                turn.tokens += reply
            elif message["role"] != "system":
                asked = [self.marks.human, *self.content(message)]
                places = enumerate(asked, len(turn.tokens))
                turn.supervised += [i for i, t in places if isinstance(t, Frame) and t.word is not None]
                turn.tokens += asked
        return turn

    def call(self, conversation: Conversation, voice: Vector) -> Turn:
        """Everything bears loss here, because keeping quiet is a decision too."""
        heard = [frame for part in parts_of(conversation, "user") for frame in self.codes(part)]
        own, clock, listen = list[Any](), 0, Frame(self.marks.listen, None)
        for part in parts_of(conversation, "assistant"):
            reply, at = self.interleave(part), part.get("at")
            if type(at) is not int or not clock <= at <= len(heard) - len(part["codes"]):
                raise InputError(
                    'each reply of a call needs a frame "at" which it starts, after the last, and must fit'
                )
            own += [listen] * (at - clock) + [self.marks.voila, *reply, self.marks.eos]
            clock = at + len(part["codes"])
        own += [listen] * (len(heard) - clock)
        opening, frames = [*self.opening(conversation, voice), self.marks.in_duplex], iter(heard)
        tokens = opening + [Frame(t.own, next(frames)) if isinstance(t, Frame) else t for t in own]
        return Turn(tokens, list(range(len(opening), len(tokens))))

    def turns(self, conversation: Conversation) -> list[Turn]:
        """For training, like Chat.turns in support/formats/chat.py."""
        row = conversation.row or {}
        if row.get("codec") not in (None, self.model.config["codec_stamp"]):
            raise InputError(
                f"these codes are another codec's; run `nanovoice encode` with --codec {self.model.config['codec']}"
            )
        if row.get("duplex"):
            return [self.call(conversation, self.voice(row.get("voice")))]
        aloud = any(map(speaks, conversation.messages))
        return [self.sequence(conversation, self.voice(row.get("voice")) if aloud else None)]

    def prompt(self, conversation: Conversation, voice: Vector | None) -> list[Token]:
        """With a voice the reply will be spoken, and without one, written."""
        wanted = self.marks.in_audio if voice else self.marks.in_text
        return [*self.sequence(conversation, voice).tokens, wanted, self.marks.voila]


def speaks(message: dict) -> bool:
    return message["role"] == "assistant" and any(p["type"] != "text" for p in message["content"])


def parts_of(conversation: Conversation, role: str) -> list[dict]:
    return [part for m in conversation.messages if m["role"] == role for part in m["content"]]


def script(conversation: Conversation) -> str | None:
    """The text to read out, if that is what the last request asks for."""
    match [m["content"] for m in conversation.messages if m["role"] == "user"]:
        case [*_, [{"type": "text", "text": text}]] if text.startswith(SAY):
            return text.removeprefix(SAY)
    return None
