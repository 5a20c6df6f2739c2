"""Weights on disk <-> weights in a module, one tensor at a time.

A checkpoint is opened, never read whole. A sharded parameter takes only its own rows from the file,
and saving holds one file's worth at a time, so no process needs room for the entire model.
"""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from tqdm import tqdm

from support.formats.config import InputError

MODEL_FILES = "*.json", "*.jinja", "*.tiktoken", "model*.safetensors", "voices/*"
SHARD_BYTES = 4 * 2**30
Stored = Any  # a tensor, or a safetensors slice: index it to get rows


class Unhurried(tqdm):
    """A progress bar that waits two seconds to appear, so that files which are here already show none."""

    def __init__(self, *args: Any, name: str | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"delay": 2})

    def display(self, *args: Any, **kwargs: Any) -> Any:
        return self.format_dict["elapsed"] > self.delay and super().display(*args, **kwargs)


def fetch(name: str | Path, files: Sequence[str] = MODEL_FILES) -> Path:
    """A local folder as it is, or a Hugging Face repository's safetensors and settings (never its pickles)."""
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(str(name), allow_patterns=list(files), tqdm_class=Unhurried))
    except errors.HFValidationError:
        raise InputError(f"{name} is neither a folder nor a Hugging Face name") from None
    except OSError as error:
        cause = str(error).strip().splitlines()[0]
        raise InputError(f"{name} is not a folder, and could not be fetched from Hugging Face: {cause}") from None


def read_config(folder: Path) -> dict:
    try:
        return json.loads((folder / "config.json").read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{folder} is not a model: its config.json is missing or damaged ({error})") from None


def tensor_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("*.safetensors"))


def open_tensors(folder: Path) -> dict[str, Stored]:
    tensors: dict[str, Stored] = {}
    for path in tensor_files(folder):
        try:
            file = safe_open(path, "pt")
        except SafetensorError as error:
            raise InputError(f"{path} is damaged ({error})") from None
        tensors |= {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (not a dict)
    if not tensors:
        raise InputError(f"{folder} has no .safetensors file (other formats are pickles, which are not loaded)")
    return tensors


def local(tensor: Tensor) -> Tensor:
    """This rank's rows of a sharded tensor, or all of a plain one."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


@torch.no_grad()
def fill(parameters: Iterable[tuple[str, Tensor]], tensors: dict[str, Stored]) -> None:
    for name, parameter in parameters:
        if name not in tensors:
            raise InputError(f"the checkpoint has no tensor {name}; is one of its files missing?")
        stored = tensors[name]
        shape = tuple(stored.shape if isinstance(stored, Tensor) else stored.get_shape())
        if shape != parameter.shape:
            raise InputError(f"{name} is {shape} in the checkpoint, but its config.json makes it {(*parameter.shape,)}")
        if mesh := getattr(parameter, "device_mesh", None):  # FSDP deals out rows as torch.chunk does
            rows, start = local(parameter), mesh.get_local_rank() * -(-shape[0] // mesh.size())
            if len(rows):
                rows.copy_(stored[start : start + len(rows)])
        else:
            parameter.copy_(stored[...])


def write(parameters: Iterable[tuple[str, Tensor]], folder: Path | None) -> None:
    """Write shards and their index. Every rank helps to gather a sharded tensor; only one passes a `folder`."""
    shard: dict[str, Tensor] = {}
    files: dict[str, str] = {}
    total = 0

    def flush() -> None:
        if folder and shard:
            name = f"model-{len(set(files.values())) + 1:05}.safetensors"
            save_file(shard, folder / name, metadata={"format": "pt"})
            (folder / name).chmod(folder.stat().st_mode & 0o666)  # safetensors makes it private to its owner
            files.update(dict.fromkeys(shard, name))
            shard.clear()

    for name, parameter in parameters:
        whole = parameter.detach()
        whole = whole.full_tensor() if hasattr(whole, "full_tensor") else whole
        if sum(tensor.nbytes for tensor in shard.values()) + whole.nbytes > SHARD_BYTES:
            flush()
        if folder:
            shard[name] = whole.cpu().contiguous()
            total += whole.nbytes
    flush()
    if folder:
        index = {"metadata": {"total_size": total}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=1))
