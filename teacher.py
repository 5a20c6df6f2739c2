"""The teacher: the frozen backbone, reading the text view (Apriel Voice, 6.1, 7.1 and 7.2).

It hands over hidden rows, not logits (ours). At the paper's size a row is 5.6 KB and its logits are 524 KB, and a
student that has the teacher's head can still compute the exact KL over the whole vocabulary.

The loop asks for batch k + 1 before it trains on batch k. On its own rank, the teacher then works ahead:

    teacher    | read 1 | read 2 |   | read 3 |   | read 4 |
    student             | train 1    | train 2    | train 3    |

Messages pass only at the boundaries, one at a time, so a rank never has two communicators busy, as NCCL requires.

Shapes: N supervised rows of a view, D decoder width.
"""

import base64
import json
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

import weights
from config import InputError
from conversation import Picture
from data import Batch
from model import Slot, SpeechModel
from packing import Layout
from parallel import Cluster
from recipe import Recipe
from store import Blueprint, open_model, released_names


@torch.no_grad()
def read(model: SpeechModel, view: Layout) -> Tensor:
    """(N, D)"""
    return model(view.tokens, view.positions, view.ends)[model.tensor(view.rows)]


class Teacher:
    """What the loop asks of a teacher. This one serves a recipe without KL, and has nothing to say."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.views: list[Layout] = []

    @property
    def head(self) -> Tensor | None:
        return None

    def ask(self, batch: Batch) -> None:
        self.views = [pack.text_view for pack in batch.packs]

    def collect(self) -> list[Tensor]:
        """(N, D) for each pack that was last asked about."""
        return [torch.empty(0, 0, device=self.cluster.device) for _ in self.views]

    def drain(self) -> None:
        """Wait for any work under way, and keep it for `collect`. The next `ask` starts the pipeline again."""

    def dismiss(self) -> None:
        """There will be no more questions."""


class LocalTeacher(Teacher):
    """In the student's process, so it works only when the student waits for it."""

    def __init__(self, model: SpeechModel, cluster: Cluster) -> None:
        super().__init__(cluster)
        self.model = model

    @property
    def head(self) -> Tensor:
        return self.model.decoder.head

    def collect(self) -> list[Tensor]:
        # With nothing to read it may rest, unless it is a sharded student, whose peers would wait for it.
        resting = self.head.new_empty(0, self.head.shape[1]) if not self.cluster.group else None
        return [read(self.model, view) if view.rows or resting is None else resting for view in self.views]


class RemoteTeacher(Teacher):
    """A student's end of the line to a teacher rank, which runs `teach`."""

    def __init__(self, blueprint: Blueprint, cluster: Cluster) -> None:
        super().__init__(cluster)
        [self.peer] = cluster.pairs
        model = blueprint.skeleton()
        ending = "embed_tokens.weight" if model.decoder.config.tied else "lm_head.weight"
        self.weight = torch.empty_like(model.decoder.head, dtype=cluster.dtype, device=cluster.device)
        weights.fill([(n, self.weight) for n, _ in released_names(model) if n.endswith(ending)], blueprint.tensors)
        self.busy = False
        self.answers: list[Tensor] = []

    @property
    def head(self) -> Tensor:
        return self.weight

    def ask(self, batch: Batch) -> None:
        super().ask(batch)
        send_bytes(self.cluster, write_views(self.views), self.peer)
        self.busy = True

    def collect(self) -> list[Tensor]:
        self.drain()
        return self.answers

    def drain(self) -> None:
        if self.busy:
            counts = [len(view.rows) for view in self.views]
            if self.cluster.receive((1,), torch.long, self.peer):
                self.cluster.stopping = True
            rows = self.cluster.receive((sum(counts), self.head.shape[1]), self.head.dtype, self.peer)
            self.answers, self.busy = list(rows.split(counts)), False

    def dismiss(self) -> None:
        self.drain()
        send_bytes(self.cluster, b"", self.peer)


def teach(recipe: Recipe, blueprint: Blueprint, cluster: Cluster) -> None:
    """A teacher rank's whole life: hear from each of its students, read, and answer each, until they dismiss it."""
    model = build(recipe, blueprint, cluster)
    with cluster.deferring_signals():
        while all(requests := [receive_bytes(cluster, student) for student in cluster.pairs]):
            answers = [torch.cat([read(model, view) for view in read_views(request)]) for request in requests]
            for student, rows in zip(cluster.pairs, answers):
                # Told to stop, it passes the word on and keeps working: its students need it until they have saved.
                cluster.send(torch.tensor([int(cluster.stopping)]), student)
                cluster.send(rows, student)


def open_teacher(recipe: Recipe, student: Blueprint) -> Blueprint:
    if not recipe.teacher:
        return student.backbone()
    teacher = open_model(recipe.teacher).backbone()
    ours, theirs = (blueprint.skeleton().decoder.config for blueprint in (student, teacher))
    same_tokens = teacher.tokenizer.controls == student.tokenizer.controls and ours.vocab_size == theirs.vocab_size
    if not same_tokens or ours.softcap != theirs.softcap:
        raise InputError(f"the teacher {recipe.teacher} must have the student's vocabulary and logit softcap")
    return teacher


def build(recipe: Recipe, student: Blueprint, cluster: Cluster) -> SpeechModel:
    model = open_teacher(recipe, student).build(cluster.device, cluster.dtype)
    if cluster.compiles:
        model.decoder.compile_layers(recipe.teacher_tokens)
    return model


def hire(recipe: Recipe, blueprint: Blueprint, student: SpeechModel, cluster: Cluster) -> Teacher:
    """The teacher of a `student` that was built from `blueprint`."""
    if not recipe.distils:
        return Teacher(cluster)
    if cluster.pairs:
        return RemoteTeacher(open_teacher(recipe, blueprint), cluster)
    return LocalTeacher(student if recipe.teaches_itself else build(recipe, blueprint, cluster), cluster)


def send_bytes(cluster: Cluster, message: bytes, peer: int) -> None:
    cluster.send(torch.tensor([len(message)]), peer)
    if message:
        cluster.send(torch.frombuffer(bytearray(message), dtype=torch.uint8), peer)


def receive_bytes(cluster: Cluster, peer: int) -> bytes:
    size = int(cluster.receive((1,), torch.long, peer))
    return cluster.receive((size,), torch.uint8, peer).cpu().numpy().tobytes()


def write_views(views: list[Layout]) -> bytes:
    """Text views as JSON. They hold no sound, but may hold pictures: a slot becomes [picture number, place, size]."""
    pictures: list = list(dict.fromkeys(t.media for view in views for t in view.tokens if isinstance(t, Slot)))
    files = [p.source.read_bytes() if isinstance(p.source, Path) else p.source for p in pictures]
    layouts = [
        vars(view) | {"tokens": [[pictures.index(t.media), *t[1:]] if isinstance(t, Slot) else t for t in view.tokens]}
        for view in views
    ]
    return json.dumps([layouts, [base64.b64encode(file).decode() for file in files]]).encode()


def read_views(message: bytes) -> list[Layout]:
    layouts, files = json.loads(message)
    pictures = [Picture(base64.b64decode(file)) for file in files]
    return [
        replace(Layout(**view), tokens=[Slot(pictures[t[0]], *t[1:]) if type(t) is list else t for t in view["tokens"]])
        for view in layouts
    ]
