"""A run's records on disk, so that it can resume, be read, and be compared with another run.

Each record is filed under a hash of all that produced it: the weights, the settings, the code, and the row with its
sound. So there is no stale state to detect: after any change, the old record is simply never looked up.
"""

import hashlib
import json
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path

from support.formats.config import InputError, located, replacing
from support.formats.tables import Json
from support.scoring.questions import Item
from support.synthesis.export import whole_lines

FIELDS = {"where", "asked", "wanted", "got", "marks", "error", "key"}


def read(path: Path) -> list[dict]:
    table, records = Json(path), []
    for i in range(len(table)):
        with located(table.where(i)):
            records.append(table[i])
            if records[-1].keys() != FIELDS:
                raise InputError(
                    "this is not a prediction; a run saves those in a .predictions.jsonl file"
                )
    return records


def write(path: Path, mode: str, records: Iterable[dict]) -> None:
    with path.open(mode, encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def complete(
    path: Path,
    fingerprint: str,
    examine: Callable[[list[Item]], list[dict]],
    items: Iterable[Item],
    batch_size: int,
    resume: bool = True,
) -> list[dict]:
    """A record for each item: the saved one, or a new one, which is saved at once. A failed row is tried again."""

    def key(item: Item) -> str:
        return hashlib.sha256((fingerprint + item.digest).encode()).hexdigest()[:32]

    whole_lines(path)
    saved = {record["key"]: record for record in read(path) if resume and not record["error"]}
    records, remaining = list[dict](), iter(items)
    while batch := list(islice(remaining, batch_size)):
        missing = [item for item in batch if key(item) not in saved]
        new = [record | {"key": key(item)} for item, record in zip(missing, examine(missing))]
        write(path, "a", new)
        records += [(saved.get(key(item)) or new.pop(0)) | {"where": item.where} for item in batch]
    with replacing(path) as scratch:  # in the data's order, and without what earlier runs left
        write(scratch, "w", records)
    return records


def check_paired(ours: list[dict], theirs: list[dict]) -> None:
    """The sound may differ, as between a set and its voiced copy. The words and the references may not."""
    if len(ours) != len(theirs):
        raise InputError(
            f"it has {len(theirs)} rows and this run has {len(ours)}; both must be whole runs of one set"
        )
    for a, b in zip(ours, theirs):
        if not (a["error"] or b["error"]) and (a["asked"], a["wanted"]) != (
            b["asked"],
            b["wanted"],
        ):
            raise InputError(
                f"{b['where']} is not the same question as {a['where']}, so the runs cannot be paired"
            )
