"""A head start for a new projector: teach it to put out the embeddings of the words that it hears (ours).

The paper starts stage one from random weights, and has 32,000 hours of speech in which to find the decoder's
language. With minutes, every example that goes through the decoder is dear. But we know roughly what the projector
should produce: for the sound of "kitchen", the embedding of " kitchen". That needs no decoder, only its table, so
a pass over the data costs a fiftieth as much. CTC (Graves et al., 2006) sums over every way to place the words among
the audio tokens, with a space for the tokens between words. The decoder can then nearly read speech as text.

Shapes: T audio tokens, W distinct text tokens in the transcripts, S frames, C encoder width, D decoder width.
"""

if __name__ == "__main__":
    import flags

    flags.check("align")

import json
import random
import re
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import trange

import store
from chat import Chat
from config import InputError, check_fresh, cli, differ, located, read_toml, stamps
from data import Mixture, Source
from model import SpeechModel
from parts import Parts, assemble

SHARPNESS = 20  # turns cosines into logits
MAX_CACHE_BYTES = 8 * 2**30


@dataclass
class Alignment:
    """A recipe for this file."""

    model: Parts
    sources: list[Source]
    clips: int  # how many to draw and encode; an augmented source gives a new disguise each time round
    steps: int
    learning_rate: float = 2e-3
    batch_size: int = 32
    seed: int = 42

    def __post_init__(self) -> None:
        if not (self.sources and min(self.clips, self.steps, self.batch_size) > 0 and 0 < self.learning_rate < 1):
            raise InputError("give [[sources]], positive clips, steps and batch_size, and a learning_rate below 1")
        if self.model.path:
            raise InputError("aligning makes a new projector: [model] needs an encoder and a decoder, not a path")


def plain(text: str) -> str:
    """The words, without what cannot be heard. Names keep their capitals, with which they are fewer tokens."""
    text = re.sub(r"[^\w\s']", " ", text).strip()
    return "".join(" " + word for word in (text.lower() if text.isupper() else text[:1].lower() + text[1:]).split())


@torch.no_grad()
def encode_clips(model: SpeechModel, recipe: Alignment) -> list[tuple[list[Tensor], list[int]]]:
    """Each clip's frames and its words' tokens. The encoder is frozen, so it runs once for all the passes."""
    mixture, rng = Mixture(recipe.sources, Chat(model), recipe.seed), random.Random(recipe.seed)
    drawn, waveforms, encoded, size = [0] * len(recipe.sources), [], list[list[Tensor]](), 0
    transcripts: list[list[int]] = []
    for i in trange(recipe.clips, desc="listening", unit="clip", mininterval=1):
        [source] = rng.choices(range(len(drawn)), [source.weight for source in recipe.sources])
        conversation = mixture.conversation(source, drawn[source])
        drawn[source] += 1
        with located(conversation.where):
            for part in conversation.parts("audio"):
                if part["text"] is None:
                    raise InputError('a clip has no "text" to align it with')
                waveforms.append(model.waveform(part["clip"]))
                transcripts.append(model.tokenizer.encode(plain(part["text"])))
        if waveforms and (len(waveforms) >= (16 if encoded else 64) or i == recipe.clips - 1):
            if not encoded:
                model.encoder.standardise(waveforms)
            chunks = model.encoder(waveforms)
            if (size := size + sum(chunk.nbytes for chunk in chunks)) > MAX_CACHE_BYTES:
                raise InputError(f"the frames of {i} clips fill {MAX_CACHE_BYTES >> 30} GiB: ask for fewer clips")
            encoded += [[chunks.pop(0) for _ in model.encoder.lengths(len(waveform))] for waveform in waveforms]
            waveforms = []
    if not any(transcripts):
        raise InputError("the sources have no clip with a transcript")
    return list(zip(encoded, transcripts))


def jitter(chunks: list[Tensor], rng: random.Random) -> list[Tensor]:
    """Fresh data for free: start a little late, change the pace, and drop a tenth of the channels."""
    kept = (torch.rand(chunks[0].shape[1], device=chunks[0].device) > 0.1).to(chunks[0].dtype)
    start, pace = 5 * rng.random(), rng.uniform(0.8, 1.1)
    return [
        frames[torch.arange(min(start, len(frames) - 1), len(frames) - 0.5, pace).long()] * kept for frames in chunks
    ]


class Coarse(nn.Module):
    """Stands in for the projector's first layer, and sees only the mean of each half of a stack.

    Neighbouring frames are much alike. With a quarter of the weights, it learns faster and from fewer clips.
    """

    def __init__(self, full: nn.Linear, stack_factor: int) -> None:
        super().__init__()
        self.pool = stack_factor // 2
        self.linear = nn.Linear(full.in_features // self.pool, full.out_features, False, full.weight.device)

    def forward(self, stacks: Tensor) -> Tensor:
        return self.linear(stacks.unflatten(1, (2, self.pool, -1)).mean(2).flatten(1))

    def full_weight(self) -> Tensor:
        """The weight with which the real layer computes the same."""
        return self.linear.weight.unflatten(1, (2, -1)).repeat_interleave(self.pool, 1).flatten(1) / self.pool


def alignment_loss(embeds: Tensor, lengths: list[int], table: Tensor, words: list[list[int]], pull: float) -> Tensor:
    """`embeds` is (T, D) for clips of these `lengths`; `words` index the unit rows of `table` (W, D), 0 the blank."""
    cosines = F.normalize(embeds.float(), dim=-1) @ table.T  # (T, W)
    log_probs = (SHARPNESS * cosines).log_softmax(-1)
    padded = torch.nn.utils.rnn.pad_sequence(list(log_probs.split(lengths)))
    targets = torch.tensor([word for clip in words for word in clip], dtype=torch.long, device=table.device)
    # A clip with more words than tokens cannot be aligned, and is left out.
    sizes, counts = torch.tensor([lengths, [*map(len, words)]])
    ctc = F.ctc_loss(padded, targets, sizes, counts, reduction="sum", zero_infinity=True)
    # CTC is content once the right word is the nearest. The decoder needs it to be near.
    distance = 1 - (log_probs.detach().exp() * cosines).sum(-1).mean()
    return ctc / len(embeds) + pull * distance


def fit(model: SpeechModel, clips: list[tuple[list[Tensor], list[int]]], recipe: Alignment) -> None:
    blank = model.tokenizer.encode(" ")[-1]
    vocabulary = [blank, *sorted({token for _, tokens in clips for token in tokens} - {blank})]
    row = {token: i for i, token in enumerate(vocabulary)}
    table = F.normalize(model.decoder.embed(model.tensor(vocabulary)).float(), dim=-1)
    projector, rng = model.projector, random.Random(recipe.seed)
    full, coarse = projector.linear_1, Coarse(projector.linear_1, projector.stack_factor)
    projector.add_module("linear_1", coarse)
    projector.linear_2.requires_grad_()  # the norms stay as they are: a cosine says nothing about loudness
    optimizer = torch.optim.AdamW(projector.parameters(), betas=(0.9, 0.95), weight_decay=0.0, fused=True)
    for step in (bar := trange(recipe.steps, desc="aligning", unit="step", mininterval=1)):
        batch = [(jitter(chunks, rng), tokens) for chunks, tokens in rng.choices(clips, k=recipe.batch_size)]
        with torch.autocast(model.device.type, torch.bfloat16, enabled=model.decoder.head.dtype == torch.bfloat16):
            embeds = projector([frames for chunks, _ in batch for frames in chunks])
        lengths = [sum(projector.count(len(frames)) for frames in chunks) for chunks, _ in batch]
        words = [[row[token] for token in tokens if token != blank] for _, tokens in batch]
        loss = alignment_loss(embeds, lengths, table, words, pull=min(1, 2 * step / recipe.steps))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(projector.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = recipe.learning_rate * min((step + 1) / 30, 1 - step / recipe.steps)
        optimizer.step()
        optimizer.zero_grad()
        bar.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
    full.weight.copy_(coarse.full_weight().detach())
    projector.linear_1 = full


def align(recipe: Alignment, out: Path) -> None:
    if out.exists():
        config = out / "config.json"
        made = json.loads(config.read_bytes()).get("alignment", {}) if config.exists() else {}
        if differ(made.get("recipe"), asdict(recipe)):
            raise InputError(f"{out} holds other work; choose another --out, or remove it")
        check_fresh(out, made["inputs"])
        return print(f"{out} is finished already")
    blueprint, (device, dtype) = assemble(recipe.model, recipe.seed), store.hardware()
    model = blueprint.skeleton().to(dtype).requires_grad_(False)
    model.projector.float()
    blueprint.fill(model, device)
    torch.manual_seed(recipe.seed)
    fit(model, encode_clips(model, recipe), recipe)
    model.config["alignment"] = {"recipe": asdict(recipe), "inputs": stamps(source.path for source in recipe.sources)}
    store.save(model, out)


def main(recipe: Path, /, out: Path) -> None:
    """Make a model whose projector is aligned with the decoder's words, for a training recipe to start from.

    Args:
        recipe: A TOML file, such as recipes/quickstart-0.toml.
        out: The model's folder.
    """
    align(read_toml(Alignment, recipe), out)


if __name__ == "__main__":
    cli(main)
