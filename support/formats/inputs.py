"""What a piece of work was made from, so that resuming it notices when that has changed.

Training, aligning, synthesis and scoring all ask here. A digest goes by content, never by a path or a date, so a copy
or a move changes nothing. A large input is sampled, so that its digest costs seconds whatever its size.
"""

import hashlib
import json
import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from support.formats import weights
from support.formats.config import InputError, located

MAX_BYTES, BLOCK_BYTES = 2**30, 2**16  # how much of a set of files is read, and how much at a time
MAX_ROWS, BLOCK_ROWS = 4096, 256  # the same for a corpus's rows; in parquet, neighbours cost only one read
SETTINGS = "*config.json", "tokenizer.json", "*.tiktoken", "chat_template.*", "voices/*"
Record = dict[str, Any]  # a recipe's key, such as sources[0].path -> the name, the digest, and the rows or the revision


def block_starts(size: int, limit: int, block: int) -> Iterable[int]:
    """Blocks that cover all of `size` if it is within `limit`. If not, they are spread from its start to its end."""
    count = max(2, limit // block)
    if size <= max(limit, count * block):
        return range(0, size, block)
    return [i * (size - block) // (count - 1) for i in range(count)]


def tensor_starts(path: Path) -> list[int]:
    """A safetensors file is the length of a JSON header, the header, and then the tensors."""
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
    return [8 + length + entry["data_offsets"][0] for name, entry in header.items() if name != "__metadata__"]


def files_digest(paths: Iterable[Path]) -> str:
    """Of the files' bytes, in this order. Past MAX_BYTES in all, each file gives its size and an even sample."""
    sizes = {path: path.stat().st_size for path in paths}
    share = MAX_BYTES / max(MAX_BYTES, sum(sizes.values()))
    digest = hashlib.sha256(repr(list(sizes.values())).encode())
    for path, size in sizes.items():
        starts = list(block_starts(size, int(share * size), BLOCK_BYTES))
        if share < 1 and path.suffix == ".safetensors":  # or a small tensor could lie between two blocks
            starts += tensor_starts(path)
        with path.open("rb") as file:
            for start in starts:
                file.seek(start)
                digest.update(file.read(BLOCK_BYTES))
    return digest.hexdigest()[:32]


def model_digest(name: str | Path) -> str:
    """Of a model's weights, settings and tokenizer, and of the parts that it only names."""
    folder = weights.fetch(name)
    parts = [part for key, part in weights.read_config(folder).items() if key.endswith("_model_id") and part]
    weights.open_tensors(folder)  # which names a file that is missing or damaged
    settings = sorted(path for pattern in SETTINGS for path in folder.glob(pattern) if path.is_file())
    return files_digest(settings + weights.tensor_files(folder)) + "".join(map(model_digest, parts))


def corpus_digest(corpus: Any) -> str:
    """Of a corpus's files, and of up to MAX_ROWS rows with their clips and images. A list of conversations will do."""
    digest = hashlib.sha256(str(len(corpus)).encode())
    media: list[Path] = []

    def content(value: Any) -> Any:
        source = getattr(value, "source", value)  # of a Clip or a Picture: a path, a file's bytes or a waveform
        if isinstance(source, Path):
            media.append(source)
            return [getattr(value, "offset", None), getattr(value, "duration", None)]
        return hashlib.sha256(bytes(source)).hexdigest() if isinstance(source, bytes | np.ndarray) else repr(value)

    for start in block_starts(len(corpus), MAX_ROWS, BLOCK_ROWS):
        for i in range(start, min(start + BLOCK_ROWS, len(corpus))):
            with suppress(InputError):  # a bad row is reported by whoever needs it
                row = corpus[i]
                digest.update(json.dumps([i, row.messages, row.tools], default=content).encode())
    digest.update(files_digest(filter(os.path.isfile, media)).encode())
    digest.update(files_digest(table.path for table in getattr(corpus, "tables", [])).encode())
    return digest.hexdigest()[:32]


def revision(name: str) -> str | None:
    """The commit that a name on the Hub stands for, on this machine."""
    return None if os.path.exists(name) else weights.fetch(name, ["config.json"]).name


def describe(name: str) -> dict:
    """A file, a model, or a folder of other files, such as a library of voices."""
    path = Path(name)
    if path.is_file():
        return {"name": name, "digest": files_digest([path])}
    if path.is_dir() and not (path / "config.json").exists():
        return {"name": name, "digest": files_digest(sorted(filter(Path.is_file, path.glob("[!.]*"))))}
    return {"name": name, "digest": model_digest(name), "revision": revision(name)}


def describe_source(source: Any) -> dict:
    corpus = source.open()
    return {"name": source.path, "digest": corpus_digest(corpus), "rows": len(corpus)}


def names(value: Any, key: str) -> Iterator[tuple[str, str]]:
    """Each string under a recipe's [model] names an input, unless it is part of a config.json written as a table."""
    if isinstance(value, str):
        yield key, value
    elif is_dataclass(value):
        for name, item in vars(value).items():
            yield from names(item, f"{key}.{name}")


def record(recipe: Any, finished: bool = False) -> Record:
    """The inputs of a recipe for training or aligning. Those of `finished` work may have been removed since."""
    found = {}

    def add(key: str, name: str, read: Callable[[], dict]) -> None:
        with suppress(InputError) if finished and not os.path.exists(name) else located(key):
            found[key] = read()

    for i, source in enumerate(recipe.sources):
        if not source.path.startswith("toy:"):  # which is made from its name alone
            add(f"sources[{i}].path", source.path, partial(describe_source, source))
    for setting in "model", "teacher", "tools":
        for key, name in names(getattr(recipe, setting, None), setting):
            add(key, name, partial(describe, name))
    return found


def unchanged(then: Record, now: Record) -> list[str]:
    """The keys whose inputs have the same content as before, and so may have another name."""
    return [key for key in now if isinstance(then.get(key), dict) and then[key]["digest"] == now[key]["digest"]]


def changes(then: Record, now: Record) -> dict[str, str]:
    """For each input that is not what it was, a phrase that says so."""
    found = {}
    for key, entry in now.items():
        name = entry["name"]
        if isinstance(stamp := then.get(str(Path(name))), int):
            if stamp != old_stamp(Path(name)):
                found[key] = f"{name} has changed"
        elif isinstance(then.get(key), dict) and then[key]["digest"] != entry["digest"]:
            if then[key].get("rows") != entry.get("rows"):
                name += f" ({then[key]['rows']:,} rows, now {entry['rows']:,})"
            elif then[key].get("revision"):
                name += f" (which was {name.partition('@')[0]}@{then[key]['revision']})"
            found[key] = f"{name} has changed"
    return found


def old_stamp(path: Path) -> int:
    """What the first release recorded, by path: a checksum of the size and the beginning of each table."""
    stamp = 0
    for table in path.glob("*.json*") if path.is_dir() else [path]:
        with table.open("rb") as file:
            stamp += zlib.crc32(file.read(2**20)) + table.stat().st_size
    return stamp


def check_finished(result: Path, then: Record, now: Record) -> None:
    for change in changes(then, now).values():
        raise InputError(f"{change} since {result} was made; remove {result} to make it again, or choose another --out")
