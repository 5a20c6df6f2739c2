"""A run's folder, and how a run picks up again after a kill at any moment.

    run.json          the recipe and its inputs' digests, so that a different run is never written over this one
    checkpoint-N/     the trained weights, the optimizer's moments and the data's position after step N
    model/            the result; once it is there the run is finished
    model-N/          the result after N steps, of a run that was then extended

A checkpoint is written under a name that was never used, read back, and renamed. Only then is the oldest removed.
Each student writes its own slices, as safetensors, and any number of students can read them back. There is no random
state to keep: everything random is a function of the seed and the position in the data.
"""

import json
import math
import os
import re
import shutil
import sys
import uuid
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import accumulate, islice
from pathlib import Path
from typing import Protocol

import torch
import torch.distributed as dist
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from torch import Tensor
from torch.optim import Optimizer

from model import Blueprint, SpeechModel
from model import save as save_model
from support.formats import inputs, released, weights
from support.formats.config import InputError, difference, replacing
from support.formats.weights import local
from support.training import metrics
from support.training.muon import Muon
from support.training.parallel import Cluster, stays_whole
from support.training.recipe import FREE, Recipe

KEPT = 2  # checkpoints. While the next is written, the disk holds one more.
FILE_BYTES = 2**29  # about, for each file of a student's. The writer holds twice a file in host memory.


class Student(Protocol):
    """What this file needs of train.py's."""

    recipe: Recipe
    cluster: Cluster
    blueprint: Blueprint
    model: SpeechModel
    optimizers: list[Optimizer]
    tools: list[dict] | None
    data_state: dict[str, dict]


@contextmanager
def claim(out: Path, recipe: Recipe, cluster: Cluster) -> Iterator[bool]:
    """Make sure that `out` holds no work but this very run's, and keep a second job out. Yields whether it is finished.

    Only the first rank reads the inputs and downloads what is missing. The others wait for its verdict.
    """
    with ExitStack() as stack:
        error, record, finished = None, {}, False
        if cluster.rank == 0:
            try:
                out.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(out / ".lock", timeout=1))
                record = open_run(out, recipe)
                finished = (out / "model").exists()
            except Timeout:
                error = f"another job is training in {out} now; stop it, or choose another --out"
            except (InputError, OSError) as cause:
                error = str(cause)
        verdict: list = [error, record, finished]
        if cluster.group:
            dist.broadcast_object_list(verdict, src=0)
        error, record, finished = verdict
        if error:
            raise InputError(error)
        for entry in record.values():  # each node may have a cache of its own
            name, revision = entry["name"], entry.get("revision")
            if revision and revision != inputs.revision(name):
                raise InputError(f"the nodes have different revisions of {name}; name one, such as {name}@{revision}")
        yield finished


def open_run(out: Path, recipe: Recipe) -> inputs.Record:
    """Compare run.json with the recipe and its inputs, and bring it up to date. More steps extend the run."""
    path, run = out / "run.json", {}
    logs = [log for log in out.glob("metrics.jsonl") if log.stat().st_size]
    if work := [*out.glob("model"), *restarts(out), *logs]:
        try:
            run = json.loads(path.read_bytes())
        except (FileNotFoundError, ValueError):
            raise InputError(f"{out} holds {work[0].name}, but no run.json of ours; choose another --out") from None
    steps = run.get("steps", recipe.steps)
    extends = recipe.steps > steps
    finished = (out / "model").exists() and not extends
    then, now = run.get("inputs", {}), inputs.record(recipe, finished)
    if work and (cause := difference(run, recipe, free=[*FREE, "steps", *inputs.unchanged(then, now)])):
        raise InputError(f"{out} holds a different run ({cause}); give that setting again, or choose another --out")
    if recipe.steps < steps:
        cause = f"steps was {steps}, not {recipe.steps}"
        raise InputError(f"{out} holds a different run ({cause}); give --steps {steps} or more, or another --out")
    for scratch in out.glob(".partial-checkpoint*"):  # left by a kill
        shutil.rmtree(scratch, ignore_errors=True)
    if finished:
        inputs.check_finished(out, then, now)
        finish(out, recipe)  # in case it was killed just after the export
        return {}
    kept = [*restarts(out), *out.glob("model")]
    noted = run.get("corrections", []) + corrections(kept[-1], then, now) if kept else []
    if extends:
        extend(out, steps, recipe.steps)
    with replacing(path) as scratch:
        run = {"format_version": released.FORMAT_VERSION} | recipe.identity() | {"inputs": now, "corrections": noted}
        scratch.write_text(json.dumps(run, indent=1))
    return now


def extend(out: Path, steps: int, new_steps: int) -> None:
    """Make the run unfinished again. Its model is set aside, and never written over."""
    print(f"Extending {out} from {steps} steps to {new_steps}. From here on it has the longer run's schedule.")
    if (out / "model").exists():
        earlier = out / f"model-{steps}"
        if earlier.exists():
            raise InputError(f"{earlier} is where the model so far would be kept; move it away first")
        (out / "exposure.json").unlink(missing_ok=True)
        (out / "model").rename(earlier)
        print(f"The model so far is now {earlier}.")


def corrections(checkpoint: Path, then: inputs.Record, now: inputs.Record) -> list[str]:
    """A stopped run's data may be corrected. Its models may not change: a checkpoint holds only what was trained."""
    notes = []
    for key, change in inputs.changes(then, now).items():
        notes.append(f"{change} since {checkpoint} was saved")
        if key.startswith(("model", "teacher")):
            raise InputError(f"{notes[-1]}; restore it to resume, or choose another --out")
        if key in then and "rows" in now[key] and not 0.5 <= now[key]["rows"] / then[key]["rows"] <= 2:
            raise InputError(f"{notes[-1]}, too much for a correction; restore it to resume, or choose another --out")
    for note in notes:
        print(f"{note}. Taking that for a correction: the steps so far stand, and run.json notes it.", file=sys.stderr)
    return notes


def step_of(folder: Path) -> int:
    return int(folder.name.split("-")[1])


def saved(out: Path, kind: str = "checkpoint") -> list[Path]:
    """The checkpoints, or the earlier models, oldest first."""
    return sorted((path for path in out.glob(f"{kind}-*") if re.fullmatch(rf"{kind}-\d+", path.name)), key=step_of)


def restarts(out: Path) -> list[Path]:
    """All that a run could continue from, the best last. At the same step, a checkpoint is better than a model."""
    return sorted(saved(out, "model") + saved(out), key=step_of)


def scratch_name(out: Path) -> Path:
    """Never the same twice. Under a reused name, a node's NFS cache may still lead to the folder that had it last."""
    return out / f".partial-checkpoint-{uuid.uuid4().hex}"


def remove(folders: list[Path]) -> None:
    for folder in folders:
        # Renamed first, so that half of one is never taken for a checkpoint. NFS keeps files that are still open.
        shutil.rmtree(folder.rename(scratch_name(folder.parent)), ignore_errors=True)


def learnt(model: SpeechModel) -> dict[str, Tensor]:
    """The trained weights, and the encoder's fitted norm."""
    state = model.state_dict(keep_vars=True)  # whose names stay the same when a layer is wrapped
    return {name: x.detach() for name, x in state.items() if x.requires_grad or "encoder.layer_norm." in name}


def tensors(model: SpeechModel, optimizers: list[Optimizer], step: int) -> dict[str, Tensor]:
    """All that a run changes: what it has learnt, and the optimizers' moments.

    Moments that do not exist yet are made, as zeros at `step`, so that a checkpoint can be read into them.
    """
    found = learnt(model)
    names = {weight: name for name, weight in model.state_dict(keep_vars=True).items()}
    for optimizer in optimizers:
        kinds = ["momentum_buffer"] if isinstance(optimizer, Muon) else ["exp_avg", "exp_avg_sq"]
        for weight in (weight for group in optimizer.param_groups for weight in group["params"]):
            if not (state := optimizer.state[weight]):
                state |= {kind: torch.zeros_like(weight) for kind in kinds}
                state["step"] = torch.tensor(float(step), device=weight.device)
            found |= {f"{names[weight]}.{kind}": state[kind] for kind in kinds}
    return found


def checksum(slices: Iterable[tuple[str, Tensor]]) -> int:
    """The sum of all the bits, taken 32 at a time. Unlike a hash, it is the same however the tensors are sliced."""
    total = 0
    for name, tensor in slices:
        if stays_whole(name):  # which is kept in whichever precision the job runs
            tensor = tensor.bfloat16().float()
        total += int(tensor.view(torch.int32).sum(dtype=torch.int32))
    return total % 2**32


def memory_checksum(state: dict[str, Tensor], cluster: Cluster) -> int:
    """Every student holds what stays whole, and only the first counts it."""
    slices = ((name, local(x)) for name, x in state.items() if cluster.rank == 0 or not stays_whole(name))
    return int(cluster.sum(checksum(slices))) % 2**32


def disk_checksum(folder: Path, cluster: Cluster) -> int:
    """The students share out the files, and read one tensor at a time. If any fails, all raise OSError."""
    total, error = 0, None
    try:
        for path in sorted(folder.glob("*.safetensors"))[cluster.student :: cluster.students]:
            with safe_open(path, "pt") as file:
                total += checksum((name, file.get_tensor(name)) for name in file.keys())  # noqa: SIM118 (not a dict)
    except (OSError, SafetensorError) as cause:
        error = f"could not read {folder} back: {cause}"
    if error := cluster.first(error):
        raise OSError(error)
    return int(cluster.sum(total)) % 2**32


def transfer(state: dict[str, Tensor], folder: Path, cluster: Cluster, write: bool) -> None:
    """If any student fails, all of them raise OSError."""
    import torch.distributed.checkpoint as dcp

    among: dict = {"process_group": cluster.group, "no_dist": cluster.group is None}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is")  # "... disabled", in a single process
        try:
            # This storage keeps its index in the safetensors headers. The default one keeps it in a pickle.
            if write:
                ends = accumulate(x.numel() * x.element_size() // cluster.students for x in state.values())
                file_numbers = {name: 1 + end // FILE_BYTES for name, end in zip(state, ends)}
                writer = dcp.HuggingFaceStorageWriter(str(folder), file_numbers, save_distributed=True)
                dcp.save(state, storage_writer=writer, **among)
            else:
                dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(str(folder)), **among)
        except dcp.CheckpointException as error:
            cause, _ = next(iter(error.failures.values()))
            raise OSError(f"could not {'write' if write else 'read'} {folder}: {cause}") from None


def save(out: Path, student: Student, step: int) -> str | None:
    """If the checkpoint cannot be written, every student returns the reason, and the older ones stay."""
    cluster, state = student.cluster, tensors(student.model, student.optimizers, step)
    scratch = cluster.gather(scratch_name(out))[0]
    shards = {number: shard for part in cluster.gather(student.data_state) for number, shard in part.items()}
    progress = {"step": step, "lanes": shards, "checksum": memory_checksum(state, cluster)}  # "lanes" are data shards
    error = None
    try:
        transfer(state, scratch, cluster, write=True)
        if disk_checksum(scratch, cluster) != progress["checksum"]:
            raise OSError(f"{scratch} did not read back as it was written")
        if cluster.rank == 0:
            (scratch / "progress.json").write_text(json.dumps(progress))
            make_openable(scratch, student)
            sync(out / "metrics.jsonl", *scratch.rglob("*"), scratch)
            scratch.rename(out / f"checkpoint-{step}")
            sync(out)
            remove(saved(out)[:-KEPT])
    except OSError as cause:
        error = f"step {step}: {cause}\n{way_on(out)}"
        if cluster.rank == 0:
            shutil.rmtree(scratch, ignore_errors=True)
    return cluster.first(error)  # also a barrier: torchrun ends the job when any rank exits


def sync(*paths: Path) -> None:
    """Wait until these files and folders are on the disk."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def make_openable(folder: Path, student: Student) -> None:
    """Add what `released.read_checkpoint` needs to open this as a model. Frozen weights are named, and not copied."""
    model, record = student.model, json.loads((folder.parent / "run.json").read_bytes())["inputs"]
    parts = {}
    for key in "path", "decoder", "encoder":
        if entry := record.get(f"model.{key}"):
            name, revision = entry["name"], entry["revision"]
            name = f"{name.partition('@')[0]}@{revision}" if revision else os.path.abspath(name)
            parts[key] = {"name": name, "digest": entry["digest"]}
    # A part that began with random weights has no files to name.
    trained = {released.name_of(model, name) for name in learnt(model)}
    start = student.blueprint.tensors
    if drawn := [(name, x) for name, x in start.items() if isinstance(x, Tensor) and name not in trained]:
        (folder / "frozen").mkdir()
        weights.write(drawn, folder / "frozen")
    files = weights.tensor_files(folder) + weights.tensor_files(folder / "frozen")
    contents = {"parts": parts, "files": [str(path.relative_to(folder)) for path in files]}
    config = model.save_extras(folder) | {"checkpoint": contents} | ({"tools": student.tools} if student.tools else {})
    (folder / "config.json").write_text(json.dumps(config, indent=1))


def next_start(folders: list[Path]) -> str:
    return f"continues from {folders[-1]}" if folders else "starts again, as there is no checkpoint"


def way_on(out: Path) -> str:
    return f"If the disk is full, make room. The same command then {next_start(restarts(out))}."


def export(out: Path, student: Student) -> None:
    """Write a checkpoint of the last step, and then out/model."""
    recipe, cluster = student.recipe, student.cluster
    is_saved = cluster.gather((out / f"checkpoint-{recipe.steps}").exists())[0]
    error = None if is_saved else save(out, student, recipe.steps)
    if error and cluster.rank == 0:  # with no room for that, there may still be some for the model
        print(f"{error.splitlines()[0]}\nWriting the model without it.", file=sys.stderr)
    dtype = torch.bfloat16 if recipe.export_bf16 else None
    try:
        save_model(student.model, out / "model" if cluster.rank == 0 else None, student.tools, dtype)
    except OSError as cause:
        raise InputError(f"{cause}\n{way_on(out)}") from None
    if cluster.rank == 0:
        finish(out, recipe)


def finish(out: Path, recipe: Recipe) -> None:
    """The checkpoints go first, to make room. The exposure comes last, so a run that has it has the rest."""
    if not recipe.keep_checkpoints:
        remove(saved(out))
    if not (out / "exposure.json").exists():
        metrics.report(out)
    if size := sum(path.stat().st_size for folder in saved(out) for path in folder.rglob("*")):
        print(f"{out}/checkpoint-* take {size / 1e9:.3g} GB. They serve to extend the run; its model needs neither.")


def resume(out: Path, student: Student) -> int:
    """Load the latest checkpoint, if there is one, and return its step."""
    cluster = student.cluster
    if not (folders := cluster.gather(restarts(out))[0]):  # the first rank's list, since other nodes' may lag
        return 0
    folder = folders[-1]
    if folder.name.startswith("model"):
        return resume_from_model(folder, student)

    def damaged(cause: object) -> InputError:
        advice = f"If the cause is in its files, restore it. Or remove it: the run then {next_start(folders[:-1])}"
        return InputError(f"{folder} is damaged or could not be read ({cause}). {advice}")

    try:
        progress = json.loads((folder / "progress.json").read_bytes())
        step, student.data_state, saved_checksum = progress["step"], progress["lanes"], progress["checksum"]
    except (OSError, ValueError, KeyError) as cause:
        raise damaged(cause) from None
    state = tensors(student.model, student.optimizers, step)
    try:
        transfer(state, folder, cluster, write=False)
    except OSError as cause:
        raise damaged(cause) from None
    if memory_checksum(state, cluster) != saved_checksum:  # torch does not notice if a file is missing
        raise damaged("its tensors are not those that were saved")
    return step


def resume_from_model(folder: Path, student: Student) -> int:
    """Extend a run that kept no checkpoint of its last step. The log says about how far each source had been read."""
    model, recipe, step = student.model, student.recipe, step_of(folder)
    if student.cluster.rank == 0:
        print(f"Step {step} has no checkpoint, so the run continues from {folder}, without the optimizer's moments.")
    named = [(released.name_of(model, name), x) for name, x in learnt(model).items()]
    weights.fill(named, weights.open_tensors(folder))
    # Zero moments at a late step get little bias correction, so the first updates are short: a warm-up of sorts.
    tensors(model, student.optimizers, step)
    examples: Counter = Counter()
    for line in islice(metrics.read(folder.parent), step):
        examples.update({name: row["examples"] for name, row in line["sources"].items()})
    drawn = [math.ceil(examples[source.name] / recipe.packs_per_step) for source in recipe.sources]
    student.data_state = {str(number): {"drawn": drawn, "pool": []} for number in range(recipe.packs_per_step)}
    return step
