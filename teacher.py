"""The teacher: the frozen backbone, reading the text view (Apriel Voice, 6.1, 7.1 and 7.2).

It hands over hidden rows, not logits (ours). At the paper's size a row is 5.6 KB and its logits are 524 KB, and a
student that has the teacher's head can still compute the exact KL over the whole vocabulary.

The loop calls `ask(batch k + 1)` before it trains on batch k. On its own rank, the teacher then works ahead:

    teacher    | batch 0 | batch 1  | batch 2  |
    student              | train 0    | train 1    | train 2    |

Messages pass only at the boundaries, and block, so a rank never has two communicators busy at once, as NCCL requires.

Shapes: N distilled rows of a pack, D teacher width.
"""

import base64
import json
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

import weights
from conversation import Picture
from model import Slot, SpeechModel
from packing import Layout
from parallel import Cluster
from store import Blueprint, released_names


@torch.no_grad()
def read(model: SpeechModel, view: Layout) -> Tensor:
    """(N, D)"""
    return model(view.tokens, view.positions, view.ends)[model.tensor(view.rows)]


class LocalTeacher:
    """In the student's process. While the decoder is frozen, `model` is the student itself."""

    def __init__(self, model: SpeechModel, dtype: torch.dtype) -> None:
        self.model, self.dtype = model, dtype
        self.asked: list[Layout] = []

    @property
    def head(self) -> Tensor:
        return self.model.decoder.head

    def ask(self, views: list[Layout]) -> None:
        self.asked = views

    def collect(self) -> list[Tensor]:
        return [read(self.model, view).to(self.dtype) for view in self.asked]

    def drain(self) -> None:
        """Nothing is ever under way."""

    def dismiss(self) -> None:
        """Nobody is waiting."""


class RemoteTeacher:
    """A student's end of the line to a teacher rank."""

    def __init__(self, blueprint: Blueprint, cluster: Cluster, dtype: torch.dtype) -> None:
        [(self.peer, self.group)] = cluster.pairs.items()
        self.device, self.dtype = cluster.device, dtype
        names = dict(released_names(blueprint.skeleton()))
        name = next(name for end in ("lm_head.weight", "embed_tokens.weight") for name in names if name.endswith(end))
        self.head = torch.empty_like(names[name], dtype=dtype, device=cluster.device)
        weights.fill([(name, self.head)], blueprint.tensors)
        self.pending: list[int] = []  # the row counts of the packs that the teacher is working on
        self.ready: list[Tensor] = []

    def ask(self, views: list[Layout]) -> None:
        self.send(write_views(views))
        self.pending = [len(view.rows) for view in views]

    def collect(self) -> list[Tensor]:
        self.drain()
        return self.ready

    def drain(self) -> None:
        """Wait for the work under way, and keep it. The next `ask` starts the pipeline again."""
        if self.pending:
            rows = torch.empty(sum(self.pending), self.head.shape[1], dtype=self.dtype, device=self.device)
            if len(rows):
                dist.recv(rows, self.peer, self.group)
            self.ready, self.pending = list(rows.split(self.pending)), []

    def dismiss(self) -> None:
        self.drain()
        self.send(b"")

    def send(self, message: bytes) -> None:
        dist.send(torch.tensor([len(message)], device=self.device), self.peer, self.group)
        if message:
            dist.send(torch.frombuffer(bytearray(message), dtype=torch.uint8).to(self.device), self.peer, self.group)


def receive(cluster: Cluster, student: int) -> bytes:
    size = torch.zeros(1, dtype=torch.long, device=cluster.device)
    dist.recv(size, student, cluster.pairs[student])
    message = torch.empty(int(size), dtype=torch.uint8, device=cluster.device)
    if len(message):
        dist.recv(message, student, cluster.pairs[student])
    return message.cpu().numpy().tobytes()


def teach(model: SpeechModel, cluster: Cluster) -> None:
    """A teacher rank's whole life: hear from each of its students, compute, answer each, until they say stop."""
    while True:
        requests = {student: receive(cluster, student) for student in cluster.pairs}
        if not any(requests.values()):
            return
        answers = {s: torch.cat([read(model, view) for view in read_views(text)]) for s, text in requests.items()}
        for student, rows in answers.items():
            if len(rows):
                dist.send(rows, student, cluster.pairs[student])


def write_views(views: list[Layout]) -> bytes:
    """Text views as JSON. They hold no sound, but may hold pictures: a slot becomes [picture number, place, size]."""
    pictures = list(dict.fromkeys(t.media for view in views for t in view.tokens if isinstance(t, Slot)))
    files = [p.source.read_bytes() if isinstance(p.source, Path) else bytes(p.source) for p in pictures]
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
