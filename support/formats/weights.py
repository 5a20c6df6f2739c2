"""Weights on disk <-> weights in a module, one tensor at a time.

A checkpoint is opened, never read whole. A sharded parameter takes only its own rows from the file,
and saving holds one file's worth at a time, so no process needs room for the entire model.
"""

import json
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from tqdm import tqdm

from support.formats.config import InputError

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
MODEL_FILES = "*.json", "*.jinja", "*.tiktoken", SINGLE, "voices/*", "codec/*"
HUB_TIMEOUT_S = 30
SHARD_BYTES = 4 * 2**30
Stored = Any  # a tensor, or a safetensors slice: index it to get rows


class Unhurried(tqdm):
    """A progress bar that waits two seconds to appear, so that files which are here already show none."""

    def __init__(self, *args: Any, name: str | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"delay": 2})

    def display(self, *args: Any, **kwargs: Any) -> Any:
        return self.format_dict["elapsed"] > self.delay and super().display(*args, **kwargs)


def fetch(name: str | Path, files: Sequence[str] = MODEL_FILES) -> Path:
    """A local folder as it is, or the safetensors and settings (never the pickles) of the Hub's NAME[@REVISION]."""
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import errors

    try:
        return download(str(name), files)
    except errors.HFValidationError:
        raise InputError(f"{name} is neither a folder nor a Hugging Face name") from None
    except errors.GatedRepoError:
        raise InputError(f"{name} is gated: accept its terms on Hugging Face, then run `hf auth login`") from None
    except errors.RepositoryNotFoundError:
        raise InputError(f"{name} is not a folder, nor on Hugging Face; if it is private, `hf auth login`") from None
    except errors.RemoteEntryNotFoundError:
        raise InputError(f"{name} is not a whole model: it has no config.json") from None
    except (OSError, errors.HTTPError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"{name} is not a folder, and could not be fetched from Hugging Face: {cause}") from None


def limit_wait(request: Any) -> None:
    """huggingface_hub lists a repository's files with no timeout, and has no setting for one."""
    request.extensions["timeout"] = {phase: s or HUB_TIMEOUT_S for phase, s in request.extensions["timeout"].items()}


def download(name: str, files: Sequence[str]) -> Path:
    """The revision in the cache is kept, so the Hub is asked only for what is missing. The folder is named after it."""
    import huggingface_hub as hub

    repository, _, revision = name.partition("@")
    config = hub.try_to_load_from_cache(repository, "config.json", revision=revision or None)
    if not isinstance(config, str):
        config = hub.hf_hub_download(repository, "config.json", revision=revision or None, tqdm_class=Unhurried)
    if limit_wait not in (hooks := hub.get_session().event_hooks["request"]):
        hooks.append(limit_wait)
    snapshot = partial(hub.snapshot_download, repository, revision=Path(config).parent.name, tqdm_class=Unhurried)
    folder = Path(snapshot(allow_patterns=list(files)))
    if SINGLE in files and (shards := indexed_files(folder)):
        snapshot(allow_patterns=shards)
    return folder


def read_config(folder: Path) -> dict:
    if (folder / "adapter_config.json").exists():
        raise InputError(f"{folder} holds an adapter, which is not loaded; save PEFT's merge_and_unload() elsewhere")
    if (folder / "progress.json").exists() and not (folder / "config.json").exists():
        raise InputError(f"{folder} has no config.json, as in the first release; resume the run, and take its next one")
    try:
        return json.loads((folder / "config.json").read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{folder} is not a model: its config.json is missing or damaged ({error})") from None


def indexed_files(folder: Path) -> list[str]:
    """The shards that the index lists. As in `transformers`, a single file comes before any index."""
    if (folder / SINGLE).exists() or not (folder / INDEX).exists():
        return []
    try:
        return sorted(set(json.loads((folder / INDEX).read_bytes())["weight_map"].values()))
    except (ValueError, KeyError) as error:
        raise InputError(f"{folder / INDEX} is damaged ({error!r})") from None


def tensor_files(folder: Path) -> list[Path]:
    """Beside a model's own files may lie an earlier save, or a copy in another precision."""
    if (folder / SINGLE).exists():
        return [folder / SINGLE]
    return [folder / name for name in indexed_files(folder)] or sorted(folder.glob("*.safetensors"))


class Sliced:
    """A tensor of a run's checkpoint, of which each student wrote some rows. It is joined when it is read."""

    def __init__(self) -> None:
        self.slices: dict[int, Stored] = {}  # by their first row

    def get_shape(self) -> list[int]:
        shapes = [part.get_shape() for part in self.slices.values()]
        return [sum(shape[0] for shape in shapes), *shapes[0][1:]]

    def __getitem__(self, rows: Any) -> Tensor:
        return torch.cat([self.slices[start][:] for start in sorted(self.slices)])[rows]


def open_tensors(folder: Path) -> dict[str, Stored]:
    tensors: dict[str, Stored] = {}
    for path in tensor_files(folder):
        try:
            file = safe_open(path, "pt")
        except FileNotFoundError:
            raise InputError(f"{path} is missing") from None
        except SafetensorError as error:
            raise InputError(f"{path} is damaged ({error})") from None
        if sharding := (file.metadata() or {}).get("DCP_SHARDING_INFO"):  # torch.distributed.checkpoint wrote it
            for name, entry in json.loads(sharding).items():
                if (part := file.get_slice(name)).get_shape()[0]:
                    tensors.setdefault(name, Sliced()).slices[entry["saved_offsets"][0]] = part
            continue
        if doubled := tensors.keys() & file.keys():
            raise InputError(f"{min(doubled)} is both in {path} and in another file; remove the one that is stale")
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
            try:
                save_file(shard, folder / name, metadata={"format": "pt"})
            except SafetensorError as error:  # which is how it reports a full disk
                raise OSError(error) from None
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
        (folder / INDEX).write_text(json.dumps(index, indent=1))
