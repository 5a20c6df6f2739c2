"""A run's folder, and how a run picks up again after a kill at any moment.

    run.json          the recipe and its inputs' digests, so that a different run is never written over this one
    checkpoint-N/     the trained weights, the optimizer's moments and the data's position after step N
    model/            the result; once it is there the run is finished

A checkpoint is written under another name and then renamed, and only then is the one before it removed. Each
student writes its own slices, as safetensors, and any number of students can read them back. There is no random
state to keep: everything random is a function of the seed and the position in the data.
"""

import json
import os
import re
import shutil
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch
import torch.distributed as dist
from filelock import FileLock, Timeout
from torch import Tensor
from torch.optim import Optimizer

from model import SpeechModel
from model import save as save_model
from support.formats import inputs
from support.formats.config import InputError, difference, replacing
from support.formats.released import FORMAT_VERSION
from support.formats.weights import local
from support.training import metrics
from support.training.muon import Muon
from support.training.parallel import Cluster, stays_whole
from support.training.recipe import FREE, Recipe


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
                finished = (out / "model").exists()
                record = open_run(out, recipe, finished)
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


def open_run(out: Path, recipe: Recipe, finished: bool) -> inputs.Record:
    """Compare run.json with the recipe and its inputs, and bring it up to date."""
    path, run = out / "run.json", {}
    if work := [*out.glob("model"), *saved(out), *(log for log in out.glob("metrics.jsonl") if log.stat().st_size)]:
        try:
            run = json.loads(path.read_bytes())
        except (FileNotFoundError, ValueError):
            raise InputError(f"{out} holds {work[0].name}, but no run.json of ours; choose another --out") from None
    then, now = run.get("inputs", {}), inputs.record(recipe, finished)
    if work and (cause := difference(run, recipe, free=[*FREE, *inputs.unchanged(then, now)])):
        raise InputError(f"{out} holds a different run ({cause}); choose another --out")
    if finished:
        inputs.check_finished(out, then, now)
        if saved(out) or not (out / "exposure.json").exists():  # it was killed just after the export
            finish(out)
        return {}
    noted = run.get("corrections", []) + corrections(saved(out)[-1], then, now) if saved(out) else []
    with replacing(path) as scratch:
        run = {"format_version": FORMAT_VERSION} | recipe.identity() | {"inputs": now, "corrections": noted}
        scratch.write_text(json.dumps(run, indent=1))
    return now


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


def saved(out: Path) -> list[Path]:
    """The checkpoints, oldest first."""
    found = (path for path in out.glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name))
    return sorted(found, key=lambda path: int(path.name.split("-")[1]))


def remove(folders: list[Path]) -> None:
    for folder in folders:
        shutil.rmtree(folder)


def tensors(model: SpeechModel, optimizers: list[Optimizer], step: int) -> dict[str, Tensor]:
    """All that a run changes: the trained weights, the fitted norm, and the optimizers' moments.

    Moments that do not exist yet are made, as zeros at `step`, so that a checkpoint can be read into them.
    """
    weights = model.state_dict(keep_vars=True)  # whose names stay the same when a layer is wrapped
    found = {name: x.detach() for name, x in weights.items() if x.requires_grad or "encoder.layer_norm." in name}
    names = {weight: name for name, weight in weights.items()}
    for optimizer in optimizers:
        kinds = ["momentum_buffer"] if isinstance(optimizer, Muon) else ["exp_avg", "exp_avg_sq"]
        for weight in (weight for group in optimizer.param_groups for weight in group["params"]):
            if not (state := optimizer.state[weight]):
                state |= {kind: torch.zeros_like(weight) for kind in kinds}
                state["step"] = torch.tensor(float(step), device=weight.device)
            found |= {f"{names[weight]}.{kind}": state[kind] for kind in kinds}
    return found


def checksum(state: dict[str, Tensor], cluster: Cluster) -> int:
    """The sum of all the bits, taken 32 at a time. Unlike a hash, it is the same however the tensors are sliced."""
    slices = [local(tensor) for name, tensor in state.items() if not stays_whole(name)]
    if cluster.rank == 0:  # every rank has these, in whichever precision it runs
        slices += [tensor.bfloat16().float() for name, tensor in state.items() if stays_whole(name)]
    return int(cluster.sum(sum(int(part.view(torch.int32).sum(dtype=torch.int32)) for part in slices))) % 2**32


def transfer(state: dict[str, Tensor], folder: Path, cluster: Cluster, write: bool) -> None:
    """If any student fails, all of them raise OSError."""
    import torch.distributed.checkpoint as dcp

    among: dict = {"process_group": cluster.group, "no_dist": cluster.group is None}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is")  # "... disabled", in a single process
        try:
            # This storage keeps its index in the safetensors headers. The default one keeps it in a pickle.
            if write:
                writer = dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True)
                dcp.save(state, storage_writer=writer, **among)
            else:
                dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(str(folder)), **among)
        except dcp.CheckpointException as error:
            cause, _ = next(iter(error.failures.values()))
            raise OSError(f"could not {'write' if write else 'read'} {folder}: {cause}") from None


def save(
    out: Path, model: SpeechModel, optimizers: list[Optimizer], cluster: Cluster, step: int, shards: dict
) -> str | None:
    """`shards` is where this rank's data stood after the last batch trained on, not after the last one fetched.

    If the tensors cannot be written, every student returns the reason.
    """
    scratch, state = out / ".partial-checkpoint", tensors(model, optimizers, step)
    if cluster.rank == 0:
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
    shards = {number: shard for part in cluster.gather(shards) for number, shard in part.items()}
    progress = {"step": step, "lanes": shards, "checksum": checksum(state, cluster)}  # "lanes" are data shards
    try:
        transfer(state, scratch, cluster, write=True)
    except OSError as error:
        if cluster.rank == 0:
            shutil.rmtree(scratch, ignore_errors=True)
        return f"step {step}: {error}\n{way_on(out)}"
    if cluster.rank == 0:
        with (scratch / "progress.json").open("w") as file:
            print(json.dumps(progress), file=file, flush=True)
            os.fsync(file)
        older = saved(out)
        scratch.rename(out / f"checkpoint-{step}")
        remove(older)
    cluster.barrier()  # torchrun ends the job when any rank exits, so none may run ahead of the rename
    return None


def way_on(out: Path) -> str:
    where = f"continues from {saved(out)[-1]}" if saved(out) else "starts again, as there is no checkpoint"
    return f"If the disk is full, make room. The same command then {where}."


def export(
    out: Path, model: SpeechModel, optimizers: list[Optimizer], cluster: Cluster, step: int, tools: list[dict] | None
) -> None:
    """Write out/model. A checkpoint of the last step stands by until that is whole."""
    if not cluster.sum((out / f"checkpoint-{step}").exists()):
        save(out, model, optimizers, cluster, step, {})  # if there is no room for this, there may be for the model
    try:
        save_model(model, out / "model" if cluster.rank == 0 else None, tools)
    except OSError as error:
        raise InputError(f"{error}\n{way_on(out)}") from None
    if cluster.rank == 0:
        finish(out)


def finish(out: Path) -> None:
    """The checkpoint goes first, to make room. The exposure comes last, so a run that has it has the rest."""
    remove(saved(out))
    metrics.report(out)


def resume(out: Path, model: SpeechModel, optimizers: list[Optimizer], cluster: Cluster) -> tuple[int, dict]:
    """Load the latest checkpoint, if there is one, and return its step and its shards."""
    if not (folders := saved(out)):
        return 0, {}
    folder = folders[-1]

    def damaged(cause: object) -> InputError:
        advice = "If the cause is in its files, restore it, or remove it to start again"
        return InputError(f"{folder} is damaged or could not be read ({cause}). {advice}")

    try:
        progress = json.loads((folder / "progress.json").read_bytes())
        step, shards, saved_checksum = progress["step"], progress["lanes"], progress["checksum"]
    except (OSError, ValueError, KeyError) as error:
        raise damaged(error) from None
    state = tensors(model, optimizers, step)
    try:
        transfer(state, folder, cluster, write=False)
    except OSError as error:
        raise damaged(error) from None
    if checksum(state, cluster) != saved_checksum:  # torch does not notice if a student's file is missing
        raise damaged("its tensors are not those that were saved")
    return step, shards
