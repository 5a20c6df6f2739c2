"""Other people's corpora -> conversations, read in any order, with no audio decoded until it is heard.

The file's name says how its rows are stored (tables.py). A row's own keys say what it means: a chat in OpenAI's or
ShareGPT's form, or a clip with its transcript or translation, under whichever names its corpus gives them.
"""

import bisect
import functools
import glob
import hashlib
import itertools
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from support.formats import tables
from support.formats.audio import RATE, Clip, resample
from support.formats.config import InputError, located
from support.formats.conversation import (
    Conversation,
    expect,
    from_json,
    locate,
    parse,
    speech_task,
    stretch,
    transcription,
)

AUDIO = ("audio_filepath", "audio", "file_name", "audio_file", "path", "source")
TEXT = ("text", "sentence", "transcription", "transcript", "normalized_text", "answer", "target", "label")
SPEAKER = ("speaker", "speaker_id", "client_id")
# In a folder, the first of these that matches anything is the corpus.
LAYOUTS = ("conversations.jsonl", "**/metadata.*", "**/*.parquet", "**/*.trans.txt", "**/*.tsv", "*.json*", "*.csv")
NOT_SPLITS = ("clip_durations", "reported", "invalidated", "other", "validated_sentences", "unvalidated_sentences")
GIGASPEECH_TAGS = {" <COMMA>": ",", " <PERIOD>": ".", " <QUESTIONMARK>": "?", " <EXCLAMATIONPOINT>": "!"}
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "function_call": "assistant", "observation": "tool"}
# fmt: off
LANGUAGES = {  # those of CoVoST 2; any other is named by its code
    "ar": "Arabic", "ca": "Catalan", "cy": "Welsh", "de": "German", "en": "English", "es": "Spanish", "et": "Estonian",
    "fa": "Persian", "fr": "French", "id": "Indonesian", "it": "Italian", "ja": "Japanese", "lv": "Latvian",
    "mn": "Mongolian", "nl": "Dutch", "pt": "Portuguese", "ru": "Russian", "sl": "Slovenian", "sv": "Swedish",
    "ta": "Tamil", "tr": "Turkish", "zh": "Chinese",
}
# fmt: on


class LibriSpeech(tables.Lines):
    def __getitem__(self, i: int) -> dict:
        name, *text = self.text(i).split(maxsplit=1)
        return {"audio": f"{name}.flac", "text": "".join(text), "speaker": name.partition("-")[0]}


class CommonVoice(tables.Delimited):
    """Also CoVoST 2, whose TSVs lie in a Common Voice folder and leave the transcripts in its validated.tsv."""

    def __getitem__(self, i: int) -> dict:
        row = super().__getitem__(i)
        if "translation" in row and "sentence" not in row and self.path.with_name("validated.tsv").is_file():
            validated, hashes = by_path(self.path.with_name("validated.tsv"))
            if (place := np.searchsorted(hashes[0], wanted := fingerprint(row.get("path")))) < len(validated):
                row = (validated[int(hashes[1, place])] if hashes[0, place] == wanted else {}) | row
        for column, folder in (("path", "clips"), ("audio_file", "audios")):
            if row.get(column) and "/" not in row[column] and (self.path.parent / folder).is_dir():
                row[column] = f"{folder}/{row[column]}" + ("" if "." in row[column] else ".mp3")
        return row


def fingerprint(name: str | None) -> int:
    return int.from_bytes(hashlib.sha256(str(name).encode()).digest()[:7])


@functools.cache
def by_path(path: Path) -> tuple[tables.Delimited, np.ndarray]:
    """The table and a (2, rows) array: its paths' hashes in order, and their rows. A dict would take gigabytes."""
    table = tables.Delimited(path, AUDIO)

    def write(target: Path) -> None:
        paths = (dict(zip(table.columns, table.cells(table.text(i)))).get("path") for i in range(len(table)))
        hashes = np.fromiter(map(fingerprint, paths), np.int64)
        np.save(target, np.stack([np.sort(hashes), hashes.argsort()]))

    return table, np.load(tables.cached(path, "paths.npy", write), mmap_mode="r")


Table = tables.Json | tables.Parquet | CommonVoice | LibriSpeech


class Corpus:
    """The rows of some tables, end to end. A bad row raises InputError when it is asked for, and spoils no other."""

    def __init__(self, parts: list[Table]) -> None:
        self.tables = parts
        self.starts = [0, *itertools.accumulate(map(len, parts))]

    def __len__(self) -> int:
        return self.starts[-1]

    def __iter__(self) -> Iterator[Conversation]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, i: int) -> Conversation:
        i = range(len(self))[i]
        part = bisect.bisect_right(self.starts, i) - 1
        table, i = self.tables[part], i - self.starts[part]
        with located(where := table.where(i)):
            row = table[i]
            match row:
                case {"question": [list(messages)], "function": tools, **rest}:  # a single turn of BFCL
                    row = rest | {"messages": messages, "tools": tools}
            if "messages" not in row and "conversations" not in row:
                utterance = from_utterance(row, table.path)
                utterance.where = where
                return utterance
            if not row.get("messages") and "conversations" in row:
                row = from_sharegpt(row)
        return parse(row, table.path.parent, where)


def open_corpus(path: Path, usual: str = "train") -> Corpus:
    """Open a file, a folder or a pattern such as data/train-*.parquet. `PATH#test` picks a split.

    Where training and test data lie together, only the `usual` split is read unless another is named.
    """
    path, split = Path(path).expanduser(), None
    if not path.exists() and (match := re.fullmatch(r"(.+)#([\w-]+)", str(path))):
        path, split = Path(match[1]), match[2]
    if path.is_dir():
        files = files_in(path, split, usual)
    else:
        files = [path] if path.exists() else sorted(map(Path, glob.glob(str(path), recursive=True)))
    if not files:
        raise InputError(f"{path} not found")
    corpus = Corpus([open_table(file, split, usual) for file in files])
    if split and not path.is_dir() and any("split" not in getattr(table, "columns", ()) for table in corpus.tables):
        raise InputError(f"{path} has no splits to pick from; leave out #{split}")
    if not len(corpus):
        raise InputError(f"{path} has no rows" + (f" in the split {split}" if split else ""))
    return corpus


def files_in(folder: Path, split: str | None, usual: str) -> list[Path]:
    for pattern in LAYOUTS:
        found = sorted(Path(name) for name in glob.glob(pattern, root_dir=folder, recursive=True))
        if found := [file for file in found if file.stem not in NOT_SPLITS]:
            found = [file for file in found if not file.name.startswith("covost")] or found  # another task's rows
            break
    else:
        raise InputError(f"{folder} holds no corpus: nothing in it is called {', '.join(LAYOUTS).replace('**/', '')}")
    chosen = [file for file in found if re.search(rf"(?<![a-z]){split or usual}(?![a-z])", str(file))]
    if split and not chosen:
        raise InputError(f"{folder} has no file or folder named after the split {split}")
    if not split and 0 < len(chosen) < len(found):
        print(f"{folder}: reading the {usual} split only; {folder}#NAME would pick another", file=sys.stderr)
    return [folder / file for file in chosen or found]


def open_table(path: Path, split: str | None, usual: str) -> Table:
    if not path.is_file():
        raise InputError(f"{path} is not a regular file; a corpus is read more than once, so it cannot be a pipe")
    suffix = path.suffix.lower()
    if path.name.endswith(".trans.txt"):
        return LibriSpeech(path)
    if suffix == ".parquet":
        return tables.Parquet(path)
    if suffix in (".jsonl", ".json", ".ndjson", ".manifest"):
        return tables.Json(path)
    if suffix not in (".tsv", ".csv"):
        raise InputError(f"{path} is not a corpus; give a folder, or a .jsonl, .json, .tsv, .csv or .parquet file")
    table = CommonVoice(path, AUDIO, split or usual)
    if split or "split" not in table.columns:
        return table
    if len(table):
        print(f"{path}: reading the {usual} split only; {path}#NAME would pick another", file=sys.stderr)
    return table if len(table) else CommonVoice(path, AUDIO)


def first(row: dict, names: tuple[str, ...]) -> Any:
    return next((row[name] for name in names if row.get(name) is not None), None)


def from_utterance(row: dict, file: Path) -> Conversation:
    """A clip with its transcript or its translation."""
    if not (sound := first(row, AUDIO)):
        raise InputError(f"no messages, no conversations, and no clip under any of {', '.join(AUDIO)}")
    clip, text, translation = to_clip(sound, row, file.parent), first(row, TEXT), row.get("translation")
    if translation is None and row.get("source_lang") and row.get("target_lang") not in (None, row["source_lang"]):
        text, translation = None, text  # Canary's manifests hold the translation alone
    if translation is None:
        utterance = transcription(clip, words(text, f"the transcript ({', '.join(TEXT[:3])})"))
    else:
        said = words(text, "the transcript") if text else None
        utterance = speech_task(translate_to(row, file), clip, said, words(translation, "the translation"))
    speaker = first(row, SPEAKER)
    utterance.speaker = None if speaker in (None, "") else str(speaker)
    return utterance


def to_clip(sound: Any, row: dict, folder: Path) -> Clip:
    match sound:
        case {"bytes": bytes(data)} | bytes(data):
            return stretch(data, row)
        case {"array": [int() | float(), *_] as samples, "sampling_rate": int(rate)} if rate > 0:
            return Clip(resample(np.asarray(samples, np.float32), rate, RATE))
        case {"path": str(place)} | str(place):
            return stretch(locate(place, folder), row)
    raise InputError(f"the audio must be a path or a file's bytes, not {sound!r:.60}")


def words(value: Any, name: str) -> str:
    text = expect(str(value) if type(value) is int else value, str, name)
    for tag, mark in GIGASPEECH_TAGS.items():
        text = text.replace(tag, mark)
    if not text.strip():
        raise InputError(f"{name} is empty")
    return text.strip()


def translate_to(row: dict, file: Path) -> str:
    """CoVoST 2 gives the languages only in a name, such as covost_v2.en_de.tsv or en_zh-CN/train.parquet."""
    pairs = re.findall(r"[/.][a-z]{2,3}(?:-[A-Z]{2})?_([a-z]{2,3})(?:-[A-Z]{2})?(?=[/.])", file.absolute().as_posix())
    code = str(row.get("target_lang") or (pairs[-1] if pairs else ""))
    return f"Translate to {LANGUAGES.get(code, code)}: " if code else "Translate: "


def from_sharegpt(row: dict) -> dict:
    """The same chat in OpenAI's form. Each <audio> or <image> in a user's turn takes the next of the row's files."""
    files = {kind: list(expect(row.get(f"{kind}s") or [], list, f"{kind}s")) for kind in ("audio", "image")}
    tags = "|".join(f"<{kind}>" for kind in files if files[kind])
    messages = [{"role": "system", "content": row["system"]}] if row.get("system") else []
    for turn in expect(row["conversations"], list, "conversations", encoded=True):
        if "from" not in expect(turn, dict, "a turn"):
            messages.append(turn)
            continue
        role, value = expect(turn["from"], str, "from").strip().lower(), expect(turn.get("value"), str, "value")
        message: dict = {"role": SHAREGPT_ROLES.get(role, role), "content": value}
        if role == "function_call":
            with located("function_call"):
                calls = from_json(value)
            calls = calls if isinstance(calls, list) else [calls]
            message |= {"content": None, "tool_calls": [{"type": "function", "function": call} for call in calls]}
        elif message["role"] == "user" and tags:
            message["content"] = []
            for i, piece in enumerate(re.split(f"({tags})", value)):
                if i % 2 and not files[piece[1:-1]]:
                    raise InputError(f"there are more {piece} tags than files")
                if i % 2:
                    message["content"].append({"type": piece[1:-1], "path": files[piece[1:-1]].pop(0)})
                elif piece:
                    message["content"].append({"type": "text", "text": piece})
        messages.append(message)
    if any(files.values()):
        raise InputError("there are more files than <audio> or <image> tags")
    rest = {key: row[key] for key in row if key not in ("conversations", "system", "audios", "images", "tools")}
    if listed := expect(row.get("tools") or [], list, "tools", encoded=True):
        rest["tools"] = [
            t if "function" in expect(t, dict, "a tool") else {"type": "function", "function": t} for t in listed
        ]
    return rest | {"messages": messages}
