"""Who does what under torchrun, and how the students share one model (Apriel Voice, 7.1).

The last T ranks of each node are teachers, and serve only that node's students. Students shard the model with
FSDP2: each keeps a slice of every layer, and a layer is gathered just for the moment that it runs. All of this
is applied from outside, so the model's code knows nothing of it. One process is a cluster of one student.
"""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from model import Decoder, SpeechModel
from support.formats.config import InputError

TIMEOUT = timedelta(minutes=30)  # a rank waits this long for others that are loading, compiling or saving


def assign(world: int, per_node: int, teachers: int) -> dict[int, int | None]:
    """Each student's rank -> its teacher's rank."""
    students = per_node - teachers
    if not 0 <= teachers <= students:
        raise InputError(
            f"--teachers {teachers} cannot work with {per_node} process(es) on a node: "
            f"each teacher needs a student, so it must be from 0 to {per_node // 2}"
        )
    if teachers and world % per_node:
        raise InputError("with --teachers, every node must run the same number of processes")
    teacher_of = {}
    for rank in range(world):
        node, seat = divmod(rank, per_node)
        if seat < students:
            teacher_of[rank] = node * per_node + students + seat % teachers if teachers else None
    return teacher_of


@dataclass
class Cluster:
    """This process's place among the others."""

    device: torch.device
    dtype: torch.dtype  # for computing; what learns is kept in fp32
    rank: int
    teacher_of: dict[int, int | None]
    group: Any = None  # the students, for sharding and for sums
    pairs: dict[int, Any] = field(default_factory=dict)  # a group of two for each peer that this rank talks to
    stopping: bool = False

    @property
    def is_teacher(self) -> bool:
        return self.rank not in self.teacher_of

    @property
    def students(self) -> int:
        return len(self.teacher_of)

    @property
    def student(self) -> int:
        return list(self.teacher_of).index(self.rank)

    @property
    def compiles(self) -> bool:
        return self.device.type == "cuda" and self.dtype == torch.bfloat16

    def sum(self, values: Any) -> Tensor:
        """Add up across the students. The result is on the host, so none goes on until all have come."""
        total = torch.as_tensor(values, dtype=torch.float64).to(self.device, copy=True)
        if self.group:
            dist.all_reduce(total, group=self.group)
        return total.cpu()

    def gather(self, value: Any) -> list:
        """Every student's value."""
        values = [value] * self.students
        if self.group:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def first(self, error: str | None) -> str | None:
        """Any student's error. They must all hear of it: one that left alone would leave the rest waiting."""
        return next(filter(None, self.gather(error))) if self.sum(bool(error)) else None

    def broadcast(self, module: torch.nn.Module) -> None:
        """Give every student the first one's parameters."""
        if self.group:
            for parameter in module.parameters():
                dist.broadcast(parameter.data, src=0, group=self.group)

    def stop_reason(self, error: Exception | None) -> str | None:
        """Any student's reason to stop."""
        return self.first(str(error) if error else "the run was told to stop" if self.stopping else None)

    @contextmanager
    def deferring_signals(self) -> Iterator[None]:
        """SIGTERM and Ctrl-C only set `stopping`, so that the step can end and be saved. A second Ctrl-C is final."""

        def defer(number: int, frame: object) -> None:
            if self.stopping and number == signal.SIGINT and not self.group:  # torchrun repeats its signals
                raise KeyboardInterrupt
            self.stopping = True

        before = {number: signal.signal(number, defer) for number in (signal.SIGTERM, signal.SIGINT)}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)


@contextmanager
def join(device: torch.device, dtype: torch.dtype, teachers: int) -> Iterator[Cluster]:
    """Meet the processes that torchrun started. A caller that has called init_process_group keeps its own group."""
    world, rank = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
    per_node = int(os.environ.get("LOCAL_WORLD_SIZE", world))
    cluster = Cluster(device, dtype, rank, assign(world, per_node, teachers))
    if "RANK" not in os.environ:
        yield cluster
        return
    if device.type == "cuda":
        if (gpu := int(os.environ["LOCAL_RANK"])) >= torch.cuda.device_count():
            raise InputError(f"{per_node} processes need a GPU each, and this node has {torch.cuda.device_count()}")
        torch.cuda.set_device(gpu)
    if ours := not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=TIMEOUT)
    # Every rank must create every group, in the same order, member or not.
    cluster.group = dist.new_group(list(cluster.teacher_of), TIMEOUT)
    for student, teacher in cluster.teacher_of.items():
        if teacher is not None:
            pair = dist.new_group([student, teacher], TIMEOUT)
            if rank in (student, teacher):
                cluster.pairs[teacher if rank == student else student] = pair
    try:
        yield cluster
    except RuntimeError as error:
        if not (isinstance(error, dist.DistError) or "gloo" in str(error)):  # gloo's errors have no class of their own
            raise
        cause = str(error).partition("Exception raised from")[0].strip()  # without the C++ stack
        raise InputError(
            f"rank {rank} lost contact with another process, or never reached it. "
            f"The same command resumes from the last checkpoint.\n({cause})"
        ) from None
    if ours:  # but not after an error: NCCL would wait here for the others
        dist.destroy_process_group()


def compile_layers(decoder: Decoder, pack_tokens: int) -> None:
    """For training on a GPU: fuse the norms, the rotations and the shuffles between experts.

    Packs are padded to a multiple of `pack_tokens` from now on, so that each kind of layer is compiled once. Only
    `forward` is compiled, which leaves the hooks of FSDP and of activation checkpointing outside.
    """

    def pad(module: Decoder, inputs: tuple) -> tuple:
        embeds, layout = inputs
        extra = -len(embeds) % pack_tokens
        return F.pad(embeds, (0, 0, 0, extra)), layout.padded(extra)

    decoder.register_forward_pre_hook(pad)
    torch._dynamo.config.recompile_limit = 32  # student and teacher each have several kinds of layer
    for layer in decoder.layers:
        layer.forward = torch.compile(layer.forward, dynamic=False)


def recompute_layers(model: SpeechModel) -> None:
    """Activation checkpointing: keep only each layer's input, and run the layer again in the backward pass."""
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    for i, layer in enumerate(model.decoder.layers):
        model.decoder.layers[i] = checkpoint_wrapper(layer, preserve_rng_state=False)


def stays_whole(name: str) -> bool:
    """The encoder and the vision tower are not sharded: a rank with only text skips them, and would miss a gather."""
    return name.startswith(("encoder.", "vision."))


def shard(model: SpeechModel, cluster: Cluster) -> None:
    """Master weights and gradient sums stay fp32; what is gathered for computing has the cluster's dtype."""
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = DeviceMesh.from_group(cluster.group, cluster.device.type)  # the default mesh would include the teachers
    policy = MixedPrecisionPolicy(cluster.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for layer in model.decoder.layers:
        fully_shard(layer, mesh=mesh, mp_policy=policy)
    # FSDP starts its backward work from the output's gradient, so there must be one even if only the head learns.
    model.register_forward_hook(lambda module, inputs, hidden: hidden.requires_grad_(torch.is_grad_enabled()))
    # The rest stays gathered after the forward pass, because the loss has yet to read the head.
    whole = {parameter for name, parameter in model.named_parameters() if stays_whole(name)}
    fully_shard(model, mesh=mesh, mp_policy=policy, ignored_params=whole, reshard_after_forward=False)
