"""What align.py keeps on disk until it is finished: the encoder's frames, and its last checkpoint.

The frames are mapped, not read, so they need not fit in memory. An hour of sound is 180 MB with whisper-base.
"""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from support.formats import inputs
from support.formats.config import InputError, difference, replacing


class Heard(NamedTuple):
    frames: Tensor  # (S, C), in fp16
    tokens: list[int]  # of the clip's transcript
    source: int


def write_shard(path: Path, clips: list[Heard]) -> None:
    """The frames go beside `path`. The index at `path` is written last, and so marks a whole shard."""
    path.with_suffix(".fp16").write_bytes(b"".join(clip.frames.numpy().tobytes() for clip in clips))
    with replacing(path) as scratch:
        scratch.write_text(json.dumps([[clip.frames.shape, clip.tokens, clip.source] for clip in clips]))


def read_shard(path: Path) -> list[Heard]:
    if not (index := json.loads(path.read_bytes())):
        return []
    sizes = [S * C for (S, C), _, _ in index]
    # Unlike numpy's map, torch's keeps no file open, and a large corpus has thousands of shards.
    values = torch.from_file(str(path.with_suffix(".fp16")), False, sum(sizes), dtype=torch.float16)
    return [Heard(x.view(shape), tokens, source) for x, (shape, tokens, source) in zip(values.split(sizes), index)]


def save_checkpoint(path: Path, step: int, projector: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    tensors = {"steps": torch.tensor(step)} | projector.state_dict()
    for number, state in optimizer.state_dict()["state"].items():
        tensors |= {f"{number}:{name}": value for name, value in state.items()}
    with replacing(path) as scratch:
        save_file(tensors, scratch)


def resume(path: Path | None, projector: nn.Module, optimizer: torch.optim.Optimizer) -> int:
    """Returns how many steps are done."""
    if not (path and path.exists()):
        return 0
    tensors, state = load_file(path), optimizer.state_dict()
    projector.load_state_dict({name: tensors[name] for name in projector.state_dict()})
    for key, value in tensors.items():
        number, _, name = key.partition(":")
        if name:
            state["state"].setdefault(int(number), {})[name] = value.clone()
    optimizer.load_state_dict(state)
    return int(tensors["steps"])


def check_same(folder: Path, recipe: Any, record: inputs.Record) -> None:
    """Refuse a folder, finished or not, that was made from another recipe or other inputs."""
    config = folder / "config.json"
    made = json.loads(config.read_bytes()).get("alignment", {}) if config.exists() else {}
    if difference(made.get("recipe"), recipe, free=inputs.unchanged(made.get("inputs", {}), record)):
        raise InputError(f"{folder} holds other work; choose another --out, or remove it")
    inputs.check_finished(folder, made["inputs"], record)


def unfinished(out: Path) -> Path:
    """The folder of the work on the model `out`."""
    return out.with_name(f"{out.name}.unfinished")


def open_folder(out: Path, recipe: Any, record: inputs.Record) -> Path:
    folder = unfinished(out)
    if not (folder / "config.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        with replacing(folder / "config.json") as scratch:
            scratch.write_text(json.dumps({"alignment": {"recipe": asdict(recipe), "inputs": record}}))
    check_same(folder, recipe, record)
    return folder
