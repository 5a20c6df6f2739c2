"""Other people's corpora -> conversations, read in any order, with no audio decoded until it is heard.

The file's name says how its rows are stored (tables.py). A row's own keys say what it means: a chat in OpenAI's or
ShareGPT's form, or a clip with its transcript or translation, under whichever names its corpus gives them.
"""

import base64
import bisect
import fnmatch
import functools
import glob
import hashlib
import itertools
import os
import re
import sys
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from support.formats import tables
from support.formats.audio import RATE, SOUND_SUFFIX, Clip, resample
from support.formats.config import InputError, levels, located
from support.formats.conversation import (
    Conversation,
    expect,
    from_json,
    locate,
    parse,
    parse_tool,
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
SPLITS = {  # each kind of split, and its spellings
    "train": "train|training|trn",
    "dev": "dev|devel|development|val|valid|validation",
    "eval": "eval|evaluation",
    "test": "test|testing|tst",
}
FILES = {  # the columns beside a chat that hold its files
    "audio": ("audios", "audio", "audio_filepath", "audio_file", "audio_path", "audio_url", "speech", "wav"),
    "image": ("images", "image", "image_file", "image_path", "image_url"),
}
TAGS = {  # and what marks their places in the text
    "audio": r"<\|?(?i:audio|speech|sound)(?:_\d+)?\|?>",
    "image": r"<\|?(?i:image)(?:_\d+)?\|?>",
}
MAX_CHARACTERS = 1_000_000  # of a row's text. As tokens in a tree, each costs hundreds of bytes.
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


Table = tables.Lines | tables.Parquet | tables.Subset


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
            if row.get("messages") is None and row.get("conversations") is None:
                conversation = from_utterance(row, table.path)
            else:
                conversation = parse(from_chat(row), table.path.parent, "")
            values = itertools.chain.from_iterable(levels([conversation.messages, conversation.tools]))
            if (size := sum(len(value) for value in values if isinstance(value, str))) > MAX_CHARACTERS:
                raise InputError(f"the row has {size:,} characters of text; the limit is {MAX_CHARACTERS:,}")
        conversation.where = where
        return conversation


def open_corpus(path: Path, usual: str = "train") -> Corpus:
    """Open a file, a folder or a pattern such as data/train-*.parquet. `PATH#test` picks a split.

    Where training and test data lie together, only the `usual` split is read unless another is named.
    Files say by their names which split they are, and then rows by their `split` column.
    """
    path, split = Path(path).expanduser(), None
    if not path.exists() and (match := re.fullmatch(r"(.+)#([\w-]+)", str(path))):
        path, split = Path(match[1]), match[2]
    files = find_files(path)
    chosen = choose_splits(list(files), split, usual, path)
    parts = [open_table(files[name]) for name in files if name in chosen]

    by_row = [tables.row_splits(table) for table in parts]
    names = {name for table_names, _ in by_row for name in table_names} - {tables.UNREADABLE}
    if split and not any(is_named(name, split) for name in [*files, *names]):
        raise InputError(f"{path} has no splits that are called {split}")
    chosen = choose_splits(sorted(names), split, usual, path) | {tables.UNREADABLE}  # a bad row is reported, not hidden
    subsets: list[Table] = []
    for table, (table_names, places) in zip(parts, by_row):
        wanted = np.array([name in chosen for name in table_names], bool)
        subsets.append(table if wanted.all() else tables.Subset(table, np.flatnonzero(wanted[places])))
    if not len(corpus := Corpus(subsets)):
        raise InputError(f"{path} has no rows")
    return corpus


def find_files(path: Path) -> dict[str, Path]:
    """A corpus's files, by their names within it. The folders above it say nothing of its splits."""
    if path.is_dir():
        everywhere = functools.cache(lambda: list(walk(path)))
        for pattern in LAYOUTS:
            if pattern.startswith("**/"):
                found = sorted(at / name for at, names in everywhere() for name in fnmatch.filter(names, pattern[3:]))
            else:
                found = sorted(map(Path, glob.glob(pattern, root_dir=path)))
            if found := [file for file in found if file.stem not in NOT_SPLITS]:
                found = [file for file in found if not file.name.startswith("covost")] or found  # another task's rows
                return {file.as_posix(): path / file for file in found}
        raise InputError(f"{path} holds no corpus: nothing in it is called {', '.join(LAYOUTS).replace('**/', '')}")
    if path.exists():
        return {"": path}
    if not (found := sorted(map(Path, glob.glob(str(path), recursive=True)))):
        raise InputError(f"{path} not found")
    folder = os.path.commonpath([file.parent for file in found])
    return {file.relative_to(folder).as_posix(): file for file in found}


def walk(root: Path) -> Iterator[tuple[Path, list[str]]]:
    """Each folder under `root`, with its files' names. Common Voice's clips/ is not listed: it has millions."""
    for folder, folders, names in os.walk(root, followlinks=True):
        is_common_voice = not {"validated.tsv", "train.tsv", "dev.tsv", "test.tsv"}.isdisjoint(names)
        sound = ("clips", "audios") if is_common_voice else ()
        folders[:] = [name for name in folders if not name.startswith(".") and name not in sound]
        yield Path(folder).relative_to(root), [name for name in names if not name.startswith(".")]


def kind_of(name: str) -> str | None:
    """Which of SPLITS a row's split or a file's path names: TRAIN, dev-clean/84/a.txt, en/testing-0001.parquet."""
    steps = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", unicodedata.normalize("NFKC", name)).lower().split("/")
    # A step that is just a split's name outranks one that mentions it, as in test_corpus/train/.
    for form in (r"^(split=)?({})(\.\w+)?$", r"(?<![a-z])({})(set|data)?(?![a-z])"):
        for step in steps:
            kinds = [kind for kind, spellings in SPLITS.items() if re.search(form.format(spellings), step)]
            if len(kinds) == 1:
                return kinds[0]
    return None


def is_named(name: str, split: str) -> bool:
    if re.fullmatch("|".join(SPLITS.values()), split.lower()):
        return kind_of(name) == kind_of(split)
    return bool(re.search(rf"(?<![a-z]){split}(?![a-z])", name, re.IGNORECASE))


def choose_splits(names: list[str], split: str | None, usual: str, path: Path) -> set[str]:
    """Which files, or which rows' splits, to read. Two kinds of split are never read together."""
    names = [name for name in names if split and is_named(name, split)] or names
    kinds: dict[str | None, set[str]] = {}
    for name in names:
        kinds.setdefault(kind_of(name), set()).add(name)
    if len(kinds) <= 1:
        for kind in kinds.keys() - {None, usual, kind_of(split or "")}:
            print(f"{path}: reading the {kind} split, since there is no {usual} split", file=sys.stderr)
        return set(names)
    kinds[None] = kinds.get(None, set()) - {"validated.tsv"}  # Common Voice repeats its other splits there
    for kind in ("test", "eval", "dev", None) if usual == "test" else (usual, None):
        if chosen := kinds.get(kind):
            what = f"the {kind} split" if kind else "what is in no split"
            print(f"{path}: reading {what} only; {path}#NAME would pick another", file=sys.stderr)
            return chosen
    raise InputError(f"{path} has no {usual} split; pick one of {', '.join(filter(None, kinds))} with {path}#NAME")


def open_table(path: Path) -> tables.Lines | tables.Parquet:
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
    return CommonVoice(path, AUDIO)


def first(row: dict, names: tuple[str, ...]) -> Any:
    return next((row[name] for name in names if row.get(name) is not None), None)


def from_utterance(row: dict, file: Path) -> Conversation:
    """A clip with its transcript or its translation."""
    if not (sound := first(row, AUDIO)):
        raise InputError(f"no messages, no conversations, and no clip under any of {', '.join(AUDIO)}")
    asked = [name for name in ("question", "instruction", "context") if row.get(name)]
    if asked and row.get("answer") and first(row, TEXT) == row["answer"]:
        raise InputError(f"an answer beside a {asked[0]} is no transcript; write the row as a chat, with messages")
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


def from_chat(row: dict) -> dict:
    """A chat in OpenAI's form or ShareGPT's -> OpenAI's, with all that lay in other columns inside its messages."""
    if row.get("videos") or row.get("video"):
        raise InputError("videos are not supported")
    column = "conversations" if row.get("conversations") and not row.get("messages") else "messages"
    messages = [from_sharegpt(turn) for turn in expect(row.get(column) or [], list, column, encoded=True)]
    if row.get("system") and messages and messages[0].get("role") != "system":
        messages.insert(0, {"role": "system", "content": row["system"]})
    if column == "conversations" and row.get("tools"):  # ShareGPT has them in a string, and without their wrappers
        row = row | {"tools": [parse_tool(tool) for tool in expect(row["tools"], list, "tools", encoded=True)]}
    contents = [message.get("content") for message in messages if message.get("role") == "user"]
    if any(isinstance(text, str) and re.search(rf"<audio>[^<>]*{SOUND_SUFFIX}</audio>", text) for text in contents):
        raise InputError("a path between <audio> and </audio> is not read; leave <audio>, and list the path in audios")
    used = {"conversations", "system"}
    for kind, columns in FILES.items():
        if column := next((name for name in columns if row.get(name)), ""):
            messages = place_files(messages, kind, column, row[column])
            used.add(column)
    return {key: row[key] for key in row if key not in used} | {"messages": messages}


def from_sharegpt(turn: Any) -> dict:
    if expect(turn, dict, "a message").get("from") is None:
        return turn
    role, value = expect(turn["from"], str, "from").strip().lower(), expect(turn.get("value"), str, "value")
    message = {key: turn[key] for key in turn if key not in ("from", "value")}
    message |= {"role": SHAREGPT_ROLES.get(role, role), "content": value}
    if role == "function_call":
        with located("function_call"):
            calls = from_json(value)
        calls = calls if isinstance(calls, list) else [calls]
        message |= {"content": None, "tool_calls": [{"type": "function", "function": call} for call in calls]}
    return message


def place_files(messages: list[dict], kind: str, column: str, files: Any) -> list[dict]:
    """Each tag such as <audio>, or each bare part {"type": "audio"}, takes the next of the row's files."""
    files = files if isinstance(files, list) else [files]
    placed, parts = [], []
    for message in messages:
        if message.get("content") and str(message.get("role")).strip().lower() in ("user", "assistant"):
            message = message | {"content": with_bare_parts(message["content"], kind)}
            parts += [part for part in message["content"] if kind in str(part.get("type"))]
        placed.append(message)
    bare = [part for part in parts if part["type"] == kind and not part.get("path")]
    if len(bare) != len(files) and (bare or not parts):  # parts that have their own files leave the column unused
        raise InputError(f"{column} has {len(files)} file(s), but the messages have {len(bare)} <{kind}> tag(s)")
    for part, file in zip(bare, files):
        part["path"] = as_place(file)
    return placed


def with_bare_parts(content: Any, kind: str) -> list[dict]:
    parts = []
    for part in [{"type": "text", "text": content}] if isinstance(content, str) else expect(content, list, "content"):
        if expect(part, dict, "a content part").get("type") != "text":
            parts.append(dict(part))
            continue
        for i, text in enumerate(re.split(TAGS[kind], expect(part.get("text"), str, "text"))):
            parts += [{"type": kind}] if i else []
            parts += [{"type": "text", "text": text}] if text else []
    return parts


def as_place(file: Any) -> str:
    """A path, or a data: URL for the bytes in a parquet file: the row must stay JSON, which synth.py writes out."""
    match file:
        case {"bytes": bytes(data)} | bytes(data):
            return "data:;base64," + base64.b64encode(data).decode()
        case {"path": str(place)} | str(place):
            return place
    raise InputError(f"a file must be a path or a file's bytes, not {file!r:.60}")
