"""One training loop, for both stages, on a laptop or a cluster (Apriel Voice, 4 and 7).

Stage one trains the projector, so that a frozen decoder can read speech. Stage two trains the decoder as well, on
tasks, while a frozen copy of it holds it to what it knew. They differ only in their recipes. Each step minimises

    sum over supervised tokens of (ce * cross-entropy + kl * KL(teacher || student)) / number of supervised tokens

where `ce` and `kl` belong to the token's source, and the number is counted over all packs of all students. So the
update does not depend on how the packs are dealt out. Start reading at `loop`.

Shapes: N supervised rows of a pack, D decoder width.
"""

if __name__ == "__main__":
    import flags

    flags.check("train")

import math
from contextlib import closing
from pathlib import Path

import torch
from torch import Tensor

import checkpoint
import metrics
import parallel
import plan
import store
from chat import Chat
from config import InputError, cli, located
from data import Batch, Mixture, Pack, batches
from losses import mixture_loss
from model import SpeechModel
from optimizer import Optimizer
from parallel import Cluster
from parts import assemble
from recipe import Recipe, read_recipe, read_tools
from teacher import Teacher, hire, teach
from timing import now
from voila import VOILA, VoilaModel
from voila_chat import VoilaChat


class Student:
    """The model being trained, with its optimizer. Under torchrun, this rank's slice of both."""

    def __init__(self, blueprint: store.Blueprint, recipe: Recipe, cluster: Cluster) -> None:
        self.recipe, self.cluster = recipe, cluster
        model = recipe.thaw(blueprint.skeleton(), cluster.dtype)
        if isinstance(model, VoilaModel):
            model.code_noise = recipe.code_noise
        if cluster.compiles:
            model.decoder.compile_layers(recipe.pack_tokens)
        if recipe.activation_checkpointing:
            parallel.recompute_layers(model)
        if cluster.group:
            parallel.shard(model, cluster)
        self.model = blueprint.fill(model, cluster.device)  # only now are weights read, and only this rank's

        self.optimizer = Optimizer(model, recipe, cluster.dtype)

    def loss(self, pack: Pack, teacher: Teacher, answer: Tensor, scale: float) -> tuple[Tensor, Tensor, Tensor]:
        """A pack's summed loss times `scale`, and its CE and KL by row. `answer` has only the distilled rows."""
        model, dtype, view = self.model, self.cluster.dtype, pack.audio_view
        coefficients = torch.tensor([(source.ce, source.kl) for source in self.recipe.sources], device=model.device)
        ce_weight, kl_weight = scale * coefficients[model.tensor(pack.sources)].T
        with torch.autocast(model.device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
            hidden = model(view.tokens, view.positions, view.ends)[model.tensor(view.rows)].to(dtype)  # (N, D)
            if isinstance(model, VoilaModel):
                return model.loss(hidden, pack.targets, ce_weight)
        teacher_hidden = answer.new_zeros(len(hidden), answer.shape[1])
        teacher_hidden[kl_weight > 0] = answer
        head, targets, softcap = model.decoder.head, model.tensor(pack.targets), model.decoder.config.softcap
        return mixture_loss(hidden, head, targets, ce_weight, kl_weight, teacher_hidden, teacher.head, softcap)

    def backward(self, batch: Batch, teacher: Teacher, answers: list[Tensor]) -> tuple[float, Tensor]:
        """Add up the gradient, one pack at a time. Returns the step's loss, and this rank's sums by source."""
        cluster, losses, tallies = self.cluster, [], []
        count = float(cluster.sum(sum(len(pack.targets) for pack in batch.packs)))
        for pack, answer in zip(batch.packs, answers):
            # FSDP averages the students' gradients, and we want their sum.
            loss, ce, kl = self.loss(pack, teacher, answer, scale=cluster.students / count)
            loss.backward()
            losses.append(loss.item())
            tallies.append(metrics.tally(pack, ce, kl, len(self.recipe.sources)))
        return float(cluster.sum(sum(losses))) / cluster.students, torch.stack(tallies).sum(0)


def loop(student: Student, teacher: Teacher, mixture: Mixture, out: Path) -> str | None:
    """Train from the latest checkpoint to the last step. If the run must end sooner, every student returns why."""
    model, optimizer, recipe, cluster = student.model, student.optimizer, student.recipe, student.cluster
    start, lanes = checkpoint.resume(out, model, optimizer, cluster)
    with closing(metrics.Log(out, recipe, model, cluster, start)) as log:
        stream = batches(mixture, lanes, cluster.student, cluster.students)
        batch = next(stream)
        if trouble := cluster.trouble(batch.error):
            return trouble
        teacher.ask(batch)

        for step in range(start + 1, recipe.steps + 1):
            upcoming, arrived = next(stream), now()
            answers = teacher.collect()  # for this batch
            teacher.ask(upcoming)  # it reads the next one while we train on this one
            waited = now() - arrived

            loss, tally = student.backward(batch, teacher, answers)
            norm = optimizer.clip(cluster)
            if not math.isfinite(loss + norm):
                return (
                    f"step {step}: the loss ({loss:.3g}) or its gradient is not finite. The update was not applied, "
                    "and the last checkpoint is untouched. Try a lower learning_rate, with a new --out"
                )
            rate = optimizer.update(step)
            log.step(step, tally, waited, loss=loss, grad_norm=norm, learning_rate=rate)

            trouble = cluster.trouble(upcoming.error)  # a bad row ahead, or a signal to stop
            if step < recipe.steps and (trouble or step % recipe.save_every == 0):
                teacher.drain()
                checkpoint.save(out, model, optimizer, cluster, step, batch.lanes)
                if trouble:
                    return f"{trouble}\nStep {step} is saved in {out}, and the same command continues from there."
            batch = upcoming
    return None


def standardise(model: SpeechModel, mixture: Mixture) -> None:
    """Fit the encoder's output scale to the first clips of each source. Every rank takes the same clips."""
    conversations = [mixture.conversation(source, draw) for source in range(len(mixture.sources)) for draw in range(32)]
    clips = [(c.where, part["clip"]) for c in conversations for part in c.parts("audio")]
    waveforms = []
    for where, clip in clips[:: len(clips) // 64 + 1]:
        with located(where):
            waveforms.append(model.waveform(clip))
    if waveforms:
        model.encoder.standardise(waveforms)


def study(blueprint: store.Blueprint, recipe: Recipe, cluster: Cluster, out: Path) -> str | None:
    """A student rank's whole life: get ready, loop, and write the model. Returns what `loop` does."""
    tools = read_tools(Path(recipe.tools)) if recipe.tools else None
    student = Student(blueprint, recipe, cluster)
    chat = VoilaChat(student.model) if isinstance(student.model, VoilaModel) else Chat(student.model)
    mixture = Mixture(recipe.sources, chat, recipe.seed, recipe.pack_tokens, recipe.packs_per_step)
    if recipe.model.encoder and not checkpoint.saved(out):
        standardise(student.model, mixture)
    teacher = hire(recipe, blueprint, student.model, cluster)
    with cluster.deferring_signals():
        trouble = loop(student, teacher, mixture, out)
        teacher.dismiss()
        if trouble:
            return trouble
        store.save(student.model, out / "model" if cluster.rank == 0 else None, tools)
    if cluster.rank == 0:
        checkpoint.remove(checkpoint.saved(out))
        metrics.report(out)
    return None


def train(recipe: Recipe, out: Path, teachers: int = 0) -> None:
    """Leave a trained model in out/model, or raise InputError."""
    recipe.check_teachers(teachers)
    with parallel.join(*store.hardware(recipe.precision), teachers) as cluster, checkpoint.claim(out, recipe, cluster):
        if (out / "model").exists():
            return print(f"{out} is finished already")
        blueprint = assemble(recipe.model, recipe.seed)
        if blueprint.config["model_type"] == VOILA and recipe.distils:
            raise InputError("a text teacher cannot predict codes, so a Voila recipe's sources take no kl")
        if cluster.is_teacher:
            return teach(recipe, blueprint, cluster)
        trouble = study(blueprint, recipe, cluster, out)
    if trouble:
        raise InputError(trouble)


def main(
    recipe: Path,
    /,
    out: Path | None = None,
    steps: int | None = None,
    teachers: int = 0,
    dry_run: bool = False,
    nodes: int = 1,
    gpus: int = 1,
    gpu_gib: float = 80,
    mfu: float = 0.1,
) -> None:
    """Train what a recipe describes. The same command again resumes. For several processes, start it with torchrun.

    Args:
        recipe: A TOML file, such as recipes/toy.toml.
        out: The run's folder. The result is OUT/model.
        steps: The length of the run and of its schedule, in place of the recipe's.
        teachers: How many ranks of each node are teachers. With 0, each student runs the teacher itself.
        dry_run: Only estimate the memory and the time, on the machines that the next flags describe.
        nodes: For a dry run: how many nodes.
        gpus: For a dry run: the GPUs of each node, teachers included.
        gpu_gib: For a dry run: the memory of each GPU.
        mfu: For a dry run: the share of an H100's peak that each GPU reaches.
    """
    machines = plan.Machines(nodes, gpus, gpu_gib, mfu)
    if dry_run:
        plan.dry_run(read_recipe(recipe, steps), machines, teachers)
    elif machines != plan.Machines():
        raise InputError("--nodes, --gpus, --gpu-gib and --mfu are for --dry-run; torchrun lays out a real run")
    elif out is None:
        raise InputError("name the run's folder with --out, or ask for a --dry-run")
    else:
        train(read_recipe(recipe, steps), out, teachers)


if __name__ == "__main__":
    cli(main)
