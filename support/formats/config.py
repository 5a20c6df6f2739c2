"""Settings in, clear errors out: a TOML recipe or the command line becomes a typed dataclass or a function call.

Each dataclass lives beside the code that reads it. This file only knows how to fill one.
"""

import dataclasses
import difflib
import os
import re
import sys
import tomllib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin

ROOT = Path(__file__).parents[2]
MAX_RECIPE_CHARACTERS, MAX_DEPTH = 1_000_000, 64
TOO_DEEP = f"the values are nested more than {MAX_DEPTH} deep"
DOTTED_STEP = r"""\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""  # the .b of the key a.b


class InputError(ValueError):
    """Something that the user can put right. The message says where and how, so it needs no traceback."""


def cli(main: Callable[..., object]) -> None:
    """Call `main` with its arguments taken from the command line; its docstring is the help."""
    import tyro

    try:
        tyro.cli(main)
    except (InputError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def read_table(path: Path) -> dict:
    """An installed nanovoice also finds its own recipes/ from any folder."""
    path = ROOT / path if not path.exists() and (ROOT / path).exists() else path
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_RECIPE_CHARACTERS + 1)
        if len(text) > MAX_RECIPE_CHARACTERS:
            raise InputError(f"a recipe may have {MAX_RECIPE_CHARACTERS:,} characters at most")
        if re.search(f"(?:{DOTTED_STEP}){{{MAX_DEPTH}}}", text):  # tomllib would take quadratic time and memory
            raise RecursionError
        return shallow(tomllib.loads(text))
    except RecursionError:
        raise InputError(f"{path}: {TOO_DEEP}") from None
    except ValueError as error:  # not UTF-8, or not TOML
        raise InputError(f"{path}: {error}") from None


def levels(parsed: Any) -> Iterator[list]:
    """The keys and values of parsed JSON or TOML, one depth at a time, so that no nesting overflows the stack."""
    level = [parsed]
    for _ in range(MAX_DEPTH + 1):
        yield level
        if not (holders := [value for value in level if isinstance(value, dict | list)]):
            return
        level = [item for outer in holders for item in ([*outer, *outer.values()] if type(outer) is dict else outer)]
    raise InputError(TOO_DEEP)


def shallow[T](parsed: T) -> T:
    """Return `parsed`, unless it is nested too deep."""
    list(levels(parsed))
    return parsed


def read_toml[T](kind: type[T], path: Path) -> T:
    table = read_table(path)
    with located(str(path)):
        return build(kind, table)


def build(kind: Any, value: Any, key: str = "") -> Any:
    """Check `value` against the annotation `kind`, turning tables into dataclasses on the way."""
    if get_origin(kind) is list and isinstance(value, list):
        return [build(get_args(kind)[0], item, f"{key}[{i}]") for i, item in enumerate(value)]
    if (
        isinstance(kind, UnionType) and value is not None and dataclasses.is_dataclass(get_args(kind)[0])
    ):  # an optional table
        kind = get_args(kind)[0]
    if dataclasses.is_dataclass(kind) and isinstance(kind, type) and isinstance(value, dict):
        fields = {field.name: field for field in dataclasses.fields(kind)}
        prefix = key and f"{key}."
        for name in sorted(value.keys() - fields.keys()):
            guesses = difflib.get_close_matches(name.lower(), fields, n=1) or fields
            raise InputError(f"unknown setting {prefix}{name}; did you mean {' or '.join(guesses)}?")
        for name, field in fields.items():
            if name not in value and field.default is field.default_factory is dataclasses.MISSING:
                raise InputError(f"the setting {prefix}{name} is missing")
        return kind(**{name: build(fields[name].type, item, prefix + name) for name, item in value.items()})
    allowed = get_args(kind) if isinstance(kind, UnionType) else (kind,)
    if type(value) is int and float in allowed:
        return float(value)
    if type(value) not in allowed:
        raise InputError(f"{key} must be {getattr(kind, '__name__', kind)}, not {value!r}")
    return value


def difference(saved: Any, now: Any, key: str = "", free: Collection[str] = ()) -> str | None:
    """Name the first setting of a dataclass, other than the `free` ones, that is not as it was saved by `asdict`.

    A setting that was not saved had its default.
    """
    if key in free:
        return None
    if dataclasses.is_dataclass(now) and isinstance(saved, dict):
        fields = dataclasses.fields(now)
        pairs = [(saved.get(f.name, f.default), getattr(now, f.name), f"{key}.{f.name}".lstrip(".")) for f in fields]
    elif isinstance(saved, list) and isinstance(now, list) and len(saved) == len(now):
        pairs = [(was, item, f"{key}[{i}]") for i, (was, item) in enumerate(zip(saved, now))]
    else:
        return None if saved == now else f"{key} was {saved}, not {now}"
    return next(filter(None, (difference(*pair, free) for pair in pairs)), None)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` in one step, so that a kill never leaves half a file."""
    scratch = path.with_name(f".partial-{path.name}")
    yield scratch
    os.replace(scratch, path)


@contextmanager
def located(where: str) -> Iterator[None]:
    """Put a file and a line in front of any InputError raised inside."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{where}: {error}" if where else str(error)) from None
