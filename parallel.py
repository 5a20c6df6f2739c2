"""Who does what under torchrun, and how the students share one model (Apriel Voice, 7.1).

The last T ranks of each node are teachers, and serve only that node's students. Students shard the model with
FSDP2: each keeps a slice of every layer, and a layer is gathered just for the moment that it runs. All of this
is applied from outside, so the model's code knows nothing of it. One process is a cluster of one student.
"""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from config import InputError
from model import SpeechModel

TIMEOUT = timedelta(hours=1)  # teachers wait this long for students that are loading or saving


def assign(world: int, per_node: int, teachers: int) -> dict[int, int | None]:
    """Each student's rank -> its teacher's rank."""
    students = per_node - teachers
    if teachers < 0 or students < max(teachers, 1):
        raise InputError(
            f"--teachers {teachers} needs a student for each teacher, and a node has {per_node} process(es): "
            "use fewer teachers, or more with torchrun --nproc-per-node"
        )
    if teachers and world % per_node:
        raise InputError("with --teachers, every node must run the same number of processes")
    return {
        rank: rank - rank % per_node + students + rank % per_node % teachers if teachers else None
        for rank in range(world)
        if rank % per_node < students
    }


@dataclass
class Cluster:
    device: torch.device
    rank: int = 0
    teacher_of: dict[int, int | None] = field(default_factory=lambda: {0: None})
    group: Any = None  # the students, for sharding and for sums
    pairs: dict[int, Any] = field(default_factory=dict)  # a group of two for each peer that this rank talks to

    @property
    def is_teacher(self) -> bool:
        return self.rank not in self.teacher_of

    @property
    def students(self) -> int:
        return len(self.teacher_of)

    @property
    def student(self) -> int:
        return list(self.teacher_of).index(self.rank)

    def sum(self, values: Any) -> Tensor:
        """Add up across the students."""
        total = torch.as_tensor(values, dtype=torch.float64, device=self.device)
        if self.group:
            dist.all_reduce(total, group=self.group)
        return total

    def merge(self, part: dict) -> dict:
        """The union of every student's dictionary."""
        parts = [part] * self.students
        if self.group:
            dist.all_gather_object(parts, part, group=self.group)
        return {key: value for part in parts for key, value in part.items()}

    def leave(self) -> None:
        if dist.is_initialized():
            dist.destroy_process_group()


def join(device: torch.device, teachers: int) -> Cluster:
    world, rank = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
    per_node = int(os.environ.get("LOCAL_WORLD_SIZE", world))
    cluster = Cluster(device, rank, assign(world, per_node, teachers))
    if "RANK" not in os.environ:
        return cluster
    if device.type == "cuda":
        if per_node > torch.cuda.device_count():
            raise InputError(f"{per_node} processes need a GPU each, and this node has {torch.cuda.device_count()}")
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=TIMEOUT)
    # Every rank must create every group, in the same order, member or not.
    cluster.group = dist.new_group(list(cluster.teacher_of), TIMEOUT)
    for student, teacher in cluster.teacher_of.items():
        if teacher is not None:
            pair = dist.new_group([student, teacher], TIMEOUT)
            if rank in (student, teacher):
                cluster.pairs[teacher if rank == student else student] = pair
    return cluster


def recompute_layers(model: SpeechModel) -> None:
    """Activation checkpointing: keep only each layer's input, and run the layer again in the backward pass."""
    from torch.distributed._composable import checkpoint

    for layer in model.decoder.layers:
        checkpoint(layer)


def shard(model: SpeechModel, cluster: Cluster, dtype: torch.dtype) -> None:
    """Master weights and gradient sums stay fp32; what is gathered for computing is `dtype`."""
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = DeviceMesh.from_group(cluster.group, cluster.device.type)  # the default mesh would include the teachers
    policy = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for layer in model.decoder.layers:
        fully_shard(layer, mesh=mesh, mp_policy=policy)
    # The encoder and the vision tower stay whole: a rank with only text skips them, and would miss their gathers.
    towers = {p for name, p in model.named_parameters() if name.startswith(("encoder.", "vision."))}
    # The rest stays gathered after the forward pass, because the loss has yet to read the head.
    fully_shard(model, mesh=mesh, mp_policy=policy, ignored_params=towers, reshard_after_forward=False)


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """Turn SIGTERM and Ctrl-C into a flag, so that the loop can finish its step and save. A second Ctrl-C is final."""
    stop = threading.Event()

    def request(number: int, frame: object) -> None:
        if stop.is_set() and number == signal.SIGINT and not dist.is_initialized():  # torchrun repeats each Ctrl-C
            raise KeyboardInterrupt
        stop.set()

    before = {number: signal.signal(number, request) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
