"""A run's folder, and how a run picks up again after a kill at any moment.

    run.json          the recipe and its inputs' stamps, so that a different run is never written over this one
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
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from filelock import FileLock, Timeout
from torch import Tensor
from torch.optim import Optimizer

from model import SpeechModel
from support.formats.config import InputError, check_fresh, difference, replacing, stamps
from support.formats.released import FORMAT_VERSION
from support.formats.weights import local
from support.training.muon import Muon
from support.training.parallel import Cluster, stays_whole
from support.training.recipe import FREE, Recipe


@contextmanager
def claim(out: Path, recipe: Recipe, cluster: Cluster) -> Iterator[None]:
    """Make sure that `out` holds no work but this very run's, and keep a second job out of it."""
    path, ours = out / "run.json", {"format_version": FORMAT_VERSION} | recipe.identity()
    if work := [*out.glob("model"), *saved(out), *(log for log in out.glob("metrics.jsonl") if log.stat().st_size)]:
        try:
            theirs = json.loads(path.read_bytes())
        except (FileNotFoundError, ValueError):
            raise InputError(f"{out} holds {work[0].name}, but no run.json of ours; choose another --out") from None
        if cause := difference(theirs, recipe, free=FREE):
            raise InputError(f"{out} holds a different run ({cause}); choose another --out")
        if (out / "model").exists():  # until then, a corpus may be corrected
            check_fresh(out / "model", theirs.get("inputs", {}))
    if cluster.rank:
        yield
        return
    out.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(out / ".lock").acquire(timeout=1)
    except Timeout:
        raise InputError(f"another job is training in {out} now; stop it, or choose another --out") from None
    with lock:
        with replacing(path) as scratch:
            inputs = stamps([recipe.model.path, *(source.path for source in recipe.sources)])
            scratch.write_text(json.dumps(ours | {"inputs": inputs}, indent=1))
        yield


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
            raise OSError(f"could not {'write' if write else 'read'} {folder.name}: {cause}") from None


def save(out: Path, model: SpeechModel, optimizers: list[Optimizer], cluster: Cluster, step: int, shards: dict) -> None:
    """`shards` is where this rank's data stood after the last batch trained on, not after the last one fetched."""
    scratch, state = out / ".partial-checkpoint", tensors(model, optimizers, step)
    if cluster.rank == 0:
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
    shards = {number: shard for part in cluster.gather(shards) for number, shard in part.items()}
    progress = {"step": step, "lanes": shards, "checksum": checksum(state, cluster)}  # "lanes" are data shards
    transfer(state, scratch, cluster, write=True)
    if cluster.rank == 0:
        with (scratch / "progress.json").open("w") as file:
            print(json.dumps(progress), file=file, flush=True)
            os.fsync(file)
        older = saved(out)
        scratch.rename(out / f"checkpoint-{step}")
        remove(older)
    cluster.barrier()  # torchrun ends the job when any rank exits, so none may run ahead of the rename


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
