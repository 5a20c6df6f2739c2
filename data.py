"""Sources -> mixed, packed, resumable batches (Apriel Voice, 4.4 and 6.2).

A source has a `weight`, which is how often it is drawn, and separately `ce` and `kl`, which are how it is scored.

A step is a fixed number of packs, and each of them comes from its own lane: an endless stream with its own share
of every source. Ranks divide the lanes among themselves. So a step holds the same examples on one laptop as on
48 GPUs, each rank reads only its own audio, and a lane's position is a few integers.
"""

if __name__ == "__main__":
    import flags

    flags.check("survey")

import hashlib
import math
import random
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from audio import RATE, Clip
from augment import disguise, garble
from chat import Chat, Turn
from codec import FRAME_SECONDS
from config import InputError, cli, located
from conversation import Conversation
from corpora import open_corpus
from packing import Layout, Tree
from toy import ToyCorpus
from voila_chat import VoilaChat

POOL = 96  # how many examples a lane holds in hand, to find some that share a prefix or fill the end of a pack


@dataclass
class Source:
    """One of a recipe's [[sources]]."""

    name: str
    path: str
    weight: float = 1.0
    ce: float = 1.0
    kl: float = 0.0
    augment: bool = False

    def __post_init__(self) -> None:
        if not (0 < self.weight < math.inf and min(self.ce, self.kl) >= 0 and 0 < self.ce + self.kl < math.inf):
            raise InputError(f"source {self.name}: weight must be positive; ce and kl not negative, nor both 0")

    def open(self) -> Any:
        corpus = ToyCorpus(self.path[4:]) if self.path.startswith("toy:") else open_corpus(Path(self.path))
        if not len(corpus):
            raise InputError(f"{self.path} has no examples")
        return corpus


@dataclass
class Example:
    source: int
    audio_view: list[Turn]
    text_view: list[Turn]  # empty unless the source is distilled
    seconds: float

    def __post_init__(self) -> None:
        self.tree = Tree(self.audio_view)
        self.targets = [target for turn in self.audio_view for target in turn.targets]
        # The KL pairs the student's rows with the teacher's by order alone.
        if self.text_view and self.targets != [target for turn in self.text_view for target in turn.targets]:
            raise InputError("the audio view and the text view do not have the same supervised tokens")
        if not self.targets:
            raise InputError("there is no assistant message to learn from")


def make_example(
    chat: Chat | VoilaChat, conversation: Conversation, source: int = 0, distilled: bool = False
) -> Example:
    with located(conversation.where):
        seconds = sum(len(part["clip"].waveform) for part in conversation.parts("audio")) / RATE
        seconds += sum(len(part["codes"]) for part in conversation.parts("codes")) * FRAME_SECONDS
        text_view = chat.turns(conversation, text_view=True) if distilled else []
        return Example(source, chat.turns(conversation), text_view, seconds)


@dataclass
class Pack:
    examples: list[Example]
    audio_view: Layout  # what the student reads
    text_view: Layout  # what the teacher reads: the distilled examples only
    targets: list[int]
    sources: list[int]  # each target's source
    costs: list[int]  # how many tokens each example added


def make_pack(examples: list[Example]) -> Pack:
    tree = Tree([])
    costs = [tree.add(example.audio_view) for example in examples]
    return Pack(
        examples,
        tree.layout(),
        Tree([turn for example in examples for turn in example.text_view]).layout(),
        [target for example in examples for target in example.targets],
        [example.source for example in examples for _ in example.targets],
        costs,
    )


def shuffled(index: int, size: int, key: str) -> int:
    """Element `index` of a random permutation of range(size), without storing the permutation.

    Mixing each half of the bits into the other can be undone, so it permutes a power of four (a Feistel network).
    A result beyond `size` is sent round again.
    """
    bits = (size.bit_length() + 1) // 2
    while True:
        left, right = divmod(index, 1 << bits)
        for turn in range(4):
            mixed = int.from_bytes(hashlib.blake2b(f"{key} {turn} {right}".encode(), digest_size=8).digest())
            left, right = right, left ^ mixed % (1 << bits)
        if (index := left << bits | right) < size:
            return index


class Mixture:
    """The sources, each an endless series of shuffled epochs."""

    def __init__(
        self, sources: list[Source], chat: Chat | VoilaChat, seed: int, pack_tokens: int = 1024, lanes: int = 1
    ) -> None:
        self.sources, self.chat, self.seed, self.pack_tokens, self.lanes = sources, chat, seed, pack_tokens, lanes
        self.corpora = [source.open() for source in sources]

    def conversation(self, source: int, draw: int) -> Conversation:
        corpus = self.corpora[source]
        epoch, index = divmod(draw, len(corpus))
        conversation = corpus[shuffled(index, len(corpus), f"{self.seed} {source} {epoch}")]
        if self.sources[source].augment:
            rng = np.random.default_rng([self.seed, source, draw])
            with located(conversation.where):
                for part in conversation.parts("audio"):
                    part["clip"] = Clip(disguise(part["clip"].waveform, rng))
                for part in (part for m in conversation.messages if m["role"] == "user" for part in m["content"]):
                    if part["type"] == "codes":
                        part["codes"] = garble(part["codes"], rng)
        return conversation

    def example(self, source: int, draw: int) -> Example:
        conversation = self.conversation(source, draw)
        example = make_example(self.chat, conversation, source, self.sources[source].kl > 0)
        if len(example.tree) > self.pack_tokens:
            raise InputError(
                f"{conversation.where}: the example has {len(example.tree)} tokens, more than pack_tokens "
                f"({self.pack_tokens}); shorten or remove it, or start a run with larger packs"
            )
        return example


class Lane:
    """Lane n of L takes draws n, n + L, n + 2L, ... of every source, so together the lanes see each epoch once."""

    def __init__(self, mixture: Mixture, number: int, state: dict | None = None) -> None:
        self.mixture, self.number = mixture, number
        self.drawn: list[int] = list(state["drawn"]) if state else [0] * len(mixture.sources)
        self.pool = {(source, draw): mixture.example(source, draw) for source, draw in state["pool"]} if state else {}

    def state(self) -> dict:
        return {"drawn": list(self.drawn), "pool": list(self.pool)}

    def draw(self) -> None:
        mixture = self.mixture
        rng = random.Random(f"{mixture.seed} {self.number} {sum(self.drawn)}")
        [source] = rng.choices(range(len(mixture.sources)), [source.weight for source in mixture.sources])
        draw = self.drawn[source] * mixture.lanes + self.number
        self.pool[source, draw] = mixture.example(source, draw)
        self.drawn[source] += 1

    def next_pack(self) -> Pack:
        """Start with the oldest example, so that none waits for ever, and add others until nothing fits."""
        tree, size = Tree([]), self.mixture.pack_tokens
        examples: list[Example] = []
        while True:
            while len(self.pool) < POOL:
                self.draw()
            room = size - len(tree)
            costs: dict[tuple[int, int], int] = {}  # of those that fit, oldest first
            for key, example in self.pool.items():
                if (cost := len(example.tree) - tree.overlap(example.tree)) <= room:
                    costs[key] = cost
                    if len(costs) == 1 and cost <= size // 3 and room >= 2.5 * cost:
                        break  # the oldest will do, so the rest need not be priced
            fitting = list(costs)
            # A copy of an example adds no tokens, so a tiny corpus would never fill a pack.
            if not fitting or len(examples) >= size // 4 + 1:
                return make_pack(examples)
            # One that brings a long prefix of its own does better to wait for a pack of its kind.
            key = next((key for key in fitting if examples and costs[key] <= size // 3), fitting[0])
            if examples and room < 2.5 * costs[key]:
                key = best_finish(costs, room)
            examples.append(self.pool.pop(key))
            tree.add(examples[-1].audio_view)


def best_finish(costs: dict[tuple[int, int], int], room: int) -> tuple[int, int]:
    """The oldest member of the set of examples that comes closest to `room` (a subset sum)."""
    oldest: dict[int, tuple[int, int]] = {}  # by each total that some set reaches
    for key, cost in costs.items():
        reached = {cost: key} | {total + cost: first for total, first in oldest.items() if total + cost <= room}
        oldest = reached | oldest
    return oldest[max(oldest)]


@dataclass
class Batch:
    """One rank's part of a step."""

    packs: list[Pack]
    lanes: dict[str, dict] = field(default_factory=dict)  # where its lanes stand after it
    error: InputError | None = None  # handed over rather than raised, so that the run can be saved first


def batches(mixture: Mixture, states: dict[str, dict], rank: int, ranks: int) -> Iterator[Batch]:
    """This rank's batches, each made while the one before is in use. Every rank gets equally many packs."""
    lanes = [Lane(mixture, number, states.get(str(number))) for number in range(rank, mixture.lanes, ranks)]
    idle = [make_pack([])] * -(-mixture.lanes // ranks)

    def make() -> Batch:
        try:
            packs = [lane.next_pack() for lane in lanes]
        except InputError as error:
            return Batch(idle, error=error)
        return Batch(packs + idle[len(packs) :], {str(lane.number): lane.state() for lane in lanes})

    with ThreadPoolExecutor(1) as thread:
        batch = make()
        while True:
            upcoming = thread.submit(make)
            yield batch
            batch = upcoming.result()


if __name__ == "__main__":
    from survey import main

    cli(main)
