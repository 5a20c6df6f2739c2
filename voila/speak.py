"""Get replies from Voila, turn by turn: a word, its frames, the next word, until <eos>.

The backbone always takes its likeliest token; a temperature applies to the codes alone. Asked to read a text out,
the model is handed each word when it has finished the last, so it decides how the text sounds, not what it is (ours).
A spoken answer is likewise written first and then read out, unless it is to be `direct`, as in the paper: a small
model picks its words better when no frames lie between them (ours).
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from generate import Context, advance
from support.formats import audio
from support.formats.audio import Clip
from support.formats.chat import Token
from support.formats.config import InputError, cli, located
from support.formats.conversation import SAY, TRANSCRIBE, Conversation
from support.synthesis import spoken
from voila import codec
from voila.encode import CorpusEncoder
from voila.model import TEMPERATURE, Frame, VoilaModel, load
from voila.sequence import VoilaChat, script
from voila.speaker import Vector

MAX_WORD_FRAMES, MAX_TOKENS = 25, 2048  # a reply's tokens include its frames
BATCH_SIZE = 32


@dataclass
class Speech:
    text: str
    waveform: np.ndarray  # at the codec's rate; empty if the reply was written
    cut: bool = False  # it ran out of room before its end

    @property
    def heard(self) -> np.ndarray:
        """At 16 kHz and with a frame of silence on each side, for a recogniser."""
        return audio.resample(np.pad(self.waveform, codec.FRAME), codec.RATE, audio.RATE)


class Utterance:
    """One reply as it grows. `words` are those still to be read out, if the text was given."""

    def __init__(self, prompt: list[Token], aloud: bool, words: list[list[int]] | None) -> None:
        self.tokens, self.start = prompt, len(prompt)
        self.aloud, self.words = aloud, words
        self.context = Context()

    def may_sound(self) -> bool:
        recent = self.tokens[self.start :][-MAX_WORD_FRAMES:]
        return self.aloud and not all(isinstance(token, Frame) for token in recent)


@torch.inference_mode()
def complete(model: VoilaModel, batch: list[Utterance], temperature: float, max_tokens: int = MAX_TOKENS) -> None:
    marks, limit = model.marks, model.decoder.config.max_position_embeddings

    def unfinished(u: Utterance) -> bool:
        return u.tokens[-1] != marks.eos and len(u.tokens) < min(limit, u.start + max_tokens)

    while batch := list(filter(unfinished, batch)):
        hidden = advance(model, [u.context for u in batch], [u.tokens for u in batch])
        allowed = [[marks.eos, marks.frame] if u.may_sound() else [marks.eos] for u in batch]
        chosen = list(map(model.choose, F.linear(hidden, model.head), allowed))
        sounding = [i for i, token in enumerate(chosen) if token == marks.frame]
        frames = iter(model.audio_transformer.sample(hidden[sounding], temperature) if sounding else [])
        for utterance, token in zip(batch, chosen):
            if token == marks.frame:
                utterance.tokens.append(Frame(next(frames), None))
            elif utterance.words is None:
                utterance.tokens.append(token)
            else:
                utterance.tokens += utterance.words.pop(0) if utterance.words else [marks.eos]


class VoilaPipeline:
    """A saved Voila model, with its codec."""

    def __init__(self, name: str | Path) -> None:
        self.model = load(name)
        self.chat = VoilaChat(self.model)
        self.encoder = CorpusEncoder(self.model.config["codec"])
        self.codec = self.encoder.codec
        self.default_voice = next(iter(self.model.library.names()), "default")

    def voice(self, given: str | None) -> Vector:
        """A name in the model's library, a recording, or a .json vector. By default, the library's first voice."""
        library = self.model.library
        if given and Path(given).suffix:
            return self.chat.voice(list(library.make(Path(given))))
        return self.chat.voice(given or self.default_voice)

    def begin(self, conversation: Conversation, voice: Vector | None) -> Utterance:
        with located(conversation.where):
            prompt = self.chat.prompt(self.encoder.chat(conversation), voice)
            text = voice and script(conversation)
            if len(prompt) >= (limit := self.model.decoder.config.max_position_embeddings):
                raise InputError(f"the prompt has {len(prompt)} tokens, and the model takes {limit}; shorten it")
        return Utterance(prompt, bool(voice), self.chat.words(text) if text else None)

    def write_first(self, asked: list[tuple], batch: list[Utterance], max_tokens: int) -> None:
        """Answer in text each spoken request that has no script, and make that answer its words."""
        unscripted = [i for i, u in enumerate(batch) if u.aloud and u.words is None]
        written = [self.begin(asked[i][0], None) for i in unscripted]
        complete(self.model, written, 0, max_tokens)
        for i, answer in zip(unscripted, written):
            text, _ = self.chat.separate(answer.tokens[answer.start :])
            batch[i].words = self.chat.words(text)

    def reply(
        self,
        requests: Iterable[tuple[Conversation, Vector | None]],
        temperature: float = TEMPERATURE,
        max_tokens: int = MAX_TOKENS,
        direct: bool = False,
    ) -> Iterator[Speech]:
        """In order. A request with no voice gets a written reply."""
        remaining = iter(requests)
        while asked := list(islice(remaining, BATCH_SIZE)):
            batch = [self.begin(*request) for request in asked]
            if not direct:
                self.write_first(asked, batch, max_tokens)
            complete(self.model, batch, temperature, max_tokens)
            for utterance in batch:
                cut = utterance.tokens[-1] != self.model.marks.eos
                text, codes = self.chat.separate(utterance.tokens[utterance.start :])
                yield Speech(text, self.codec.decode(torch.tensor(codes)), cut)


def request(text: str = "", clip: Clip | None = None, persona: str = "") -> Conversation:
    parts: list[dict] = [{"type": "text", "text": text}] if text else []
    parts += [{"type": "audio", "clip": clip, "text": None}] if clip else []
    system = {"role": "system", "content": [{"type": "text", "text": persona}]}
    return Conversation([system, {"role": "user", "content": parts}])


def main(
    model: str,
    clip: Path | None = None,
    /,
    prompt: str = "",
    say: str = "",
    transcribe: bool = False,
    out: Path | None = None,
    voice: str | None = None,
    persona: str = "",
    temperature: float = TEMPERATURE,
    direct: bool = False,
) -> None:
    """Print a Voila model's reply to a clip or to text. With --out, it speaks the reply too.

    Args:
        model: A saved Voila model's folder.
        clip: A sound file.
        prompt: Text that comes before the clip.
        say: Read this text out, in place of an answer.
        transcribe: Ask for the clip's words, in place of an answer.
        out: The .wav or .flac file to write.
        voice: A name in MODEL/voices, a recording of about ten seconds, or a .json vector; by default the first.
        persona: Who the assistant is, in words.
        temperature: For the codes; 0 always takes the likeliest.
        direct: Choose each word of a spoken answer as it comes, without writing the answer first.
    """
    one_task = bool(say.strip()) != bool(clip or prompt)
    if not one_task or (transcribe and not clip) or not 0 <= temperature <= 2:
        raise InputError("give either --say, or a clip or a --prompt; and a --temperature from 0 to 2")
    writable = out and out.suffix.lower() in (".wav", ".flac") and out.parent.is_dir()
    if (say or voice or out) and not writable:
        raise InputError("speech needs --out: a .wav or .flac file, in a folder that exists")
    if out and out.resolve() in [Path(given).resolve() for given in (clip, voice) if given]:
        raise InputError(f"--out {out} would overwrite the recording that was given")
    text = SAY + spoken.spell(say) if say else TRANSCRIBE if transcribe else spoken.spell(prompt)
    pipeline, asked = VoilaPipeline(model), request(text, Clip(clip) if clip else None, persona)
    vector = pipeline.voice(voice) if out else None
    [speech] = pipeline.reply([(asked, vector)], temperature, direct=direct)
    if say and speech.cut:
        raise InputError("the text is too long for this model to say at once; give it a sentence at a time")
    print(speech.text)
    if out and not len(speech.waveform):
        raise InputError(f"the model made no sound, so {out} was not written; has it been trained to speak?")
    if out:
        audio.write(out, speech.waveform, codec.RATE)


if __name__ == "__main__":
    cli(main)
