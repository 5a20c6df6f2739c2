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

import numpy as np
from filelock import FileLock

from support.formats.audio import SOUND_SUFFIX
from support.formats.config import InputError, replacing
from support.formats.conversation import expect, from_json, parse_tool

SMALL_BYTES = 2**21  # a file up to this size needs no cache
MAX_ROW_BYTES = 2**26  # room for half an hour of sound in base64
UNREADABLE = "(unreadable)"  # in place of the split of a row that cannot be read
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


def raw_lines(path: Path) -> Iterator[str]:
    # Latin-1 has one character for each byte, so lengths are offsets, and every kind of line ending is found.
    with path.open(encoding="latin-1", newline="") as file:
        for number, line in enumerate(iter(functools.partial(file.readline, MAX_ROW_BYTES), ""), 1):
            if len(line) == MAX_ROW_BYTES:
                raise InputError(f"{path}, line {number}: a row must be under {MAX_ROW_BYTES >> 20} MB")
            yield line


def lines(path: Path) -> Iterator[Extent]:
    end = 0
    for number, line in enumerate(raw_lines(path), 1):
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
    dialect: dict = {"delimiter": delimiter, "skipinitialspace": True}
    ahead, behind = itertools.tee(raw_lines(path))
    reader, start, line = csv.reader(ahead, **dialect), 0, 0
    try:
        for cells in reader:
            written = list(itertools.islice(behind, reader.line_num - line))
            if len(written) > 1:
                # A stray quotation mark swallows rows up to the next one. Then either the quoting is not
                # strictly right, or the cell holds the other rows' files.
                next(csv.reader(written, strict=True, **dialect))
                if any(re.search(rf"[\r\n].*{SOUND_SUFFIX}", cell) for cell in cells):
                    raise csv.Error(f"a cell runs on to line {reader.line_num}, over other rows")
            end = start + sum(map(len, written))
            if any(map(str.strip, cells)):
                yield start, end, line + 1
            start, line = end, reader.line_num
    except csv.Error as error:
        raise InputError(f"{path}, line {line + 1}: {error}; is a quotation mark left open?") from None


def split_column(names: Iterable[str]) -> str | None:
    return next((name for name in names if name.lower() == "split"), None)


class Lines:
    """Each row's text. A subclass says what the text means."""

    def __init__(self, path: Path, scan: Callable[[Path], Iterator[Extent]] = lines) -> None:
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
            self.index = cached(path, "index", write)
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
        start, end, _ = self.extent(i)
        if end - start >= MAX_ROW_BYTES:
            raise InputError(f"a row must be under {MAX_ROW_BYTES >> 20} MB")
        try:
            return read_bytes(self.path, start, end).decode("utf-8-sig").rstrip("\r\n")
        except UnicodeDecodeError:
            raise InputError("not UTF-8 text; save the file as UTF-8") from None

    def __getitem__(self, i: int) -> dict:
        raise NotImplementedError

    def may_have_splits(self) -> bool:
        return False

    def splits(self) -> Iterator[Any]:
        """Each row's split, or nothing at all if no row has one."""
        for i in range(len(self) if self.may_have_splits() else 0):
            try:
                row = self[i]
                yield row.get(split_column(row))
            except InputError:
                yield UNREADABLE


class Json(Lines):
    def __init__(self, path: Path) -> None:
        # The name says little: NeMo calls its JSON Lines .json. In lines, one broken row spoils no other.
        laid_out = re.match(rb"[\s\xef\xbb\xbf]*(\[|\{\s*\n)", read_bytes(path, 0, 256))
        super().__init__(path, objects if laid_out else lines)

    def __getitem__(self, i: int) -> dict:
        return expect(from_json(self.text(i)), dict, "a row")

    def may_have_splits(self) -> bool:
        """Searching the bytes is far quicker than parsing every row."""
        if not len(self):
            return False
        with self.path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return data.find(b'plit"') >= 0 or data.find(b'PLIT"') >= 0


class Delimited(Lines):
    """TSV or CSV. The header is the first line that names a `known` column, and shows the delimiter."""

    def __init__(self, path: Path, known: tuple[str, ...]) -> None:
        self.path = path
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
        super().__init__(path, self.scan)

    def scan(self, path: Path) -> Iterator[Extent]:
        extents = lines(path) if self.delimiter == "\t" else records(path, self.delimiter)
        return (extent for extent in extents if extent[2] > self.header_line)

    def may_have_splits(self) -> bool:
        return "split" in self.columns

    def cells(self, text: str) -> list[str]:
        if self.delimiter != "\t":
            reader = csv.reader(io.StringIO(text, newline=""), delimiter=self.delimiter, skipinitialspace=True)
            try:
                return next(reader, [])
            except csv.Error as error:
                raise InputError(f"{self.path}: {error}") from None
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
        rows = unpacked(self.path, self.path.stat().st_mtime_ns, group).get_batch(batch)
        [cells] = rows.slice(row, 1).to_pylist()
        schemas: dict[str, dict] = {}
        for name in ("tools", "functions", "messages", "conversations"):
            if cells.get(name):
                cells[name] = without_padding(cells[name], rows.schema.field(name).type, schemas)
            if cells.get(name) and name in ("tools", "functions"):
                for tool in map(parse_tool, expect(cells[name], list, name, encoded=True)):
                    schemas[tool["function"]["name"]] = tool["function"]["parameters"]
        return cells | {column: names.get(cells.get(column)) for column, names in self.classes.items()}

    def splits(self) -> Iterator[Any]:
        import pyarrow.parquet

        try:
            with pyarrow.parquet.ParquetFile(self.path) as file:
                if column := split_column(file.schema_arrow.names):
                    names = self.classes.get(column, {})
                    for batch in file.iter_batches(columns=[column]):
                        yield from (
                            names[value] if value in range(len(names)) else value for value in batch[column].to_pylist()
                        )
        except pyarrow.ArrowInvalid as error:
            raise InputError(f"{self.path} is corrupt ({error})") from None


def without_padding(value: Any, kind: Any, schemas: dict[str, dict], schema: Any = None) -> Any:
    """Arrow pads each object with a null for every key that any other has, so a call would gain another's arguments.

    A null was written if the tool's `schema` requires that argument, or if no row of the file gives the key a value.
    """
    from pyarrow import types

    if isinstance(value, list) and types.is_map(kind):  # a map is not padded
        return {key: without_padding(item, kind.item_type, schemas) for key, item in value}
    schema = schema if isinstance(schema, dict) else {}
    if isinstance(value, list):
        return [without_padding(item, kind.value_type, schemas, schema.get("items")) for item in value]
    if not isinstance(value, dict):
        return value
    properties = expect(schema.get("properties") or {}, dict, "a tool's properties")
    required = schema["required"] if isinstance(schema.get("required"), list) else []
    kept = {}
    for key, item in value.items():
        item_kind = kind.field(key).type
        never_given = types.is_null(item_kind) and (key in properties or not schema)
        if item is not None or key in required or never_given:
            inner = schemas.get(str(value.get("name"))) if key == "arguments" and not schema else properties.get(key)
            kept[key] = without_padding(item, item_kind, schemas, inner)
    return kept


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


def row_splits(table: Lines | Parquet) -> tuple[list[str], np.ndarray]:
    """The splits that a table's rows name, and each row's place in that list. A row that names none is in ""."""

    def scan() -> tuple[list[str], np.ndarray]:
        names: dict[str, int] = {}
        written = ("" if split is None else str(split).strip() for split in table.splits())
        places = np.fromiter((names.setdefault(name, len(names)) for name in written), np.int32)
        return (list(names), places) if names.keys() - {"", UNREADABLE} else ([], places[:0])

    if table.path.stat().st_size <= SMALL_BYTES:
        return scan()
    with np.load(cached(table.path, "splits.npz", lambda target: np.savez(target, *scan()))) as saved:
        return saved["arr_0"].tolist(), saved["arr_1"]


class Subset:
    """Some of a table's rows."""

    def __init__(self, table: Lines | Parquet, rows: np.ndarray) -> None:
        self.table, self.path, self.rows = table, table.path, rows

    def __len__(self) -> int:
        return len(self.rows)

    def where(self, i: int) -> str:
        return self.table.where(int(self.rows[i]))

    def __getitem__(self, i: int) -> dict:
        return self.table[int(self.rows[i])]


def write_rows(path: Path, rows: Iterable[dict]) -> None:
    """As JSONL, all or nothing."""
    with replacing(path) as scratch, scratch.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
