"""A full-duplex call: a frame comes in and a frame goes out, every 80 ms, whoever is talking (Voila, 3.2).

There is no turn detector here, and nothing but the model hears an interruption. After each frame the model chooses:

    listening    <listen> to go on, or <voila> to speak
    speaking     a word, <frame>, or <eos> to stop

Shapes: N samples, at the codec's rate.
"""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

from generate import Context, advance
from support.formats.config import InputError
from support.formats.conversation import Conversation
from voila import codec
from voila.codec import FRAME, Codec
from voila.model import TEMPERATURE, Codes, Frame
from voila.sequence import VoilaChat
from voila.speaker import Vector

MAX_TOKENS = 2048  # in a call's context, unless the model's own limit is lower
MAX_WORD_TOKENS = 24  # between two frames. Then the model must stop, or it would fall behind.


@dataclass
class FrameOutput:
    """What the model does during the next frame."""

    text: str = ""
    codes: Codes | None = None  # None while it listens


class Call:
    def __init__(
        self, chat: VoilaChat, mimi: Codec, voice: Vector, persona: str = "", temperature: float = TEMPERATURE
    ) -> None:
        self.model, self.marks = chat.model, chat.marks
        self.codec, self.temperature = mimi, temperature
        system = Conversation([{"role": "system", "content": [{"type": "text", "text": persona}]}])
        self.tokens = [*chat.opening(system, voice), self.marks.in_duplex]
        self.opening = len(self.tokens)
        self.limit = min(MAX_TOKENS, self.model.decoder.config.max_position_embeddings)
        if self.opening > self.limit // 4:
            raise InputError(f"the persona is too long: this model leaves it {self.limit // 4} tokens")
        self.context, self.saying, self.unheard = Context(), FrameOutput(), np.zeros(0, np.float32)
        self.encoder_state: codec.Past = {}
        self.decoder_state: codec.Past = {}

    def hear(self, samples: np.ndarray) -> list[FrameOutput]:
        """(N,), of any length -> an output for each frame that they complete."""
        samples = np.concatenate([self.unheard, samples])
        whole, self.unheard = np.split(samples, [len(samples) // FRAME * FRAME])
        if not len(whole):
            return []
        heard = self.codec.encode(whole, self.encoder_state)
        return [self.step(tuple(codes)) for codes in heard.tolist()]

    def sound(self, output: FrameOutput) -> np.ndarray:
        """A frame of sound, or nothing. Each reply is a stream of its own, as it was when it was encoded."""
        if output.codes is None:
            self.decoder_state = {}
        codes = torch.tensor([output.codes] if output.codes else [])
        return self.codec.decode(codes, self.decoder_state)

    def step(self, heard: Codes) -> FrameOutput:
        """The frame that has just passed held `heard`, and whatever the model was `saying`."""
        self.tokens.append(Frame(self.saying.codes or self.marks.listen, heard))
        self.trim_context()
        written, codes = self.decide(speaking=self.saying.codes is not None)
        self.tokens += written
        text = self.model.tokenizer.decode([t for t in written if t < self.marks.system])
        self.saying = FrameOutput(text, codes)
        return self.saying

    @torch.inference_mode()
    def decide(self, speaking: bool) -> tuple[list[int], Codes | None]:
        """The tokens that take no time, up to the next frame; and its codes, unless the model listens."""
        model, marks, written = self.model, self.marks, list[int]()
        while len(written) < MAX_WORD_TOKENS:
            hidden = advance(model, [self.context], [[*self.tokens, *written]])
            logits = F.linear(hidden[0], model.head)
            if speaking or written:
                token = model.choose(logits, [marks.frame, marks.eos])
            else:
                token = model.choose(logits, [marks.listen, marks.voila], words=False)
            if token == marks.listen:
                return [], None
            if token == marks.frame:
                return written, model.audio_transformer.sample(hidden, self.temperature)[0]
            if token == marks.eos:
                break
            written.append(token)
        return [*written, marks.eos], None

    def trim_context(self) -> None:
        """Keep memory flat: when the context is full, drop its older half, up to the end of a reply if there is one."""
        if len(self.tokens) + MAX_WORD_TOKENS >= self.limit:
            recent = self.tokens[-self.limit // 2 :]
            if self.marks.eos in recent[: len(recent) // 2]:
                recent = recent[recent.index(self.marks.eos) + 1 :]
            self.tokens[self.opening :] = recent
