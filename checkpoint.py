"""A run's folder, and how a run picks up again after a kill at any moment.

    run.json          the recipe, so that a different run is never written over this one
    checkpoint-N/     the trained weights, AdamW's moments and the data's position after step N
    model/            the result; once it is there the run is finished

A checkpoint is written under another name and then renamed, and only then is the one before it removed. Each
student writes its own slices, as safetensors, and any number of students can read them back. There is no random
state to keep: everything random is a function of the seed and the position in the data.
"""

import json
import shutil
import warnings
from pathlib import Path

import torch
from torch import Tensor

from config import InputError, replacing
from model import SpeechModel
from parallel import Cluster
from recipe import Recipe
from store import FORMAT_VERSION


def claim(out: Path, recipe: Recipe, write: bool) -> None:
    """Make sure that `out` is new or holds this very run."""
    path, ours = out / "run.json", {"format_version": FORMAT_VERSION} | recipe.identity()
    taken = [*out.glob("model"), *out.glob("metrics.jsonl"), *out.glob("checkpoint-*")]
    if path.exists():
        theirs = json.loads(path.read_bytes())
        changed = [f"{key} was {theirs[key]}, not {ours.get(key)}" for key in theirs if theirs[key] != ours.get(key)]
        if changed:
            raise InputError(f"{out} holds a different run ({changed[0]}); choose another --out")
    elif taken:
        raise InputError(f"{out} holds other work ({taken[0].name}); choose another --out")
    elif write:
        out.mkdir(parents=True, exist_ok=True)
        with replacing(path) as scratch:
            scratch.write_text(json.dumps(ours, indent=1))


def saved(out: Path) -> list[Path]:
    return sorted(out.glob("checkpoint-*"), key=lambda path: int(path.name.split("-")[1]))


def tensors(model: SpeechModel, optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    """All that training changes. The frozen weights are still where the run first read them."""
    found = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            found[name] = parameter.detach()
            found |= {f"{name}.{moment}": optimizer.state[parameter][moment] for moment in ("exp_avg", "exp_avg_sq")}
    return found


def transfer(state: dict[str, Tensor], folder: Path, cluster: Cluster, write: bool) -> None:
    import torch.distributed.checkpoint as dcp

    among = {"process_group": cluster.group, "no_dist": cluster.group is None}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is")  # "... disabled", in a single process
        # This storage keeps its index in the safetensors headers. The default one keeps it in a pickle.
        if write:
            dcp.save(state, storage_writer=dcp.HuggingFaceStorageWriter(str(folder), save_distributed=True), **among)
        else:
            dcp.load(state, storage_reader=dcp.HuggingFaceStorageReader(str(folder)), **among)


def save(out: Path, model: SpeechModel, optimizer: torch.optim.Optimizer, progress: dict, cluster: Cluster) -> None:
    scratch = out / ".partial-checkpoint"
    if cluster.rank == 0:
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
    progress = progress | {"lanes": cluster.merge(progress["lanes"])}  # also makes the others wait for the folder
    transfer(tensors(model, optimizer), scratch, cluster, write=True)
    if cluster.rank == 0:
        (scratch / "progress.json").write_text(json.dumps(progress))
        older = saved(out)
        scratch.rename(out / f"checkpoint-{progress['step']}")
        remove(older)


def remove(folders: list[Path]) -> None:
    for folder in folders:
        shutil.rmtree(folder)


def resume(out: Path, model: SpeechModel, optimizer: torch.optim.Optimizer, cluster: Cluster) -> dict:
    """Load the latest checkpoint, if there is one, and return its step and its lanes."""
    if not (folders := saved(out)):
        return {"step": 0, "lanes": {}}
    progress = json.loads((folders[-1] / "progress.json").read_bytes())
    for parameter in (p for p in model.parameters() if p.requires_grad):
        step = torch.tensor(float(progress["step"]), device=cluster.device)
        moments = {"exp_avg": torch.zeros_like(parameter), "exp_avg_sq": torch.zeros_like(parameter)}
        optimizer.state[parameter] = {"step": step, **moments}
    transfer(tensors(model, optimizer), folders[-1], cluster, write=False)
    return progress
