"""Scores on held-out data while a run goes on: CE, the KL to the teacher, and for transcripts the WER.

The students deal out the rows, and add up their counts. The model is only ever run as in training, on a packed tree,
so validation needs nothing more of FSDP, of the compiled layers or of a teacher rank. It draws no random number and
changes no weight, so the run learns the same with it as without.

Shapes: N rows that predict a token, D decoder width.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from data import Example, Pack, Source, Tree, make_pack
from model import SpeechModel
from support.formats.chat import Chat, Token, Turn, question
from support.formats.config import InputError, located
from support.formats.conversation import TRANSCRIBE, Conversation
from support.formats.survey import has_text_view
from support.training.parallel import Cluster
from support.training.recipe import Recipe

EXTRA_TOKENS = 16  # that a transcript may run beyond its reference's length, before it is cut off
LOGIT_ROWS = 256  # at a time. A whole pack's logits would not fit.


class DevSource(Source):
    SPLIT = "dev"


@dataclass
class Transcript:
    source: int
    prompt: list[Token]
    reference: list[int]
    text: str


def is_transcript(conversation: Conversation) -> bool:
    request = conversation.messages[0]["content"]
    is_asked = [part["type"] for part in request] == ["text", "audio"] and request[0]["text"] == TRANSCRIBE
    return is_asked and len(conversation.messages) == 2


def grouped(items: list, sizes: list[int], room: int, cluster: Cluster) -> list[list]:
    """Split items into packs. Under FSDP every student must run equally many, so empty ones make up the number."""
    groups: list[list] = []
    left = 0
    for item, size in zip(items, sizes):
        if size > left:
            groups.append([])
            left = room
        groups[-1].append(item)
        left -= size
    return groups + [[]] * (max(cluster.gather(len(groups))) - len(groups))


class Validation:
    def __init__(self, recipe: Recipe, model: SpeechModel, cluster: Cluster) -> None:
        """Reads this student's rows, once. The model needs no weights yet, so a bad row is found early."""
        self.recipe, self.model, self.cluster = recipe, model, cluster
        self.packs: list[Pack] = []
        self.transcripts: list[Transcript] = []
        if not recipe.validation:
            return
        sources: list[Source] = [
            DevSource(held_out.name, held_out.path, kl=recipe.distils) for held_out in recipe.validation
        ]
        examples, error = [], None
        try:
            examples = self.read(sources)
        except InputError as cause:
            error = f"validation: {cause}"
        if error := cluster.first(error):
            raise InputError(error)
        sizes = [len(example.tree) for example in examples]
        self.packs = [
            make_pack(model, sources, group) for group in grouped(examples, sizes, recipe.pack_tokens, cluster)
        ]

    @cached_property
    def chat(self) -> Chat:
        return Chat(self.model)

    def read(self, sources: list[Source]) -> list[Example]:
        recipe, cluster = self.recipe, self.cluster
        mixture = replace(recipe, sources=sources).mixture(self.model)
        rows = []
        for source, (held_out, corpus) in enumerate(zip(recipe.validation, mixture.corpora)):
            count = min(held_out.rows, len(corpus))
            # Evenly spread, since a corpus's first rows are often one speaker's.
            rows += [(source, i * len(corpus) // count) for i in range(count)]
        examples = []
        for source, row in rows[cluster.student :: cluster.students]:
            conversation = mixture.corpora[source][row]
            with located(conversation.where):
                example = mixture.make_example(conversation, source, recipe.distils and has_text_view(conversation))
                if self.model.hears and is_transcript(conversation):
                    asked, answer = question(conversation)
                    text = "".join(part["text"] for part in answer["content"])
                    self.transcripts.append(Transcript(source, self.chat.prompt(asked), example.targets, text))
            examples.append(example)
        return examples

    def is_due(self, step: int) -> bool:
        return bool(self.packs) and (step % self.recipe.validate_every == 0 or step == self.recipe.steps)

    @torch.no_grad()
    def scores(self, loss: Callable, lookahead: Any) -> dict[str, dict[str, float]]:
        """By source. `loss` is the student's, and `lookahead` is teacher.py's, which this folder may not import."""
        counts = torch.zeros(3, len(self.recipe.validation), 2, dtype=torch.float64)
        ce_counts, kl_counts, wer_counts = counts  # each has a sum and its divisor, for every source
        lookahead.drain()  # a teacher rank answers in order, and it has the next training batch
        for pack in self.packs:
            [teacher_rows] = lookahead.teacher.submit([pack.text_view])()
            _, ce, kl = loss(pack, teacher_rows, lookahead.teacher, 1.0)
            add_rows(ce_counts, pack.sources, ce.cpu())
            add_rows(kl_counts, pack.sources[pack.distilled], kl.cpu()[pack.distilled])
        for transcript, tokens in zip(self.transcripts, self.transcribe()):
            wer_counts[transcript.source] += torch.tensor(self.word_errors(transcript, tokens))
        if self.cluster.group:
            self.model.reshard()  # type: ignore[operator]  # in training, it is the backward pass that does this

        scores: dict[str, dict[str, float]] = {held_out.name: {} for held_out in self.recipe.validation}
        for kind, by_source in zip(("ce", "kl", "wer"), self.cluster.sum(counts).tolist()):
            for name, (total, divisor) in zip(scores, by_source):
                if divisor:
                    scores[name][kind] = total / divisor
        return scores

    def word_errors(self, transcript: Transcript, tokens: list[int]) -> list[float]:
        """As eval.py counts them: the wrong words, and the reference's words."""
        from support.scoring.scoring import recognition  # whose libraries only transcripts need

        reply = self.chat.read(tokens, has_tools=False, prompt=transcript.prompt)
        return recognition(transcript.text, reply.content)["wer"]

    def transcribe(self) -> list[list[int]]:
        """Greedy decoding without a KV cache, in few passes. Each pass checks a guess at the whole rest of a reply.

        The guess stands as far as the model would have chosen the same tokens, and the model's choice follows. So
        the result does not depend on the guess. The first is the reference, and a right transcript takes one pass.
        """
        stops = self.model.tokenizer.stops
        replies: list[list[int]] = [[] for _ in self.transcripts]
        guesses = {i: transcript.reference for i, transcript in enumerate(self.transcripts)}  # of unfinished replies
        while self.cluster.sum(len(guesses)):
            turns = []
            for i, guess in guesses.items():
                known = self.transcripts[i].prompt + replies[i]
                turns.append(Turn([*known, *guess], list(range(len(known), len(known) + len(guess)))))
            for (i, guess), choices in zip(list(guesses.items()), self.likeliest(turns)):
                limit = len(self.transcripts[i].reference) + EXTRA_TOKENS
                accepted = 0
                for guessed, chosen in zip(guess, choices):
                    accepted += 1
                    if chosen != guessed or chosen in stops:
                        break
                replies[i] += choices[:accepted]
                # The later choices followed a wrong token, but many will hold. The 0 stands for one more.
                guesses[i] = [*choices[accepted:], 0][: limit - len(replies[i])]
                if replies[i][-1] in stops or not guesses[i]:
                    del guesses[i]
        return replies

    def likeliest(self, turns: list[Turn]) -> list[list[int]]:
        """For each turn, the model's choice in place of each supervised token."""
        model, cluster = self.model, self.cluster
        choices: list[int] = []
        for group in grouped(turns, [len(turn.tokens) - 1 for turn in turns], self.recipe.pack_tokens, cluster):
            with torch.autocast(cluster.device.type, torch.bfloat16, enabled=cluster.dtype == torch.bfloat16):
                hidden = model(Tree(group).view(model))  # (N, D)
                for rows in hidden.split(LOGIT_ROWS):
                    choices += model.decoder.logits(rows).argmax(-1).tolist()
        remaining = iter(choices)
        return [[next(remaining) for _ in turn.supervised] for turn in turns]


def add_rows(counts: Tensor, sources: Tensor, values: Tensor) -> None:
    """Add each row's value to its source's sum, and 1 to its divisor."""
    counts.index_add_(0, sources, torch.stack([values, torch.ones_like(values)], 1).double())
