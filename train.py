"""One training loop, for both stages, on a laptop or a cluster (Apriel Voice, 4 and 7).

Stage one trains the projector, so that a frozen decoder can read speech. Stage two trains the decoder as well, on
tasks, while a frozen copy of it holds it to what it knew. They differ only in their recipes. Each step minimises

    sum over supervised tokens of (ce * cross-entropy + kl * KL(teacher || student)) / number of supervised tokens

where `ce` and `kl` belong to the token's source, and the number is counted over all packs of all students.

Shapes: N supervised rows of a pack, D decoder width.
"""

import math
import sys
import threading
import time
from pathlib import Path

import torch
from torch import Tensor

import checkpoint
import metrics
import parallel
import store
from chat import Chat
from config import InputError, cli, located
from data import Batch, Mixture, Pack, batches
from losses import mixture_loss
from model import SpeechModel
from parallel import Cluster
from recipe import Recipe, read_recipe, read_tools
from teacher import LocalTeacher, RemoteTeacher, teach

Teacher = LocalTeacher | RemoteTeacher


def schedule(step: int, recipe: Recipe) -> float:
    """The share of the peak learning rate at step 1, 2, ...: a linear warm-up, then half a cosine."""
    warmup = recipe.warmup * recipe.steps
    if step <= warmup:
        return step / warmup
    cosine = (1 + math.cos(math.pi * (step - warmup) / (recipe.steps - warmup))) / 2
    return recipe.final_rate + (1 - recipe.final_rate) * cosine


class Student:
    """The model being trained, with its optimizer."""

    def __init__(self, blueprint: store.Blueprint, recipe: Recipe, cluster: Cluster, dtype: torch.dtype) -> None:
        self.recipe, self.cluster, self.dtype = recipe, cluster, dtype
        model = blueprint.skeleton().to(dtype).requires_grad_(False)
        for prefix in recipe.train:
            model.get_submodule(prefix.split(".")[0]).float()  # small updates would round away in bf16
            model.get_submodule(prefix).requires_grad_(True)
        if recipe.activation_checkpointing:
            parallel.recompute_layers(model)
        if cluster.group:
            parallel.shard(model, cluster, dtype)
        self.model = blueprint.fill(model, cluster.device)
        self.trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        peaks = {"projector": recipe.projector_learning_rate or recipe.learning_rate, "decoder": recipe.learning_rate}
        groups = [
            {"params": [p for p in part.parameters() if p.requires_grad], "peak": peaks[name]}
            for name, part in model.named_children()
            if name in peaks
        ]
        self.optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), weight_decay=0.0, fused=True)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.cluster.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    def loss(self, pack: Pack, teacher: Teacher | None, rows: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """A pack's summed loss, and its CE and KL by row. `rows` are the teacher's, for the distilled rows only."""
        model, view = self.model, pack.audio_view
        with self.autocast():
            hidden = model(view.tokens, view.positions, view.ends)[model.tensor(view.rows)].to(self.dtype)  # (N, D)
        coefficients = torch.tensor([(source.ce, source.kl) for source in self.recipe.sources], device=model.device)
        ce_weight, kl_weight = coefficients[model.tensor(pack.sources)].T
        teacher_hidden = teacher_head = None
        if teacher and rows is not None:
            teacher_hidden, teacher_head = rows.new_zeros(len(hidden), rows.shape[1]), teacher.head
            teacher_hidden[kl_weight > 0] = rows
        head, targets, softcap = model.decoder.head, model.tensor(pack.targets), model.decoder.config.softcap
        return mixture_loss(hidden, head, targets, ce_weight, kl_weight, teacher_hidden, teacher_head, softcap)

    def step(self, step: int, batch: Batch, teacher: Teacher | None, answers: list[Tensor]) -> tuple[Tensor, dict]:
        """One update. Returns the sums by source, and the step's figures."""
        recipe, cluster = self.recipe, self.cluster
        count = float(cluster.sum(sum(len(pack.targets) for pack in batch.packs)))
        losses, tables = [], []
        for i, pack in enumerate(batch.packs):
            loss, ce, kl = self.loss(pack, teacher, answers[i] if teacher else None)
            (loss * cluster.students / count).backward()  # FSDP averages over the students, and we want their sum
            losses.append(loss.detach())
            tables.append(metrics.tally(pack, ce, kl, len(recipe.sources)))
        mean = float(cluster.sum(sum(losses))) / count
        norm = torch.nn.utils.clip_grad_norm_(self.trained, recipe.clip_norm)
        if not math.isfinite(mean + float(norm)):
            raise InputError(
                f"step {step}: the loss ({mean:.3g}) or its gradient is not finite. The update was not applied, and "
                "saved checkpoints are untouched. Try a lower learning_rate, with a new --out"
            )
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak"] * schedule(step, recipe)
        self.optimizer.step()
        self.optimizer.zero_grad()
        figures = {"loss": mean, "grad_norm": float(norm), "learning_rate": self.optimizer.param_groups[0]["lr"]}
        return cluster.sum(sum(tables)), figures


def loop(student: Student, teacher: Teacher | None, mixture: Mixture, out: Path, stop: threading.Event) -> bool:
    """Train from the latest checkpoint on. Returns whether the run reached its last step."""
    model, recipe, cluster = student.model, student.recipe, student.cluster
    progress = checkpoint.resume(out, model, student.optimizer, cluster)
    stream = batches(mixture, progress["lanes"], cluster.student, cluster.students)
    peak = cluster.students * metrics.peak_flops(cluster.device, student.dtype)
    log = metrics.Log(out, recipe, model, progress["step"], peak) if cluster.rank == 0 else None

    def fetch() -> Batch:
        batch = next(stream)
        if teacher:
            teacher.ask([pack.text_view for pack in batch.packs])
        return batch

    step, batch = progress["step"], fetch()
    halted = cluster.sum(batch.error is not None) > 0
    while step < recipe.steps and not halted:
        step, asked = step + 1, time.perf_counter()
        with student.autocast():
            answers = teacher.collect() if teacher else []
        waited = time.perf_counter() - asked
        upcoming = fetch() if step < recipe.steps else Batch([])  # the teacher starts on the next batch now
        table, figures = student.step(step, batch, teacher, answers)
        if log:
            log.step(step, table, teacher_wait=waited, **figures)
        halted = cluster.sum(stop.is_set() or upcoming.error is not None) > 0  # all stop together, or none
        if step < recipe.steps and (halted or step % recipe.save_every == 0):
            if teacher:
                teacher.drain()
            checkpoint.save(out, model, student.optimizer, {"step": step, "lanes": batch.lanes}, cluster)
        batch = upcoming

    if teacher:
        teacher.dismiss()
    if batch.error:
        raise batch.error
    if log and step == recipe.steps:
        log.close()
    return step == recipe.steps


def open_teacher(recipe: Recipe, student: store.Blueprint) -> store.Blueprint:
    teacher = (store.open_model(recipe.teacher) if recipe.teacher else student).backbone()
    ours, theirs = (blueprint.skeleton().decoder.config for blueprint in (student, teacher))
    same_tokens = teacher.tokenizer.controls == student.tokenizer.controls and ours.vocab_size == theirs.vocab_size
    if not same_tokens or ours.softcap != theirs.softcap:
        raise InputError(f"the teacher {recipe.teacher} must have the student's vocabulary and logit softcap")
    return teacher


def standardise(model: SpeechModel, mixture: Mixture) -> None:
    """Fit the encoder's output scale to the first clips of each source. Every rank and every resume gets the same."""
    conversations = [mixture.conversation(source, draw) for source in range(len(mixture.sources)) for draw in range(32)]
    clips = [(c.where, part["clip"]) for c in conversations for part in c.parts("audio")]
    waveforms = []
    for where, clip in clips[:: len(clips) // 64 + 1]:
        with located(where):
            waveforms.append(model.waveform(clip))
    if waveforms:
        model.encoder.standardise(waveforms)


def train(recipe: Recipe, out: Path, teachers: int = 0) -> None:
    device, dtype = store.hardware(recipe.precision)
    if teachers and not recipe.distils:
        raise InputError("no source has a kl coefficient, so teachers would have nothing to do: drop --teachers")
    cluster = parallel.join(device, teachers)
    checkpoint.claim(out, recipe, write=False)
    if (out / "model").exists():
        print(f"{out} is finished already")
        return cluster.leave()
    blueprint = store.assemble(recipe.model, recipe.seed)
    frozen = open_teacher(recipe, blueprint)
    if cluster.is_teacher:
        with parallel.stop_requests():  # ignored: the students need their teacher until they have saved
            teach(frozen.build(device, dtype), cluster)
        return cluster.leave()

    tools = read_tools(Path(recipe.tools)) if recipe.tools else None
    student = Student(blueprint, recipe, cluster, dtype)
    mixture = Mixture(recipe.sources, Chat(student.model), recipe.seed, recipe.pack_tokens, recipe.packs_per_step)
    if not recipe.model.path:
        standardise(student.model, mixture)
    teacher: Teacher | None = None
    if teachers:
        teacher = RemoteTeacher(frozen, cluster, dtype)
    elif recipe.distils:
        unchanged = not (recipe.trains_decoder or recipe.teacher)
        teacher = LocalTeacher(student.model if unchanged else frozen.build(device, dtype), dtype)

    checkpoint.claim(out, recipe, write=cluster.rank == 0)
    with parallel.stop_requests() as stop:
        finished = loop(student, teacher, mixture, out, stop)
    if finished:
        store.save(student.model, out / "model" if cluster.rank == 0 else None, tools)
        checkpoint.remove(checkpoint.saved(out) if cluster.rank == 0 else [])
    cluster.leave()
    if not finished:
        sys.exit(f"stopped early; the same command continues from what is saved in {out}")


def main(recipe: Path, /, out: Path, steps: int | None = None, teachers: int = 0) -> None:
    """Train what a recipe describes. The same command again resumes. For several processes, start it with torchrun.

    Args:
        recipe: A TOML file, such as recipes/toy.toml.
        out: The run's folder. The result is OUT/model.
        steps: The length of the run and of its schedule, in place of the recipe's.
        teachers: How many ranks of each node are teachers. With 0, each student runs the teacher itself.
    """
    train(read_recipe(recipe, steps), out, teachers)


if __name__ == "__main__":
    cli(main)
