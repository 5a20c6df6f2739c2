"""A head start for a new projector: teach it to output the embeddings of the words it hears (ours).

The paper starts stage one from random weights, and has 32,000 hours of speech in which to find the
decoder's language. With only minutes, every example that goes through the decoder is expensive.
But we know roughly what the projector should produce: for the sound of "kitchen", the embedding
of " kitchen". That needs only the decoder's table, so a pass costs a fiftieth as much.

CTC (Graves et al., 2006) sums over every way to place the words among the audio tokens. Its blank,
for the tokens between words, is a space. The decoder can then nearly read speech as text.

Shapes: A audio tokens, W text tokens that a batch chooses among, S frames, C encoder width,
D decoder width.
"""

import random
import shutil
from dataclasses import asdict, dataclass
from functools import partial
from itertools import groupby, islice
from pathlib import Path

import regex
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

from data import Draw, Mixture, Source, make_example
from model import SpeechModel, assemble, save
from support.formats import inputs
from support.formats.chat import Chat
from support.formats.config import InputError, cli, located, read_toml
from support.formats.released import Parts
from support.layers.hardware import hardware
from support.training import heard
from support.training.heard import Heard
from support.training.startup import fit_encoder_norm

SHARPNESS = 30  # turns cosines into logits
PULL = 5  # the weight of being near a word, beside that of being nearest to it
COMMON_TOKENS = 2**14  # a tokenizer numbers the commonest first
RIVALS = 1000  # random tokens that a batch must tell from its own
WARMUP_STEPS = 30
SAVE_EVERY = 500  # steps
SHARD = 256  # draws whose frames share a file
ENCODER_SAMPLES = 500_000  # about 30 s of sound go through the encoder at once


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


def plain(text: str) -> str:
    """The words, without what cannot be heard. Names after the first word keep their capitals."""
    # Unlike re's, regex's \w holds the combining marks, such as the vowel signs of Hindi.
    text = " ".join(regex.findall(r"[\pL\pN_'][\w\pN']*", text))
    if text.isupper() and len(text) > 1:
        text = text.lower()
    elif not regex.match(r"I\b", text):
        text = text[:1].lower() + text[1:]
    return "".join(" " + word for word in text.split())


@torch.no_grad()
def encode(model: SpeechModel, mixture: Mixture, draws: list[Draw]) -> list[Heard]:
    clips = []
    waiting: list[tuple[Tensor, list[int], int]] = []  # for the encoder
    for source, draw in draws:
        conversation = mixture.conversation(source, draw)
        with located(conversation.where):
            for part in conversation.parts("audio"):
                if part["text"] is None:
                    raise InputError('a clip has no "text" to align it with')
                tokens = model.tokenizer.encode(plain(part["text"]))
                waiting.append((model.waveform(part["clip"]), tokens, source))
        waveforms = [waveform for waveform, _, _ in waiting]
        if sum(map(len, waveforms)) >= ENCODER_SAMPLES or (source, draw) == draws[-1]:
            chunks = iter(model.encoder(waveforms))
            for waveform, tokens, origin in waiting:
                frames = torch.cat([next(chunks) for _ in model.encoder.lengths(len(waveform))])
                clips.append(Heard(frames.to("cpu", torch.float16), tokens, origin))
            waiting = []
    return clips


def listen(model: SpeechModel, recipe: Alignment, folder: Path) -> list[Heard]:
    """The encoder is frozen, so it runs once for all the passes. Its frames stay on disk."""
    mixture = Mixture(recipe.sources, partial(make_example, Chat(model)), recipe.seed)
    if recipe.model.encoder and recipe.model.fit_encoder_norm:
        fit_encoder_norm(model, mixture)
    draws = list(islice(mixture.draws(0, [0] * len(recipe.sources)), recipe.clips))
    clips = []
    for start in tqdm(range(0, len(draws), SHARD), "listening", unit="shard", mininterval=1):
        path = folder / f"{start}.json"
        if not path.exists():
            heard.write_shard(path, encode(model, mixture, draws[start : start + SHARD]))
        clips += heard.read_shard(path)
    if not any(clip.tokens for clip in clips):
        raise InputError("the sources have no clip with a transcript")
    return clips


def jitter(frames: Tensor, rng: random.Random) -> Tensor:
    """Cheap augmentation: start a little late, change the pace, drop a tenth of the channels."""
    S, C = frames.shape
    start, pace = min(5 * rng.random(), S - 1), rng.uniform(0.8, 1.1)
    kept = torch.rand(C) > 0.1
    return frames[torch.arange(start, S - 0.5, pace).long()] * kept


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
        by_frame = full.weight.detach().unflatten(1, (self.groups, self.pool, -1))
        self.linear.weight.data = by_frame.sum(2).flatten(1)  # as near to `full` as it can be

    def forward(self, stacks: Tensor) -> Tensor:
        return self.linear(stacks.unflatten(1, (self.groups, self.pool, -1)).mean(2).flatten(1))

    def full_weight(self) -> Tensor:
        """The weight with which the real layer computes the same."""
        by_group = self.linear.weight.unflatten(1, (self.groups, -1))
        return by_group.repeat_interleave(self.pool, 1).flatten(1) / self.pool


class Whitening:
    """Embeddings crowd along a few directions. With those shrunk, words differ more."""

    def __init__(self, model: SpeechModel) -> None:
        ids = torch.arange(min(len(model.decoder.head), COMMON_TOKENS), device=model.device)
        table = model.decoder.embed(ids).float()
        variances, directions = torch.linalg.eigh(torch.cov(table.T))
        self.mean = table.mean(0)  # (D,)
        self.matrix = directions / (variances + 0.05 * variances.mean()).sqrt()  # (D, D)

    def __call__(self, embeds: Tensor) -> Tensor:
        """Rows of length 1, so that the product of two is their cosine."""
        return F.normalize((embeds.float() - self.mean) @ self.matrix, dim=-1)


def place_words(log_probs: Tensor, lengths: list[int], words: list[list[int]]) -> Tensor:
    """(A, W): how likely each audio token is to stand for each word, given what was said.

    That is a softmax's target, and the gradient of CTC's loss is the softmax less its target.
    """
    log_probs = log_probs.detach().requires_grad_()
    padded = torch.nn.utils.rnn.pad_sequence(list(log_probs.split(lengths)))
    said = padded.new_tensor([word for clip in words for word in clip], dtype=torch.long)
    # A clip with more words than tokens cannot be aligned, so its targets are its own guesses.
    sizes, counts = torch.tensor([lengths, [len(clip) for clip in words]])
    ctc = F.ctc_loss(padded, said, sizes, counts, reduction="sum", zero_infinity=True)
    [gradient] = torch.autograd.grad(ctc, log_probs)
    return log_probs.detach().exp() - gradient


def alignment_loss(
    embeds: Tensor,
    lengths: list[int],
    table: Tensor,
    words: list[list[int]],
    whiten: Whitening,
    pull: float,
) -> Tensor:
    """`embeds` is (A, D), for clips of these `lengths`.

    `words` index the rows of `table`, which is (W, D). Row 0 is the blank.
    """
    log_probs = (SHARPNESS * whiten(embeds) @ whiten(table).T).log_softmax(-1)  # (A, W)
    targets = place_words(log_probs, lengths, words)  # (A, W)
    cross_entropy = -(targets * log_probs).sum(-1).mean()
    # That is satisfied once the right word is the nearest. The decoder needs it to be near.
    wanted = targets @ F.normalize(table, dim=-1)  # (A, D)
    cosines = (F.normalize(embeds.float(), dim=-1) * wanted).sum(-1)
    return cross_entropy + pull * (1 - cosines.mean())


def fit(
    model: SpeechModel, clips: list[Heard], recipe: Alignment, checkpoint: Path | None = None
) -> None:
    blank = model.tokenizer.encode(" ")[-1]
    vocabulary = sorted({token for clip in clips for token in clip.tokens})
    whiten = Whitening(model)
    in_bf16 = model.decoder.head.dtype == torch.bfloat16

    projector = model.projector
    full, coarse = projector.linear_1, Coarse(projector.linear_1, projector.stack_factor)
    projector.add_module("linear_1", coarse)
    for layer in projector.children():  # the norms' gains stay: a cosine says nothing of length
        layer.requires_grad_(not isinstance(layer, nn.RMSNorm))
    parameters = list(projector.parameters())
    optimizer = torch.optim.AdamW(parameters, betas=(0.9, 0.95), weight_decay=0.0, fused=True)

    steps = range(heard.resume(checkpoint, projector, optimizer), recipe.steps)
    for step in (bar := tqdm(steps, "aligning", unit="step", mininterval=1)):
        rng = random.Random(f"{recipe.seed} {step}")  # so that a resumed run draws the same
        torch.manual_seed(rng.getrandbits(63))
        batch = rng.choices(clips, k=recipe.batch_size)
        frames = [jitter(clip.frames, rng).to(model.device) for clip in batch]
        lengths = [projector.count(len(x)) for x in frames]
        with torch.autocast(model.device.type, torch.bfloat16, enabled=in_bf16):
            embeds = projector(frames)  # (A, D)

        # A sampled softmax: a step costs the same however many words the corpus has.
        rivals = rng.sample(vocabulary, min(RIVALS, len(vocabulary)))
        said = [token for clip in batch for token in clip.tokens]
        column = {token: i for i, token in enumerate(dict.fromkeys([blank, *said, *rivals]))}
        table = model.decoder.embed(torch.tensor([*column], device=model.device)).float()  # (W, D)
        # Some tokenizers write a number after a space of its own, which CTC takes for a blank.
        words = [[column[token] for token in clip.tokens if token != blank] for clip in batch]
        pull = PULL * min(1, 2 * step / recipe.steps)
        loss = alignment_loss(embeds, lengths, table, words, whiten, pull)

        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        share = min((step + 1) / WARMUP_STEPS, 1 - step / recipe.steps)
        optimizer.param_groups[0]["lr"] = recipe.learning_rate * share
        optimizer.step()
        optimizer.zero_grad()
        bar.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
        if checkpoint and (step + 1) % SAVE_EVERY == 0:
            heard.save_checkpoint(checkpoint, step + 1, projector, optimizer)
    full.weight.data.copy_(coarse.full_weight())
    projector.linear_1 = full


@torch.no_grad()
def nearest_words(model: SpeechModel, clips: list[Tensor]) -> list[str]:
    """Each clip's frames -> what the projector hears: each token's nearest word (greedy CTC)."""
    whiten, blank = Whitening(model), model.tokenizer.encode(" ")[-1]
    table = whiten(model.decoder.embed(torch.arange(len(model.decoder.head), device=model.device)))
    embeds = whiten(model.projector(clips))  # (A, D)
    nearest = torch.cat([(rows @ table.T).argmax(-1) for rows in embeds.split(1024)])
    texts = []
    for tokens in nearest.split([model.projector.count(len(frames)) for frames in clips]):
        words = [token for token, _ in groupby(tokens.tolist()) if token != blank]
        text = model.tokenizer.decode(words)
        texts.append(regex.sub(r"(?<=\pL)(?=\d)", " ", text))  # a number's space went as a blank
    return texts


def new_model(recipe: Alignment) -> SpeechModel:
    device, dtype = hardware()
    blueprint = assemble(recipe.model, recipe.seed)
    model = blueprint.on_meta().to(dtype).requires_grad_(False)
    model.projector.float()
    return blueprint.load_weights(model, device)


def align(recipe: Alignment, out: Path) -> None:
    record = inputs.record(recipe, finished=out.exists())
    if out.exists():
        heard.check_same(out, recipe, record)
        shutil.rmtree(heard.unfinished(out), ignore_errors=True)
        return print(f"{out} is finished already")
    model = new_model(recipe)
    folder = heard.open_folder(out, recipe, record)
    fit(model, listen(model, recipe, folder), recipe, folder / "checkpoint.safetensors")
    model.config["alignment"] = {"recipe": asdict(recipe), "inputs": record}
    save(model, out)
    shutil.rmtree(folder)


def main(recipe: Path, /, out: Path) -> None:
    """Make a model whose projector is aligned with the decoder's words, for train.py to start from.

    Args:
        recipe: A TOML file, such as recipes/quickstart-0.toml.
        out: The model's folder. The same command again resumes.
    """
    align(read_toml(Alignment, recipe), out)


if __name__ == "__main__":
    cli(main)
