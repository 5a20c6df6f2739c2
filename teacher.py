"""The teacher: the frozen backbone, reading the text view (Apriel Voice, 6.1, 7.1 and 7.2).

It hands over hidden rows, not logits (ours). At the paper's size a row is 5.6 KB and its logits
are 524 KB, and a student that has the teacher's head can still compute the exact KL.

The teacher never learns, so it need not wait for the student's update. That allows *lookahead*:
on a rank of its own, it reads batch k + 1 while the student trains on batch k.

    teacher    | read 1 | read 2 |   | read 3 |   | read 4 |
    student             | train 1    | train 2    | train 3    |

Messages pass only between steps, one at a time. NCCL can deadlock if a rank has two groups busy
at once, and during a step the student's own group is busy with FSDP.

A `Cluster` is a process's place among the others. Its `pairs` map each rank that this one talks
to onto a process group of just those two. Without teacher ranks there are none.

Shapes: M distilled rows of a pack, D the teacher's width, V vocabulary.
"""

from collections.abc import Callable, Iterator
from functools import cache

import torch
import torch.distributed as dist
from torch import Tensor

from data import Batch
from model import Blueprint, SpeechModel, View
from support.formats import released, weights
from support.layers.hardware import now
from support.training.parallel import Cluster, compile_layers
from support.training.recipe import Recipe

# Waits for the teacher's rows, one (M, D) for each view. A second call gives the same at once.
Wait = Callable[[], list[Tensor]]


@torch.no_grad()
def read(model: SpeechModel, view: View) -> Tensor:
    """(M, D). This is all that a teacher computes."""
    return model(view)


class LocalTeacher:
    """A teacher in the student's process. It works only when the student waits for it."""

    def __init__(self, model: SpeechModel, sharded: bool = False) -> None:
        self.model = model
        self.sharded = sharded

    @property
    def head(self) -> Tensor:
        """(V, D)"""
        return self.model.decoder.head

    def submit(self, views: list[View]) -> Wait:
        return cache(lambda: [self.rows(view) for view in views])

    def rows(self, view: View) -> Tensor:
        # Skip empty views, except under FSDP: every rank must join each layer's all-gather.
        if len(view.predictors) or self.sharded:
            return read(self.model, view)
        return torch.empty(0, self.head.shape[1], device=self.model.device)


class RemoteTeacher:
    """The student's end of the link to a teacher rank, which is in `run_teacher`."""

    def __init__(self, blueprint: Blueprint, cluster: Cluster) -> None:
        self.cluster = cluster
        [(self.rank, self.group)] = cluster.pairs.items()  # a student has one teacher
        # Of the teacher's weights, the student loads only the head, to turn rows into logits.
        model = blueprint.on_meta()
        self.head = torch.empty_like(model.decoder.head, dtype=cluster.dtype, device=cluster.device)
        name = "decoder.embed_tokens" if model.decoder.config.tied else "decoder.lm_head"
        weights.fill([(released.name_of(model, f"{name}.weight"), self.head)], blueprint.tensors)

    def submit(self, views: list[View]) -> Wait:
        """Send the views, and return while the teacher reads them."""
        dist.send_object_list([views], self.rank, self.group, self.cluster.device)
        return cache(lambda: self.receive([len(view.predictors) for view in views]))

    def receive(self, counts: list[int]) -> list[Tensor]:
        stopping = torch.empty(1, dtype=torch.long, device=self.cluster.device)
        dist.recv(stopping, self.rank, self.group)
        if stopping:  # the teacher has had SIGTERM, so the students should save and stop
            self.cluster.stopping = True
        # NCCL does not say what it delivers: the shape and the dtype must be the sender's.
        rows = self.head.new_empty(sum(counts), self.head.shape[1])
        if len(rows):
            dist.recv(rows, self.rank, self.group)
        return list(rows.split(counts))

    def close(self) -> None:
        dist.send_object_list([None], self.rank, self.group, self.cluster.device)


Teacher = LocalTeacher | RemoteTeacher


def run_teacher(blueprint: Blueprint, recipe: Recipe, cluster: Cluster) -> None:
    """A teacher rank's loop: receive from each of its students, read, and answer each."""
    model = build(blueprint, recipe, cluster)
    with cluster.deferring_signals():
        while True:
            requests = []
            for student, group in cluster.pairs.items():
                message: list = [None]
                dist.recv_object_list(message, student, group, cluster.device)
                requests.append(message[0])
            if None in requests:  # the students have closed the link
                return
            answers = [torch.cat([read(model, view) for view in views]) for views in requests]
            for (student, group), rows in zip(cluster.pairs.items(), answers):
                # On SIGTERM, tell the student and keep working: it needs us until it has saved.
                stopping = torch.tensor([int(cluster.stopping)], device=cluster.device)
                dist.send(stopping, student, group)
                if len(rows):
                    dist.send(rows, student, group)


class Lookahead:
    """Pairs each batch with its teacher rows, and keeps the teacher one batch ahead."""

    def __init__(self, teacher: Teacher, batches: Iterator[Batch]) -> None:
        self.teacher = teacher
        self.batches = batches
        self.submit(next(batches))

    def submit(self, batch: Batch) -> None:
        self.upcoming = batch
        self.wait = self.teacher.submit([pack.text_view for pack in batch.packs])

    def next(self) -> tuple[Batch, list[Tensor], float]:
        """Batch k, the teacher's rows for each of its packs, and the seconds spent waiting."""
        batch = self.upcoming
        following = next(self.batches)
        start = now()
        rows = self.wait()  # for batch k, which a teacher rank read during the last step
        self.submit(following)  # it reads batch k + 1 while the caller trains on batch k
        return batch, rows, now() - start

    def drain(self) -> None:
        """Receive the answer that is on its way, so that no send is pending during a long save."""
        if isinstance(self.teacher, RemoteTeacher):
            self.wait()

    def close(self) -> None:
        if isinstance(self.teacher, RemoteTeacher):
            self.wait()  # the teacher rank cannot leave until its last answer is received
            self.teacher.close()


def build(blueprint: Blueprint, recipe: Recipe, cluster: Cluster) -> SpeechModel:
    model = blueprint.build(cluster.device, cluster.dtype)
    if cluster.compiles:
        compile_layers(model.decoder, recipe.teacher_tokens)
    return model


def make_teacher(
    blueprint: Blueprint, recipe: Recipe, student: SpeechModel, cluster: Cluster
) -> Teacher:
    """`blueprint` is the teacher's: by default, the backbone that the student started from."""
    if cluster.pairs:
        return RemoteTeacher(blueprint, cluster)
    if not recipe.distils:  # every text view is empty, so this one never runs
        return LocalTeacher(student)
    if recipe.teaches_itself:  # in stage one the student's decoder is frozen, and needs no copy
        return LocalTeacher(student, sharded=cluster.group is not None)
    return LocalTeacher(build(blueprint, recipe, cluster))
