"""A run's settings, and its records on disk, so that it can resume and be compared with another.

A record is filed under a hash of all that produced it: the weights, the settings, the code, and the
row with its sound. After any change the old record is never looked up, so none can be stale.
"""

import hashlib
import json
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path

from support.formats import inputs
from support.formats.config import ROOT, InputError, located, replacing
from support.formats.tables import Json
from support.formats.tool_calls import json_at
from support.layers.hardware import hardware
from support.scoring.backends import Run, is_address
from support.scoring.questions import Item
from support.synthesis.export import whole_lines

FIELDS = {"where", "asked", "wanted", "got", "marks", "error", "key"}
OPENING = b'{"where": "'  # of every record
MAX_REPORT_BYTES = 2**27  # so that a corpus given by mistake is not read whole


def fingerprint(run: Run) -> str:
    """It changes when a model is trained again in place, or a scorer is edited."""
    names = [name for name in (run.model, run.cascade, run.backbone) if name and not is_address(name)]
    models = [inputs.model_digest(name) for name in names]
    code = [*ROOT.glob("*.py"), *ROOT.glob("support/**/*.py"), *ROOT.glob("voila/*.py")]
    return repr((run, models, inputs.files_digest(sorted(code)), hardware()))


def default_path(run: Run, data: Path, view: str, limit: int | None) -> Path:
    name = hashlib.sha256(repr((run, data, view, limit)).encode()).hexdigest()[:8]
    return Path(f"runs/eval/{run.task}-{name}.json")


def head(path: Path, size: int) -> bytes:
    """The start of a file that is about to be written. One that does not exist yet is empty."""
    if not path.exists():
        return b""
    if not path.is_file():
        raise InputError(f"{path} is not a regular file; give another --json")
    with path.open("rb") as file:
        return file.read(size)


def check_replaceable(path: Path, rows: int, both_views: bool = False) -> None:
    """Scores may replace only earlier scores, and not those of a fuller run."""
    if not (text := head(path, MAX_REPORT_BYTES)):
        return
    match json_at(text.decode(errors="replace"))[0]:
        case {"intervals": dict(), "examples": int(earlier_rows), **rest}:
            if earlier_rows > rows or ("text_view" in rest and not both_views):
                raise InputError(f"{path} holds a fuller run; remove it, or give another --json")
        case _:
            raise InputError(f"{path} exists and holds no scores; give another --json")


def read(path: Path) -> list[dict]:
    table, records = Json(path), []
    for i in range(len(table)):
        with located(table.where(i)):
            records.append(table[i])
            if FIELDS - records[-1].keys():
                raise InputError("this is not a prediction from a run's .predictions.jsonl file")
    return records


def write(path: Path, mode: str, records: Iterable[dict]) -> None:
    with path.open(mode, encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def complete(path: Path, salt: str, mark: Callable, items: Iterable[Item], batch_size: int, resume: bool) -> list[dict]:
    """Each item's saved record, or else a new one, saved at once. Failed rows are tried again."""

    def key(item: Item) -> str:
        return hashlib.sha256((salt + item.digest).encode()).hexdigest()[:32]

    if not OPENING.startswith(head(path, len(OPENING))):
        raise InputError(f"{path} exists and holds no predictions; give another --json")
    path.parent.mkdir(parents=True, exist_ok=True)
    whole_lines(path)
    saved = {record["key"]: record for record in read(path) if resume and not record["error"]}
    records, remaining = list[dict](), iter(items)
    while batch := list(islice(remaining, batch_size)):
        missing = [item for item in batch if key(item) not in saved]
        mark(missing)
        new = [item.record() | {"key": key(item)} for item in missing]
        write(path, "a", new)
        records += [(saved.get(key(item)) or new.pop(0)) | {"where": item.where} for item in batch]
    with replacing(path) as scratch:  # in the data's order, and without earlier runs' records
        write(scratch, "w", records)
    return records


def check_paired(ours: list[dict], theirs: list[dict]) -> None:
    """The sound may differ, as between a set and its voiced copy. The words may not."""
    if len(ours) != len(theirs):
        raise InputError(f"it has {len(theirs)} rows and this run has {len(ours)}; use one set")
    for a, b in zip(ours, theirs):
        same = a["asked"] == b["asked"] and a["wanted"] == b["wanted"]
        if not (same or a["error"] or b["error"]):
            raise InputError(f"{b['where']} is not the same question as {a['where']}")
