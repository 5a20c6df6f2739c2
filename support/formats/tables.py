"""Files of rows, read in any order without being loaded: JSON Lines, JSON arrays, TSV, CSV, plain lines, parquet.

A text file is scanned once for where its rows start. A large file's index goes to a cache folder, never beside the
data, which may be read-only; the first rank to ask builds it and the others wait. No file is held open, so a table
can be sent to another process.
"""

import bisect
import csv
import functools
import hashlib
import io
import itertools
import json
import mmap
import os
import re
import struct
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock

from support.formats.config import InputError, replacing
from support.formats.conversation import expect, from_json

SMALL_BYTES = 2**21  # a file up to this size needs no cache
ENTRY = struct.Struct("<3q")
Extent = tuple[int, int, int]  # a row's first byte, the byte after its last, and its line


def cached(source: Path, name: str, write: Callable[[Path], None]) -> Path:
    """A file derived from `source`, written once for each version of it."""
    folder = Path(os.environ.get("NANOVOICE_CACHE") or Path.home() / ".cache" / "nanovoice")
    status = source.stat()
    version = hashlib.sha256(repr((source.resolve(), status.st_size, status.st_mtime_ns)).encode()).hexdigest()
    path = folder / f"{version[:24]}.{name}"
    if not path.exists():
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{path}.lock"):
                if not path.exists():
                    with replacing(path) as scratch:
                        write(scratch)
        except OSError as error:
            raise OSError(f"cannot index {source} ({error}); set NANOVOICE_CACHE to a folder with room") from None
    return path


def read_bytes(path: Path, start: int, end: int) -> bytes:
    with path.open("rb") as file:
        file.seek(start)
        return file.read(end - start)


def lines(path: Path) -> Iterator[Extent]:
    # Latin-1 has one character for each byte, so lengths are offsets, and every kind of line ending is found.
    with path.open(encoding="latin-1", newline="") as file:
        end = 0
        for number, line in enumerate(file, 1):
            end += len(line)
            if line.strip(" \t\r\n\xef\xbb\xbf"):  # a byte order mark alone is no row
                yield end - len(line), end, number


def objects(path: Path) -> Iterator[Extent]:
    """The outermost {...} of JSON that is laid out freely."""
    up_to_brace = re.compile(rb'(?:"(?:[^"\\]++|\\.)*+"|[^"{}]++)*+[{}]')
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        depth, start, end, line = 0, 0, 0, 1
        while match := up_to_brace.match(data, end):
            end = match.end()
            if depth == 0:
                line, start = line + data[start:end].count(b"\n"), end - 1
            depth += 1 if data[end - 1] == ord("{") else -1
            if depth == 0:
                yield start, end, line
        if depth or data[end:].strip(b"[], \t\r\n\xef\xbb\xbf"):
            raise InputError(f"{path}, line {line}: the JSON is cut short from here on, or is not a list of objects")


def records(path: Path, delimiter: str) -> Iterator[Extent]:
    """The rows of a CSV file, in which a quoted cell may run over several lines."""
    with path.open(encoding="latin-1", newline="") as file:
        ahead, behind = itertools.tee(file)
        reader, start, line = csv.reader(ahead, delimiter=delimiter), 0, 0
        try:
            for cells in reader:
                end = start + sum(map(len, itertools.islice(behind, reader.line_num - line)))
                if any(map(str.strip, cells)):
                    yield start, end, line + 1
                start, line = end, reader.line_num
        except csv.Error as error:
            raise InputError(f"{path}, line {line + 1}: {error}; is a quotation mark left open?") from None


class Lines:
    """Each row's text."""

    def __init__(self, path: Path, scan: Callable[[Path], Iterator[Extent]] = lines, name: str = "index") -> None:
        def write(target: Path) -> None:
            with target.open("wb") as file:
                file.writelines(itertools.starmap(ENTRY.pack, scan(path)))

        self.path = path
        if b"\0" in read_bytes(path, 0, 256):
            raise InputError(f"{path} is not UTF-8 text; unpack it, or save it as UTF-8")
        self.index: Path | bytes
        if path.stat().st_size <= SMALL_BYTES:
            self.index = b"".join(itertools.starmap(ENTRY.pack, scan(path)))
            self.count = len(self.index) // ENTRY.size
        else:
            self.index = cached(path, name, write)
            self.count = self.index.stat().st_size // ENTRY.size

    def __len__(self) -> int:
        return self.count

    def extent(self, i: int) -> Extent:
        if isinstance(self.index, bytes):
            return ENTRY.unpack_from(self.index, i * ENTRY.size)
        return ENTRY.unpack(read_bytes(self.index, i * ENTRY.size, (i + 1) * ENTRY.size))

    def where(self, i: int) -> str:
        return f"{self.path}, line {self.extent(i)[2]}"

    def text(self, i: int) -> str:
        try:
            return read_bytes(self.path, *self.extent(i)[:2]).decode("utf-8-sig").rstrip("\r\n")
        except UnicodeDecodeError:
            raise InputError("not UTF-8 text; save the file as UTF-8") from None


class Json(Lines):
    def __init__(self, path: Path) -> None:
        # The name says little: NeMo calls its JSON Lines .json. In lines, one broken row spoils no other.
        laid_out = re.match(rb"[\s\xef\xbb\xbf]*(\[|\{\s*\n)", read_bytes(path, 0, 256))
        super().__init__(path, objects if laid_out else lines)

    def __getitem__(self, i: int) -> dict:
        return expect(from_json(self.text(i)), dict, "a row")


class Delimited(Lines):
    """TSV or CSV. The header is the first line that names a `known` column, and shows the delimiter.

    With `split`, a table that has a column of that name keeps only the rows of that split.
    """

    def __init__(self, path: Path, known: tuple[str, ...], split: str | None = None) -> None:
        self.path, self.split = path, split
        for extent, self.delimiter in itertools.product(itertools.islice(lines(path), 20), "\t,;|"):
            self.header_line, header = extent[2], read_bytes(path, *extent[:2]).decode("utf-8-sig", "replace")
            self.all_quoted = header.startswith('"')
            self.columns = ["_".join(name.lower().split()) for name in self.cells(header.rstrip("\r\n"))]
            if len(self.columns) > 1 and set(known) & set(self.columns):
                break
        else:
            raise InputError(f"{path}: found no header, in UTF-8, with one of the columns {', '.join(known)}")
        if twice := {name for name in self.columns if name and self.columns.count(name) > 1}:
            raise InputError(f"{path}, line {self.header_line}: two columns are called {min(twice)}")
        super().__init__(path, self.scan, f"{split}.index")

    def scan(self, path: Path) -> Iterator[Extent]:
        with path.open("rb") as file:
            for start, end, line in lines(path) if self.delimiter == "\t" else records(path, self.delimiter):
                if line > self.header_line and self.split and "split" in self.columns:
                    file.seek(start)
                    row = dict(zip(self.columns, self.cells(file.read(end - start).decode(errors="replace"))))
                    if row.get("split", self.split).strip().replace("train_covost", "train") != self.split:
                        continue
                if line > self.header_line:
                    yield start, end, line

    def cells(self, text: str) -> list[str]:
        if self.delimiter != "\t":
            return next(csv.reader(io.StringIO(text, newline=""), delimiter=self.delimiter, skipinitialspace=True), [])
        # Common Voice leaves quotation marks unbalanced, so they count only where a CSV writer has plainly added them.
        quoted = r'"(?:[^"]|"")*"' if self.all_quoted else r'"[^"]*(?:""[^"]*)+"'
        return [cell[1:-1].replace('""', '"') if re.fullmatch(quoted, cell) else cell for cell in text.split("\t")]

    def __getitem__(self, i: int) -> dict:
        cells = [cell.strip() for cell in self.cells(self.text(i))]
        split_quote = len(cells) != len(self.columns) and any(cell.count('"') % 2 for cell in cells)
        if split_quote or any(cells[len(self.columns) :]):
            raise InputError(f"{len(cells)} cells under {len(self.columns)} columns: a stray delimiter or line break?")
        return dict(zip(self.columns, cells))


class Parquet:
    """Parquet unpacks a whole group of rows, often 100 MB of sound, to give one.

    So the first use of a group copies it to the cache as Arrow, in which one row costs one row.
    """

    BATCH_ROWS = 256

    def __init__(self, path: Path) -> None:
        import pyarrow.parquet

        self.path = path
        try:
            footer = pyarrow.parquet.read_metadata(path)
        except pyarrow.ArrowInvalid:
            raise InputError(f"{path} is cut short or not parquet (a Git LFS pointer, perhaps)") from None
        self.starts = [0, *itertools.accumulate(footer.row_group(g).num_rows for g in range(footer.num_row_groups))]
        # Hugging Face stores a class as its number, and the classes' names in the footer.
        features = json.loads((footer.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
        self.classes = {name: dict(enumerate(kind["names"])) for name, kind in features.items() if "names" in kind}

    def __len__(self) -> int:
        return self.starts[-1]

    def where(self, i: int) -> str:
        return f"{self.path}, row {i + 1}"

    def __getitem__(self, i: int) -> dict:
        group = bisect.bisect_right(self.starts, i) - 1
        batch, row = divmod(i - self.starts[group], self.BATCH_ROWS)
        [cells] = unpacked(self.path, self.path.stat().st_mtime_ns, group).get_batch(batch).slice(row, 1).to_pylist()
        cells |= {name: without_nulls(cells[name]) for name in ("messages", "conversations", "tools") if name in cells}
        return cells | {column: names.get(cells.get(column)) for column, names in self.classes.items()}


def without_nulls(value: Any) -> Any:
    """Arrow gives each object every key that any row has, so one tool's call would gain another's arguments."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [*map(without_nulls, value)] if isinstance(value, list) else value


@functools.lru_cache(maxsize=32)
def unpacked(path: Path, version: int, group: int) -> Any:
    import pyarrow.parquet

    def write(target: Any) -> None:
        try:
            with (
                pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file,
                pyarrow.ipc.new_file(target, file.schema_arrow) as writer,
            ):
                for batch in file.iter_batches(Parquet.BATCH_ROWS, [group], use_threads=False):
                    writer.write_batch(batch)
        except pyarrow.ArrowInvalid as error:
            raise InputError(f"the file is corrupt ({error})") from None

    if path.stat().st_size > SMALL_BYTES:
        return pyarrow.ipc.open_file(pyarrow.memory_map(str(cached(path, f"{group}.arrow", write))))
    write(memory := pyarrow.BufferOutputStream())
    return pyarrow.ipc.open_file(memory.getvalue())


def write_rows(path: Path, rows: Iterable[dict]) -> None:
    """As JSONL, all or nothing."""
    with replacing(path) as scratch, scratch.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
