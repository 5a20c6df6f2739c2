"""From a corpus's rows to packs of tensors (Apriel Voice, 4.4, 6.1 and 6.2).

    source -> conversation -> example, in two views -> prefix tree -> pack -> batch

A conversation has two views. The student gets the *audio view*, in which a clip is a run of
slots. The teacher gets the *text view*, in which the clip is its transcript:

    audio view   <user> a0 a1 a2 a3 <end> <assistant> It is noon <end>
    text view    <user> What time ? <end> <assistant> It is noon <end>
    supervised                                        ^^ ^^ ^^^^ ^^^^^

Only the assistant's tokens are supervised: that is the loss mask. They are the same in both
views, which is all that distillation needs. No frame is ever aligned with a word.
`python data.py PATH --show 1` draws a real example in this way.

Shapes: T tokens of a view, N supervised tokens, M of them that are distilled.
"""

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from losses import plain_mixture_loss
from model import SpeechModel, View, assemble, load
from support.formats import loader, survey
from support.formats.audio import RATE
from support.formats.chat import Chat, Token, Turn
from support.formats.config import InputError, cli, located
from support.formats.conversation import Conversation
from support.formats.corpora import open_corpus
from support.formats.released import SMALL_DECODER, SMALL_ENCODER, Parts, check_teacher
from support.formats.sampling import shuffled
from support.formats.toy import ToyCorpus
from support.layers.frame_cache import fingerprint
from support.synthesis.augment import augment_clips


@dataclass
class Source:
    """One of a recipe's [[sources]]."""

    SPLIT = "train"  # what is read of a corpus that has several splits

    name: str
    path: str
    weight: float = 1.0  # how often it is drawn
    ce: float = 1.0  # how it is scored: the coefficient of cross-entropy,
    kl: float = 0.0  # and that of the KL to the teacher. Above 0, the source is *distilled*.
    augment: bool = False  # give each clip a new room, microphone and pace whenever it is drawn

    def __post_init__(self) -> None:
        scored = min(self.ce, self.kl) >= 0 and 0 < self.ce + self.kl < math.inf
        if not (scored and 0 < self.weight < math.inf):
            rule = "weight must be positive; ce and kl not negative, nor both 0"
            raise InputError(f"source {self.name}: {rule}")

    def open(self) -> Any:
        """A sequence of conversations, each read when it is indexed."""
        is_toy = self.path.startswith("toy:")
        corpus = ToyCorpus(self.path) if is_toy else open_corpus(Path(self.path), self.SPLIT)
        if not len(corpus):
            raise InputError(f"{self.path} has no examples")
        return corpus


class Tree:
    """Many sequences, with each common prefix stored once (the paper packs; the sharing is ours).

    Padding wastes work, and so does reading the same system prompt for every example. Here are
    the sequences `sys sys a a` and `sys sys b b b`, laid out depth first:

        token      sys sys  a   a   b   b   b
        positions   0   1   2   3   2   3   4      the depth in the tree
        ends        7   7   4   4   7   7   7      token i sees token j if j <= i < ends[j]

    A token sees only its ancestors, so each sequence gets the hidden rows that it would alone.
    """

    def __init__(self, turns: list[Turn]) -> None:
        """A `Turn` is a prompt and one reply, with its loss mask as a list of places:

        Turn(tokens=[<user>, a0, a1, <end>, <assistant>, Noon, <end>], supervised=[5, 6])
        """
        self.children: list[dict[Token, int]] = [{}]  # by node; node 0 is the root, with no token
        self.predictors: list[int] = []  # for each supervised token, the node before it
        self.add(turns)

    def __len__(self) -> int:
        return len(self.children) - 1

    def add(self, turns: list[Turn]) -> int:
        """Returns how many tokens the tree grew by."""
        before = len(self)
        for turn in turns:
            path = [0]  # path[i] is the node of token i - 1, whose row predicts token i
            for token in turn.tokens[:-1]:  # the last token is predicted, but never read
                children = self.children[path[-1]]
                if token not in children:
                    children[token] = len(self.children)
                    self.children.append({})
                path.append(children[token])
            self.predictors += [path[i] for i in turn.supervised]
        return len(self) - before

    def cost(self, other: "Tree") -> int:
        """How many tokens this tree would grow by, if it took in the other."""
        shared = 0
        pairs = [(0, 0)]  # nodes of the two trees that spell the same prefix
        while pairs:
            ours, theirs = pairs.pop()
            for token, their_child in other.children[theirs].items():
                if token in self.children[ours]:
                    pairs.append((self.children[ours][token], their_child))
                    shared += 1
        return len(other) - shared

    def flatten(self) -> tuple[list[Token], list[int], list[int], list[int]]:
        """The tokens, positions and ends drawn above, and the row of each predictor."""
        sizes = [1] * len(self.children)  # of each node's subtree
        for node in reversed(range(len(sizes))):  # children are numbered after their parents
            sizes[node] += sum(sizes[child] for child in self.children[node].values())

        tokens: list[Token] = []
        positions, ends, row_of = [], [], {}
        stack = [(token, node, 0) for token, node in reversed(self.children[0].items())]
        while stack:
            token, node, depth = stack.pop()
            row_of[node] = len(tokens)
            tokens.append(token)
            positions.append(depth)
            ends.append(row_of[node] + sizes[node])  # depth first, a subtree is one run of rows
            for token, child in reversed(self.children[node].items()):
                stack.append((token, child, depth + 1))
        return tokens, positions, ends, [row_of[node] for node in self.predictors]

    def view(self, model: SpeechModel) -> View:
        """The tree as tensors. An empty one gets one dummy token, so that a model can still run."""
        tokens, positions, ends, rows = self.flatten() if len(self) else ([0], [0], [1], [])
        numbers = (torch.tensor(column, dtype=torch.long) for column in (positions, ends, rows))
        return View(model.inputs(tokens), *numbers)


@dataclass
class Example:
    """One conversation, as tokens. Each assistant message is a `Turn` of its own."""

    source: int
    audio_view: list[Turn]
    text_view: list[Turn]  # empty unless the source is distilled
    seconds: float  # of sound

    def __post_init__(self) -> None:
        self.tree = Tree(self.audio_view)
        self.targets = [target for turn in self.audio_view for target in turn.targets]
        text_targets = [target for turn in self.text_view for target in turn.targets]
        if self.text_view and text_targets != self.targets:  # the KL pairs their rows by order
            raise InputError("the two views do not have the same supervised tokens")
        if not self.targets:
            raise InputError("there is no assistant message to learn from")


def make_example(
    chat: Chat,
    conversation: Conversation,
    source: int = 0,
    distilled: bool = False,
    pack_tokens: int = 0,
) -> Example:
    """`chat` applies the backbone's own chat template, and marks the replies' tokens."""
    audio_view = chat.turns(conversation, pack_tokens=pack_tokens)
    text_view = chat.turns(conversation, text_view=True) if distilled else []
    samples = sum(len(part["clip"].waveform) for part in conversation.parts("audio"))
    return Example(source, audio_view, text_view, samples / RATE)


@dataclass
class Pack:
    """Many examples as tensors: what one forward pass trains on."""

    audio_view: View  # what the student reads; it has N rows
    text_view: View  # what the teacher reads: the distilled examples only, with M rows
    distilled: Tensor  # (M,): which of the student's rows each of the teacher's belongs to
    targets: Tensor  # (N,)
    ce_weight: Tensor  # (N,)
    kl_weight: Tensor  # (N,)
    sources: Tensor  # (N,), for the log
    counts: Tensor  # for the log, by source: examples, tokens, packed tokens, targets, seconds


def make_pack(model: SpeechModel, sources: list[Source], examples: list[Example]) -> Pack:
    audio_tree, text_tree = Tree([]), Tree([])
    targets: list[Token] = []
    row_sources: list[int] = []
    distilled: list[int] = []
    counts = np.zeros((len(sources), 5))
    for example in examples:
        packed_tokens = audio_tree.add(example.audio_view)
        text_tree.add(example.text_view)
        N = len(example.targets)
        if example.text_view:
            distilled += range(len(targets), len(targets) + N)
        targets += example.targets
        row_sources += [example.source] * N
        counts[example.source] += 1, len(example.tree), packed_tokens, N, example.seconds
    return Pack(
        audio_view=audio_tree.view(model),
        text_view=text_tree.view(model),
        distilled=torch.tensor(distilled, dtype=torch.long),
        targets=model.targets(targets),
        ce_weight=torch.tensor([float(sources[source].ce) for source in row_sources]),
        kl_weight=torch.tensor([float(sources[source].kl) for source in row_sources]),
        sources=torch.tensor(row_sources, dtype=torch.long),
        counts=torch.from_numpy(counts),
    )


# The stream. Everything random in it is a function of the seed and of a draw's number, so its
# position is a few integers, and a resumed run sees the same examples as an unbroken one.

Draw = tuple[int, int]  # a source, and how many of its examples come before this one


@dataclass
class Mixture:
    """The sources, each an endless series of shuffled epochs."""

    sources: list[Source]
    make_example: Callable[[Conversation, int, bool], Example]
    seed: int
    pack_tokens: int = 1024
    packs_per_step: int = 1  # and so the number of data shards, which are described below
    augment: Callable[[Conversation, np.random.Generator], None] = augment_clips
    max_seconds: float | None = None  # of an example's sound: no more is worth decoding
    max_bad_rows: int = 0
    cache_frames: bool = False

    def __post_init__(self) -> None:
        self.corpora = [source.open() for source in self.sources]

    def draws(self, shard: int, drawn: list[int]) -> Iterator[Draw]:
        """A data shard's draws, after it has `drawn` so many from each source."""
        drawn = list(drawn)
        weights = [source.weight for source in self.sources]
        while True:
            rng = random.Random(f"{self.seed} {shard} {sum(drawn)}")
            [source] = rng.choices(range(len(weights)), weights)
            yield source, drawn[source] * self.packs_per_step + shard
            drawn[source] += 1

    def row(self, source: int, draw: int) -> int:
        size = len(self.corpora[source])
        epoch, index = divmod(draw, size)
        return shuffled(index, size, key=f"{self.seed} {source} {epoch}")

    def conversation(self, source: int, draw: int) -> Conversation:
        conversation = self.corpora[source][self.row(source, draw)]
        with located(conversation.where):  # an error will name the row's file and line
            if self.max_seconds:
                conversation.read_clips(self.max_seconds, "too long for pack_tokens")
            if self.sources[source].augment:
                self.augment(conversation, np.random.default_rng([self.seed, source, draw]))
            elif self.cache_frames:  # these clips will be the same in the next epoch
                for part in conversation.parts("audio"):
                    part["clip"].key = fingerprint(part["clip"].waveform)
        return conversation

    def example(self, source: int, draw: int) -> Example:
        conversation = self.conversation(source, draw)
        with located(conversation.where):
            example = self.make_example(conversation, source, self.sources[source].kl > 0)
            if len(example.tree) > self.pack_tokens:
                raise InputError(
                    f"the example has {len(example.tree)} tokens, more than pack_tokens "
                    f"({self.pack_tokens}); shorten or remove it, or start a run with larger packs"
                )
        return example

    def read(self, draw: Draw) -> tuple[Draw, Example | InputError]:
        """A worker's job. The error of a bad row is handed over, so that the row can be skipped."""
        try:
            return draw, self.example(*draw)
        except InputError as error:
            return draw, error


POOL = 96  # examples that a shard holds, to choose among those that share a prefix or fill a gap
CHEAP = 1 / 3  # of a pack. An example that adds more has a long prefix of its own.
NEARLY_FULL = 2.5  # with room for fewer examples than this, the rest of the pack is planned
SHORTEST_EXAMPLE = 4  # tokens


class DataShard:
    """The stream that supplies one pack of every step.

    Of L shards, number n takes draws n, n + L, n + 2L, ... of every source. Ranks divide the
    shards among themselves, so a step holds the same examples on one laptop as on 48 GPUs.
    """

    def __init__(self, mixture: Mixture, number: int, state: dict | None = None) -> None:
        state = state or {"drawn": [0] * len(mixture.sources), "pool": []}
        self.mixture = mixture
        self.number = number
        self.drawn: list[int] = list(state["drawn"])  # from each source
        self.pool = {(s, draw): mixture.example(s, draw) for s, draw in state["pool"]}
        self.bad_rows = {(s, row): cause for s, row, cause in state.get("bad_rows", [])}
        self.draws = mixture.draws(number, self.drawn)
        self.examples: Iterator = map(mixture.read, self.draws)

    def state(self) -> dict:
        bad_rows = [(*row, cause) for row, cause in self.bad_rows.items()]
        return {"drawn": list(self.drawn), "pool": list(self.pool), "bad_rows": bad_rows}

    def fill_pool(self) -> None:
        while len(self.pool) < POOL:
            (source, draw), example = next(self.examples)
            self.drawn[source] += 1
            if isinstance(example, InputError):
                self.bad_rows[source, self.mixture.row(source, draw)] = str(example)
                if error := loader.too_many(self.bad_rows, self.mixture):
                    raise error
            else:
                self.pool[source, draw] = example

    def next_examples(self) -> list[Example]:
        """A pack's worth: take examples from the pool until none fits."""
        tree = Tree([])
        examples: list[Example] = []
        self.fill_pool()
        # A repeated example adds no tokens, so without this bound a tiny corpus would never stop.
        most = self.mixture.pack_tokens // SHORTEST_EXAMPLE + 1
        while len(examples) < most and (draw := self.choose(tree)):
            examples.append(self.pool.pop(draw))
            tree.add(examples[-1].audio_view)
            self.fill_pool()
        return examples

    def choose(self, tree: Tree) -> Draw | None:
        """Which example goes into the tree next. The pool is in order of age.

        1. A pack starts with the oldest example, so that none waits for ever.
        2. Then comes the oldest cheap one. The others do better in a pack that has their prefix.
        3. When the pack is nearly full, look for the set that fills it best.
        """
        if not len(tree):
            return next(iter(self.pool))
        room = self.mixture.pack_tokens - len(tree)
        cheap = CHEAP * self.mixture.pack_tokens
        costs: dict[Draw, int] = {}  # of those that fit
        for draw, example in self.pool.items():
            cost = tree.cost(example.tree)
            if cost <= room:
                costs[draw] = cost
                if len(costs) == 1 and cost <= cheap and room >= NEARLY_FULL * cost:
                    return draw  # a shortcut: rule 2 picks this one, whatever the rest cost
        if not costs:
            return None
        oldest = next(iter(costs))
        draw = next((draw for draw in costs if costs[draw] <= cheap), oldest)
        return draw if room >= NEARLY_FULL * costs[draw] else best_fit(costs, room)


def best_fit(costs: dict[Draw, int], room: int) -> Draw:
    """Find the set of examples that leaves the least room (a subset sum), and return its oldest.

    With costs 5, 4 and 3 and room for 7, the totals are 5, 4, 3 and 4 + 3. So the 4 goes in next.
    """
    first_of: dict[int, Draw] = {}  # each total that some set reaches -> that set's oldest example
    for draw, cost in costs.items():
        for total, first in list(first_of.items()):  # add this example to every earlier set
            if total + cost <= room:
                first_of.setdefault(total + cost, first)
        first_of.setdefault(cost, draw)  # or start a set with it
    return first_of[max(first_of)]


@dataclass
class Batch:
    """One rank's part of a step."""

    packs: list[Pack]
    shards: dict[str, dict] = field(default_factory=dict)  # where its shards stand after it
    error: InputError | None = None  # handed over, not raised, so that the run can be saved first


def make_batches(
    mixture: Mixture, model: SpeechModel, shards: list[DataShard], size: int, workers: int
) -> Iterator[Batch]:
    if workers and shards:
        # A shard's draws do not depend on its packs, so workers can read them ahead of time.
        streams = loader.map_streams(mixture.read, [shard.draws for shard in shards], workers)
        for shard, examples in zip(shards, streams):
            shard.examples = examples
    # Under FSDP every rank must run equally many passes, so empty packs make up the number.
    empty = [make_pack(model, mixture.sources, [])] * size
    while True:
        try:
            packs = [make_pack(model, mixture.sources, shard.next_examples()) for shard in shards]
            batch = Batch(packs + empty[len(packs) :])
        except InputError as error:
            batch = Batch(empty, error=error)
        batch.shards = {str(shard.number): shard.state() for shard in shards}
        yield batch


def batches(
    mixture: Mixture,
    model: SpeechModel,
    states: dict[str, dict],
    rank: int,
    ranks: int,
    workers: int | None = 0,
) -> Iterator[Batch]:
    """The loader: this rank's batches. With `workers`, other processes make the very same ones."""
    if workers is None:
        workers = loader.default_workers(model.device)
    numbers = range(rank, mixture.packs_per_step, ranks)
    shards = [DataShard(mixture, number, states.get(str(number))) for number in numbers]
    size = math.ceil(mixture.packs_per_step / ranks)
    stream = make_batches(mixture, model, shards, size, workers)
    return loader.in_a_process(stream) if workers else stream


@torch.no_grad()
def show_losses(student: SpeechModel, teacher: SpeechModel, conversation: Conversation) -> None:
    """Print each supervised token's CE and KL, and the token that each model finds likeliest."""
    check_teacher(student, teacher)
    distilled = survey.has_text_view(conversation)
    example = make_example(Chat(student), conversation, distilled=distilled)
    pack = make_pack(student, [Source("shown", "", kl=distilled)], [example])
    hidden = student(pack.audio_view)  # (N, D)
    terms = {"ce_weight": pack.ce_weight, "kl_weight": pack.kl_weight}
    likeliest = {"student": student.decoder.logits(hidden).argmax(-1)}
    if distilled:
        terms |= {"teacher_hidden": teacher(pack.text_view), "teacher_head": teacher.decoder.head}
        likeliest["teacher"] = teacher.decoder.logits(terms["teacher_hidden"]).argmax(-1)
    terms = {name: tensor.to(student.device) for name, tensor in terms.items()}
    _, ce, kl = student.loss(plain_mixture_loss, hidden, pack.targets.to(student.device), **terms)
    survey.print_tokens(student.tokenizer, pack.targets, ce, kl, likeliest)


def main(
    path: Path, /, show: int | None = None, model: str | None = None, teacher: str | None = None
) -> None:
    """Say what a corpus holds, and list its bad rows. The exit status is 0 if there are none.

    Args:
        path: A corpus: a file or a folder.
        show: Print only this example (from 1), in both views, with its loss mask.
        model: For --show: a saved model, whose loss on each supervised token is printed too.
        teacher: For --model: the text model to compare with. By default, its own decoder.
    """
    if model and show is None or teacher and not model:
        raise InputError("--teacher needs a --model, and --model needs --show")
    corpus = open_corpus(path)
    if show is None:
        return survey.summarise(corpus)
    if not 1 <= show <= len(corpus):
        raise InputError(f"--show must be from 1 to {len(corpus)}")
    conversation = corpus[show - 1]
    small = Parts(encoder=SMALL_ENCODER, decoder=SMALL_DECODER)
    student = load(model) if model else assemble(small, seed=0).on_meta()
    with located(conversation.where):
        if survey.print_views(Chat(student), conversation) and model:
            show_losses(student, load(teacher) if teacher else student, conversation)


if __name__ == "__main__":
    cli(main)
