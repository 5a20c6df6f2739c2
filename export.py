"""A folder of synthesised conversations, written so that a killed run goes on where it stopped (Apriel Voice, 5.3).

Rows are added in the order of the input, one line each, to conversations.jsonl or to rejected.jsonl, and only after
their clips. So the number of whole lines in the two files is all the state there is.
"""

import itertools
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from support.formats import audio
from support.formats.config import InputError, replacing
from support.formats.conversation import Conversation


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.kept, self.rejected = (
            whole_lines(path / f"{name}.jsonl") for name in ("conversations", "rejected")
        )

    @property
    def done(self) -> int:
        return self.kept + self.rejected

    def keep(self, result: Conversation) -> None:
        """Add the row as it was written, but for its turns that hold sound or images and any message that is new."""
        row: dict = result.row or {"messages": []} | (
            {"tools": result.tools} if result.tools else {}
        )
        names = (f"clips/{self.done // 1000}/{self.done}-{i}" for i in itertools.count())
        messages = []
        for new, old in itertools.zip_longest(result.messages, row["messages"]):
            has_media = any(part["type"] != "text" for part in new["content"])
            stored = (
                {"content": [self.store(part, names) for part in new["content"]]}
                if has_media
                else {}
            )
            messages.append((old or new) | stored)
        speaker = {"speaker": result.speaker} if result.speaker else {}
        self.append("conversations", row | {"messages": messages} | speaker)
        self.kept += 1

    def reject(self, reason: str, row: dict | None) -> None:
        self.append("rejected", {"index": self.done, "reason": reason, "row": row})
        self.rejected += 1

    def store(self, part: dict, names: Iterator[str]) -> dict:
        """The part with a path in place of its clip or picture. A file that exists already is named, not copied."""
        if not (held := part.get("clip") or part.get("picture")):
            return part
        is_clip = isinstance(held, audio.Clip)
        part = {
            key: value
            for key, value in part.items()
            if key not in ("clip", "picture") and value is not None
        }
        if isinstance(held.source, Path):
            stretch = {"offset": held.offset, "duration": held.duration} if is_clip else {}
            path = os.path.relpath(held.source.resolve(), self.path.resolve())
            return part | {"path": path} | (stretch if any(stretch.values()) else {})
        path = next(names) + (".flac" if is_clip else ".png")
        (self.path / path).parent.mkdir(parents=True, exist_ok=True)
        if is_clip:
            audio.write(self.path / path, held.waveform)
        else:
            held.image.save(self.path / path)
        return part | {"path": path}

    def append(self, name: str, record: dict) -> None:
        # A lone surrogate, which UTF-8 cannot hold, comes out as the very escape that JSON has for it.
        with (self.path / f"{name}.jsonl").open(
            "a", encoding="utf-8", errors="backslashreplace"
        ) as file:
            file.write(json.dumps(record, ensure_ascii=False, default=str) + "\n")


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


@contextmanager
def opened(path: Path, settings: dict[str, str]) -> Iterator[Folder]:
    """Hold the folder against other runs. What it has already must have come from the same input and settings."""
    path.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(path / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(f"another run is writing to {path}") from None
    with lock:
        record = path / "settings.json"
        if any(
            file.stat().st_size
            for file in path.glob("*.jsonl")
            if file.stem in ("conversations", "rejected")
        ):
            before = json.loads(record.read_text()) if record.exists() else {}
            if changed := [name for name in settings if before.get(name) != settings[name]]:
                raise InputError(
                    f"{path} was made with other {', '.join(changed)}; choose a new folder, or delete it"
                )
        with replacing(record) as scratch:
            scratch.write_text(json.dumps(settings, indent=1))
        yield Folder(path)
