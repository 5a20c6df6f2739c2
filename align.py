"""A head start for a new projector: teach it to output the embeddings of the words it hears (ours).

The paper starts stage one from random weights, and has 32,000 hours of speech in which to find the
decoder's language. With only minutes, every example that goes through the decoder is expensive.
But we know roughly what the projector should produce: for the sound of "kitchen", the embedding
of " kitchen". That needs only the decoder's table, so a pass costs a fiftieth as much.

CTC (Graves et al., 2006) sums over every way to place the words among the audio tokens. Its blank,
for the tokens between words, is a space. The decoder can then nearly read speech as text.

Shapes: A audio tokens, W distinct text tokens in the transcripts, S frames, C encoder width,
D decoder width.
"""

import json
import random
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import regex
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import trange

from data import Mixture, Source, make_example
from model import SpeechModel, assemble, save
from support.formats import inputs
from support.formats.chat import Chat
from support.formats.config import InputError, cli, difference, located, read_toml
from support.formats.released import Parts
from support.layers.hardware import hardware

SHARPNESS = 20  # turns cosines into logits
WARMUP_STEPS = 30
MAX_CACHE_BYTES = 8 * 2**30
Heard = tuple[list[Tensor], list[int]]  # a clip's chunks of frames, and its transcript's tokens


@dataclass
class Alignment:
    """A recipe for this file."""

    model: Parts
    sources: list[Source]
    clips: int  # how many to draw and encode; an augmented source gives new ones in each epoch
    steps: int
    learning_rate: float = 2e-3
    batch_size: int = 32
    seed: int = 42

    def __post_init__(self) -> None:
        if not self.sources or min(self.clips, self.steps, self.batch_size) < 1:
            raise InputError("give [[sources]], and positive clips, steps and batch_size")
        if not 0 < self.learning_rate < 1:
            raise InputError("learning_rate must be between 0 and 1")
        if self.model.path:
            raise InputError("aligning makes a new projector: give an encoder and a decoder")


def plain(text: str) -> str:
    """The words, without what cannot be heard. Names keep their capitals, and so their tokens."""
    # Unlike re's, regex's \w holds the combining marks, such as the vowel signs of Hindi.
    text = " ".join(regex.findall(r"[\pL\pN_'][\w\pN']*", text))
    text = text.lower() if text.isupper() else text[:1].lower() + text[1:]
    return "".join(" " + word for word in text.split())


@torch.no_grad()
def encode_clips(model: SpeechModel, recipe: Alignment) -> list[Heard]:
    """The encoder is frozen, so it runs once for all the passes."""
    mixture = Mixture(recipe.sources, partial(make_example, Chat(model)), recipe.seed)
    rng = random.Random(recipe.seed)
    drawn = [0] * len(recipe.sources)
    waveforms: list[Tensor] = []  # waiting for the encoder
    encoded: list[list[Tensor]] = []
    transcripts: list[list[int]] = []
    cached_bytes = 0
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
        at_once = 16 if encoded else 64  # the first batch also fits the encoder's norm
        if waveforms and (len(waveforms) >= at_once or i == recipe.clips - 1):
            if not encoded and recipe.model.fit_encoder_norm:
                model.encoder.fit_norm(waveforms)
            chunks = model.encoder(waveforms)
            cached_bytes += sum(chunk.nbytes for chunk in chunks)
            if cached_bytes > MAX_CACHE_BYTES:
                raise InputError(f"{i} clips fill {MAX_CACHE_BYTES >> 30} GiB: ask for fewer clips")
            for waveform in waveforms:
                encoded.append([chunks.pop(0) for _ in model.encoder.lengths(len(waveform))])
            waveforms = []
    if not any(transcripts):
        raise InputError("the sources have no clip with a transcript")
    return list(zip(encoded, transcripts))


def jitter(chunks: list[Tensor], rng: random.Random) -> list[Tensor]:
    """Cheap augmentation: start a little late, change the pace, drop a tenth of the channels."""
    kept = (torch.rand(chunks[0].shape[1], device=chunks[0].device) > 0.1).to(chunks[0].dtype)
    start, pace = 5 * rng.random(), rng.uniform(0.8, 1.1)
    return [
        x[torch.arange(min(start, len(x) - 1), len(x) - 0.5, pace).long()] * kept for x in chunks
    ]


class Coarse(nn.Module):
    """Stands in for the projector's first layer, and sees only the mean of each half of a stack.

    Neighbouring frames are much alike. With fewer weights, it learns faster and from fewer clips.
    """

    def __init__(self, full: nn.Linear, stack_factor: int) -> None:
        super().__init__()
        self.pool = 1 if stack_factor % 2 else stack_factor // 2  # an odd stack has no halves
        self.groups = stack_factor // self.pool
        width = full.in_features // self.pool
        self.linear = nn.Linear(width, full.out_features, False, full.weight.device)

    def forward(self, stacks: Tensor) -> Tensor:
        return self.linear(stacks.unflatten(1, (self.groups, self.pool, -1)).mean(2).flatten(1))

    def full_weight(self) -> Tensor:
        """The weight with which the real layer computes the same."""
        by_group = self.linear.weight.unflatten(1, (self.groups, -1))
        return by_group.repeat_interleave(self.pool, 1).flatten(1) / self.pool


def alignment_loss(
    embeds: Tensor, lengths: list[int], table: Tensor, words: list[list[int]], pull: float
) -> Tensor:
    """`embeds` is (A, D), for clips of these `lengths`.

    `words` index the unit rows of `table`, which is (W, D). Row 0 is the blank.
    """
    cosines = F.normalize(embeds.float(), dim=-1) @ table.T  # (A, W)
    log_probs = (SHARPNESS * cosines).log_softmax(-1)
    padded = torch.nn.utils.rnn.pad_sequence(list(log_probs.split(lengths)))
    targets = table.new_tensor([word for clip in words for word in clip], dtype=torch.long)
    # A clip with more words than tokens cannot be aligned, and is left out.
    sizes, counts = torch.tensor([lengths, [len(clip) for clip in words]])
    ctc = F.ctc_loss(padded, targets, sizes, counts, reduction="sum", zero_infinity=True)
    # CTC is satisfied once the right word is the nearest. The decoder needs it to be near.
    distance = 1 - (log_probs.detach().exp() * cosines).sum(-1).mean()
    return ctc / len(embeds) + pull * distance


def fit(model: SpeechModel, clips: list[Heard], recipe: Alignment) -> None:
    blank = model.tokenizer.encode(" ")[-1]
    vocabulary = [blank, *sorted({token for _, tokens in clips for token in tokens} - {blank})]
    row = {token: i for i, token in enumerate(vocabulary)}
    table = model.decoder.embed(torch.tensor(vocabulary, device=model.device))
    in_bf16 = table.dtype == torch.bfloat16
    table = F.normalize(table.float(), dim=-1)

    projector = model.projector
    full, coarse = projector.linear_1, Coarse(projector.linear_1, projector.stack_factor)
    projector.add_module("linear_1", coarse)
    for layer in projector.children():  # the norms' gains stay: a cosine says nothing of length
        layer.requires_grad_(not isinstance(layer, nn.RMSNorm))
    parameters = list(projector.parameters())
    optimizer = torch.optim.AdamW(parameters, betas=(0.9, 0.95), weight_decay=0.0, fused=True)

    rng = random.Random(recipe.seed)
    for step in (bar := trange(recipe.steps, desc="aligning", unit="step", mininterval=1)):
        drawn = rng.choices(clips, k=recipe.batch_size)
        batch = [(jitter(chunks, rng), tokens) for chunks, tokens in drawn]
        with torch.autocast(model.device.type, torch.bfloat16, enabled=in_bf16):
            embeds = projector([frames for chunks, _ in batch for frames in chunks])
        lengths = [sum(projector.count(len(frames)) for frames in chunks) for chunks, _ in batch]
        words = [[row[token] for token in tokens if token != blank] for _, tokens in batch]
        loss = alignment_loss(embeds, lengths, table, words, pull=min(1, 2 * step / recipe.steps))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        share = min((step + 1) / WARMUP_STEPS, 1 - step / recipe.steps)
        optimizer.param_groups[0]["lr"] = recipe.learning_rate * share
        optimizer.step()
        optimizer.zero_grad()
        bar.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
    full.weight.copy_(coarse.full_weight().detach())
    projector.linear_1 = full


def align(recipe: Alignment, out: Path) -> None:
    record = inputs.record(recipe, finished=out.exists())
    if out.exists():
        config = out / "config.json"
        made = json.loads(config.read_bytes()).get("alignment", {}) if config.exists() else {}
        same_inputs = inputs.unchanged(made.get("inputs", {}), record)
        if difference(made.get("recipe"), recipe, free=same_inputs):
            raise InputError(f"{out} holds other work; choose another --out, or remove it")
        inputs.check_finished(out, made["inputs"], record)
        return print(f"{out} is finished already")
    device, dtype = hardware()
    blueprint = assemble(recipe.model, recipe.seed)
    model = blueprint.on_meta().to(dtype).requires_grad_(False)
    model.projector.float()
    blueprint.load_weights(model, device)
    torch.manual_seed(recipe.seed)
    fit(model, encode_clips(model, recipe), recipe)
    model.config["alignment"] = {"recipe": asdict(recipe), "inputs": record}
    save(model, out)


def main(recipe: Path, /, out: Path) -> None:
    """Make a model whose projector is aligned with the decoder's words, for train.py to start from.

    Args:
        recipe: A TOML file, such as recipes/quickstart-0.toml.
        out: The model's folder.
    """
    align(read_toml(Alignment, recipe), out)


if __name__ == "__main__":
    cli(main)
