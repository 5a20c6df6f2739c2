"""One training loop for both stages, on a laptop or a cluster (Apriel Voice, 4 and 7).

Stage one trains the projector, so that a frozen decoder can read speech. Stage two trains the
decoder as well, while a frozen copy of it, the teacher, holds it to what it knew. The two differ
only in their recipes. Each step minimises

    sum over supervised tokens of (ce * cross-entropy + kl * KL(teacher || student))
    --------------------------------------------------------------------------------
                            number of supervised tokens

where `ce` and `kl` belong to the token's source. The number is counted over all packs of all
students, so the update does not depend on how the packs are dealt out.

Under torchrun, each process is a student or a teacher. The students share one model through FSDP:
each keeps a slice of every weight. A `Cluster` is a process's place among the others, and
`cluster.sum` adds up a value over the students. One process is a cluster of one student.

Shapes: N supervised rows of a pack, M of them that are distilled, D decoder width.
"""

import math
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from tyro.conf import UseAppendAction

from data import Batch, Pack, batches
from losses import mixture_loss, plain_mixture_loss
from model import Blueprint, SpeechModel
from support.formats.config import InputError, cli
from support.formats.weights import local
from support.layers.frame_cache import FrameCache
from support.layers.hardware import hardware, keep_freed_memory
from support.training import checkpoint, metrics, parallel, plan, startup
from support.training.bad_rows import BadRows
from support.training.muon import Muon
from support.training.parallel import Cluster
from support.training.recipe import Recipe, model_type, read_recipe
from support.training.startup import fit_encoder_norm
from support.training.validation import Validation
from teacher import Lookahead, Teacher, make_teacher, run_teacher


def schedule(step: int, recipe: Recipe) -> float:
    """The share of the peak learning rate at step 1, 2, ...: a linear rise, then half a cosine."""
    warmup_steps = recipe.warmup * recipe.steps
    if step <= warmup_steps:
        return step / warmup_steps
    progress = (step - warmup_steps) / (recipe.steps - warmup_steps)
    cosine = (1 + math.cos(math.pi * progress)) / 2
    return recipe.final_rate + (1 - recipe.final_rate) * cosine


def make_optimizers(
    model: SpeechModel, recipe: Recipe, dtype: torch.dtype
) -> list[torch.optim.Optimizer]:
    """AdamW, as in the paper. With `muon`, the layers' matrices go to Muon instead (ours)."""
    matrices, projector, rest = [], [], []
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        if name.startswith("projector."):
            projector.append(parameter)
        elif recipe.muon and ".layers." in name and parameter.ndim == 2:
            matrices.append(parameter)
        else:
            rest.append(parameter)

    optimizers: list[torch.optim.Optimizer] = []
    if matrices:
        optimizers.append(Muon([{"params": matrices, "peak": recipe.learning_rate}], dtype))
    groups = [
        {"params": rest, "peak": recipe.learning_rate},
        {"params": projector, "peak": recipe.projector_learning_rate or recipe.learning_rate},
    ]
    if groups := [group for group in groups if group["params"]]:
        optimizers.append(torch.optim.AdamW(groups, betas=(0.9, 0.95), weight_decay=0, fused=True))
    return optimizers


class Student:
    """The model being trained, and its optimizers. Under torchrun, this rank's slice of both."""

    def __init__(self, blueprint: Blueprint, recipe: Recipe, cluster: Cluster) -> None:
        self.recipe = recipe
        self.cluster = cluster
        self.blueprint = blueprint
        self.tools = recipe.read_tools()  # to be saved with the model
        self.data_state: dict[str, dict] = {}  # the data's position after the last step
        model = blueprint.on_meta()
        self.validation = Validation(recipe, model, cluster)
        recipe.set_trainable(model, cluster.dtype)  # all the decoder is fp32 if any of it learns
        if cluster.compiles:
            parallel.compile_layers(model.decoder, recipe.pack_tokens)
        if recipe.activation_checkpointing:
            parallel.recompute_layers(model)
        if cluster.group:
            parallel.shard(model, cluster)
        self.model = blueprint.load_weights(model, cluster.device)  # only this rank's slices
        model.frame_cache = FrameCache(recipe.frame_cache_gib * 2**30, cluster.device.type == "cpu")
        self.optimizers = make_optimizers(model, recipe, cluster.dtype)
        self.objective = plain_mixture_loss if recipe.loss == "plain" else mixture_loss

    def loss(
        self, pack: Pack, teacher_rows: Tensor, teacher: Teacher, scale: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """A pack's summed loss times `scale`, and its CE and KL by row. teacher_rows is (M, D)."""
        device, dtype = self.cluster.device, self.cluster.dtype
        # The loss takes a teacher row for each student row. Those with no KL weight are never read.
        teacher_hidden = teacher_rows.new_zeros(len(pack.targets), teacher_rows.shape[1])  # (N, D)
        teacher_hidden[pack.distilled.to(device)] = teacher_rows
        with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
            hidden = self.model(pack.audio_view).to(dtype)  # (N, D)
            return self.model.loss(
                self.objective,
                hidden,
                pack.targets.to(device),
                ce_weight=scale * pack.ce_weight.to(device),
                kl_weight=scale * pack.kl_weight.to(device),
                teacher_hidden=teacher_hidden,
                teacher_head=teacher.head,
            )

    def backward(
        self, batch: Batch, teacher_rows: list[Tensor], teacher: Teacher
    ) -> tuple[float, Tensor]:
        """Add up the gradient, a pack at a time. Returns the step's loss, and sums for the log."""
        cluster = self.cluster
        supervised_tokens = float(cluster.sum(sum(len(pack.targets) for pack in batch.packs)))
        # FSDP averages the students' gradients, and we want their sum.
        scale = cluster.students / supervised_tokens
        total, tallies = 0.0, []
        for pack, rows in zip(batch.packs, teacher_rows):
            loss, ce, kl = self.loss(pack, rows, teacher, scale)
            loss.backward()
            total += loss.item()
            tallies.append(metrics.tally(pack, ce, kl))
        return float(cluster.sum(total)) / cluster.students, torch.stack(tallies).sum(0)

    def clip_gradient(self) -> float:
        """Shorten the gradient to `clip_norm` at most, and return the norm that it had."""
        groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        slices = [local(p.grad) for group in groups for p in group["params"] if p.grad is not None]
        squared = torch.nn.utils.get_total_norm(slices).double() ** 2  # of this rank's slices
        norm = math.sqrt(self.cluster.sum(squared))
        if norm > self.recipe.clip_norm:
            torch._foreach_mul_(slices, self.recipe.clip_norm / norm)
        return norm

    def update(self, step: int) -> float:
        """Returns the decoder's learning rate, or the projector's if only that learns."""
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = schedule(step, self.recipe) * group["peak"]
            optimizer.step()
            optimizer.zero_grad()
        return self.optimizers[0].param_groups[0]["lr"]


def loop(
    student: Student, lookahead: Lookahead, bad_rows: BadRows, start: int, out: Path
) -> str | None:
    """Train from step `start` to the last. If the run must end sooner, returns the reason."""
    model, recipe, cluster = student.model, student.recipe, student.cluster
    keep_freed_memory(cluster.device)
    if reason := cluster.stop_reason(bad_rows.check(lookahead.upcoming)):
        return reason
    with closing(metrics.Log(out, recipe, model, cluster, start)) as log:
        for step in range(start + 1, recipe.steps + 1):
            batch, teacher_rows, waited = lookahead.next()
            loss, tally = student.backward(batch, teacher_rows, lookahead.teacher)
            norm = student.clip_gradient()
            if not math.isfinite(loss + norm):
                return (
                    f"step {step}: the loss ({loss:.3g}) or its gradient is not finite. The update "
                    "was not applied, and the last checkpoint is untouched. Try a lower "
                    "learning_rate, with a new --out"
                )
            rate = student.update(step)
            student.data_state = batch.shards
            if student.validation.is_due(step):
                log.validate(partial(student.validation.scores, student.loss, lookahead))
            log.step(step, tally, waited, loss=loss, grad_norm=norm, learning_rate=rate)

            # One bad row too many, or a signal, on any student. All must stop together.
            reason = cluster.stop_reason(bad_rows.check(lookahead.upcoming))
            if step < recipe.steps and (reason or step % recipe.save_every == 0):
                lookahead.drain()
                if error := checkpoint.save(out, student, step):
                    return error
                if reason:
                    saved = f"Step {step} is saved in {out}"
                    return f"{reason}\n{saved}, and the same command continues from there."
    return None


def run_student(blueprint: Blueprint, recipe: Recipe, cluster: Cluster, out: Path) -> str | None:
    """A student rank's whole job: get ready, loop, and save the model. Returns what `loop` does."""
    # The inputs are opened before the weights, which may take minutes to load.
    mixture = recipe.mixture(blueprint.on_meta())
    teacher_blueprint = recipe.teacher_blueprint(blueprint)
    startup.check_run(recipe, mixture, blueprint.on_meta(), cluster.dtype, out)

    student = Student(blueprint, recipe, cluster)
    model = student.model
    teacher = make_teacher(teacher_blueprint, recipe, model, cluster)
    start = checkpoint.resume(out, student)
    if start == 0 and recipe.model.encoder and recipe.model.fit_encoder_norm:
        if cluster.rank == 0:
            fit_encoder_norm(model, mixture)
        cluster.broadcast(model.encoder.layer_norm)  # two machines' fits could differ by rounding

    with cluster.deferring_signals():  # SIGTERM and Ctrl-C let the step end and be saved
        states, workers = student.data_state, recipe.loader_workers
        stream = batches(mixture, model, states, cluster.student, cluster.students, workers)
        lookahead = Lookahead(teacher, stream)
        reason = loop(student, lookahead, BadRows(mixture, cluster, out), start, out)
        lookahead.close()
        if reason:
            return reason
        checkpoint.export(out, student)
    return None


def train(recipe: Recipe, out: Path, teachers: int = 0) -> None:
    """Leave a trained model in out/model, or raise InputError. Every rank starts here."""
    recipe.check_teachers(teachers)
    startup.check_machine(recipe)
    device, dtype = hardware(recipe.precision)
    with (
        parallel.join(device, dtype, teachers) as cluster,
        checkpoint.claim(out, recipe, cluster) as finished,
    ):
        if finished:
            return print(f"{out} is finished already")
        blueprint = recipe.blueprint()
        if cluster.is_teacher:
            return run_teacher(recipe.teacher_blueprint(blueprint), recipe, cluster)
        reason = run_student(blueprint, recipe, cluster, out)
    if reason:
        raise InputError(reason)


def main(
    recipe: Path,
    /,
    out: Path | None = None,
    steps: int | None = None,
    teachers: int = 0,
    set: UseAppendAction[Sequence[list[str]]] = (),
    dry_run: bool = False,
    nodes: int = 1,
    gpus: int = 1,
    gpu_gib: float = 80,
    mfu: float = 0.1,
    host_gib: float = 1024,
    network_gbps: float = 3200,
) -> None:
    """Train what a recipe describes, alone or under torchrun. The same command again resumes.

    Args:
        recipe: A TOML file, such as recipes/toy.toml.
        out: The run's folder. The result is OUT/model.
        steps: The length of the run and of its schedule, in place of the recipe's. More extend it.
        teachers: How many ranks of each node are teachers. With 0, each student runs its own.
        set: KEY=VALUE, in place of the recipe's: learning_rate=1e-4 sources.chats.kl=1
        dry_run: Only check this machine, and estimate memory and time on those of the next flags.
        nodes: For a dry run: how many nodes.
        gpus: For a dry run: the GPUs of each node, teachers included.
        gpu_gib: For a dry run: the memory of each GPU.
        mfu: For a dry run: the share of an H100's peak that each GPU reaches.
        host_gib: For a dry run: the main memory of each node.
        network_gbps: For a dry run: the gigabits a second of each node's network cards together.
    """
    kind: type[Recipe] = Recipe
    overrides = [override for flag in set for override in flag]
    if model_type(recipe, overrides) == "voila":
        from voila.train import VoilaRecipe

        kind = VoilaRecipe
    settings = read_recipe(recipe, steps, kind, overrides)
    machines = plan.Machines(nodes, gpus, gpu_gib, mfu, host_gib, network_gbps)
    if dry_run:
        plan.dry_run(settings, machines, teachers, out)
    elif machines != plan.Machines():
        raise InputError("--nodes, --gpus and the machines' other flags are for --dry-run only")
    elif out is None:
        raise InputError("name the run's folder with --out, or ask for a --dry-run")
    else:
        train(settings, out, teachers)


if __name__ == "__main__":
    cli(main)
