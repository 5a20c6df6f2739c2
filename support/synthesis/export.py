"""A folder of synthesised conversations, written so that a killed run goes on where it stopped (Apriel Voice, 5.3).

Rows are added in the order of the input, one line each, to conversations.jsonl or to rejected.jsonl, and only after
their clips. Each line tells which row of the input it came from, so the two files are all the state there is.
"""

import errno
import hashlib
import itertools
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from support.formats import audio, inputs
from support.formats.config import InputError, located, replacing
from support.formats.conversation import Conversation, expect, from_json
from support.formats.corpora import Corpus

Sources = Corpus | list[Conversation]
Outcome = Conversation | InputError  # a row, or the reason for rejecting it


def read(sources: Sources, index: int) -> Outcome:
    try:
        return sources[index]
    except InputError as error:
        return error


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        kept, rejected = path / "conversations.jsonl", path / "rejected.jsonl"
        self.kept, self.rejected = whole_lines(kept), whole_lines(rejected)
        # Go on after the last row that is there. Counting lines would repeat rows once a user has removed some.
        indices = [*source_indices(kept, "synth_index"), *source_indices(rejected, "index")]
        self.done = max(len(indices), max(indices, default=-1) + 1)

    def keep(self, result: Conversation) -> None:
        """Add the row as it was written, but for its turns that hold sound or images and any message that is new."""
        tools = {"tools": result.tools} if result.tools else {}
        row: dict = result.row or {"messages": [], **tools}
        names = (f"clips/{self.done // 1000}/{self.done}-{i}" for i in itertools.count())
        messages = []
        for new, old in itertools.zip_longest(result.messages, row["messages"]):
            messages.append(dict(old or new))
            if any(part["type"] != "text" for part in new["content"]):
                messages[-1]["content"] = [self.store(part, names) for part in new["content"]]
        speaker = {"speaker": result.speaker} if result.speaker else {}
        row = row | {"messages": messages} | speaker
        if "synth_index" in row or source_index(row, "synth_index") != self.done:
            row["synth_index"] = self.done  # no clip's name tells where this row came from
        self.append("conversations", row)
        self.kept += 1

    def reject(self, reason: str, source: Outcome) -> None:
        row = source.row if isinstance(source, Conversation) else None
        self.append("rejected", {"index": self.done, "reason": reason, "row": row})
        self.rejected += 1

    def store(self, part: dict, names: Iterator[str]) -> dict:
        """The part with a path in place of its clip or picture. A file that exists already is named, not copied."""
        if not (media := part.get("clip") or part.get("picture")):
            return part
        is_clip = isinstance(media, audio.Clip)
        part = {key: value for key, value in part.items() if value not in (media, None)}
        if isinstance(media.source, Path):
            stretch = {"offset": media.offset, "duration": media.duration} if is_clip else {}
            path = os.path.relpath(media.source.resolve(), self.path.resolve())
            return part | {"path": path} | (stretch if any(stretch.values()) else {})
        path = next(names) + (".flac" if is_clip else ".png")
        (self.path / path).parent.mkdir(parents=True, exist_ok=True)
        if is_clip:
            audio.write(self.path / path, media.waveform)
        else:
            media.image.save(self.path / path)
        return part | {"path": path}

    def append(self, name: str, record: dict) -> None:
        # UTF-8 cannot hold a lone surrogate. Its backslash escape is also its JSON escape.
        path = self.path / f"{name}.jsonl"
        with path.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.write(json.dumps(record, ensure_ascii=False, default=str) + "\n")
        self.done += 1


def source_index(row: dict, key: str) -> int:
    """Which row of the input a line came from, by its `key` or else by its clips' names. -1 if it does not say."""
    if isinstance(row.get(key), int):
        return row[key]
    clip = re.search(r"'path': 'clips/\d+/(\d+)-\d+\.", repr(row.get("messages")))
    return int(clip[1]) if clip else -1


def source_indices(path: Path, key: str) -> Iterator[int]:
    with path.open(encoding="utf-8-sig", errors="replace", newline="\n") as file:
        for number, line in enumerate(file, 1):
            if line.strip():
                with located(f"{path}, line {number}"):
                    yield source_index(expect(from_json(line), dict, "a row"), key)


def whole_lines(path: Path) -> int:
    """Count the lines, and drop a last one that a kill cut short."""
    count = size = 0
    with path.open("a+b") as file:
        file.seek(0)
        for line in file:
            if line.endswith(b"\n"):
                count, size = count + 1, size + len(line)
        file.truncate(size)
    return count


def describe(steps: object, sources: Sources, backbone: str | None) -> dict[str, str]:
    """What settings.json holds. A step is known by its function's name, so those must not change."""
    addresses = r" at 0x\w+|@http[^']+"  # of functions and of servers, which move between runs
    settings = {name: re.sub(addresses, "", repr(value)) for name, value in vars(steps).items()}
    digest = hashlib.sha256()
    for index in range(0, len(sources), len(sources) // 10_000 + 1):
        if isinstance(row := read(sources, index), Conversation):
            text = json.dumps([index, row.messages, row.tools], default=lambda _: None)
            digest.update(text.encode())
    settings["input"] = f"{len(sources)} rows, {digest.hexdigest()[:16]}"
    settings["rows or clips"] = inputs.corpus_digest(sources)  # a folder from the first release has only "input"
    if backbone:
        settings["backbone weights"] = inputs.model_digest(backbone)
    return settings | {"backbone": str(backbone)}


def check_settings(path: Path, settings: dict[str, str]) -> None:
    """Refuse a folder that has files of the user's under our names, or rows from other input or settings."""
    before = {}
    with suppress(FileNotFoundError, ValueError):
        before = json.loads((path / "settings.json").read_bytes())
    files = path / "conversations.jsonl", path / "rejected.jsonl"
    if not (isinstance(before, dict) and {"choose", "speak", "input"} <= before.keys()):
        for file in filter(os.path.lexists, (path / "settings.json", path / "clips/0", *files)):
            raise InputError(f"{file} is not from synth.py; choose another folder")
    # A setting that the record lacks is newer than the folder.
    changed = ", ".join(name for name, now in settings.items() if before.get(name, now) != now)
    if changed and any(file.exists() and file.stat().st_size for file in files):
        raise InputError(f"{path} was made with other {changed}; delete it, or choose another")


@contextmanager
def open_folder(path: Path, settings: dict[str, str]) -> Iterator[Folder]:
    """Lock the folder against other runs, and record what it is made from."""
    path.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(path / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(f"another run is writing to {path}") from None
    with lock:
        check_settings(path, settings)
        try:
            with replacing(path / "settings.json") as scratch:
                scratch.write_text(json.dumps(settings, indent=1))
            yield Folder(path)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            raise InputError(f"{path}: {error.strerror}; make room, and run again to resume") from None
