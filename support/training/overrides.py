"""`train.py --set KEY=VALUE`: edits to a recipe's table, made before it is checked.

--set learning_rate=1e-4                     a value is TOML, or else a string
--set model.decoder=Qwen/Qwen3-0.6B          dots go into tables,
--set sources.chats.kl=1                     and pick an entry of a list by its name
--set 'sources.extra={path="extra.jsonl"}'   a table adds an entry, or replaces it
--set sources.replay= teacher=               no value removes the entry or the key
"""

import tomllib
from collections.abc import Sequence
from typing import Any

from support.formats.config import InputError, located, shallow

NAMED_LISTS = "sources", "validation"


def overridden(table: dict, overrides: Sequence[str]) -> dict:
    for override in overrides:
        with located(f"--set {override}"):
            key, equals, text = override.partition("=")
            if not equals:
                raise InputError("write KEY=VALUE, such as learning_rate=1e-4")
            edit(table, split_key(key), parse_value(text))
    return table


def split_key(key: str) -> list[str]:
    """As in TOML, a name with dots or spaces goes in quotes."""
    try:
        nested = shallow(tomllib.loads(f"{key} = 0"))
    except ValueError:
        raise InputError('that is not a key; quote a name with dots or spaces, as in sources."v1.0".kl') from None
    names = []
    while nested:
        name, nested = nested.popitem()
        names.append(name)
    return names


def parse_value(text: str) -> Any:
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError):
        return text or None


def edit(table: Any, names: list[str], value: Any) -> None:
    if not (names and isinstance(table, dict)):
        raise InputError("only a table has keys inside it")
    name, *rest = names
    if name in NAMED_LISTS and rest:
        edit_entry(table.setdefault(name, []), rest, value)
    elif rest:
        edit(table.setdefault(name, {}), rest, value)
    elif value is not None:
        table[name] = value
    elif table.pop(name, None) is None:
        raise InputError(f"the recipe has no {name} to remove")


def edit_entry(entries: Any, names: list[str], value: Any) -> None:
    """An entry keeps its place, since the order of the sources decides the draws."""
    if not (isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries)):
        raise InputError("only a list of tables has entries with names")
    name, *rest = names
    known = [str(entry.get("name")) for entry in entries]
    is_whole = isinstance(value, dict) and not rest
    if name not in known and is_whole:
        entries.append({"name": name} | value)
    elif name not in known:
        listed = ", ".join(known) or "none"
        raise InputError(f'no entry is named {name} (there are: {listed}); add one as {name}={{path="..."}}')
    elif is_whole:
        entries[known.index(name)] = {"name": name} | value
    elif value is None and not rest:
        del entries[known.index(name)]
    elif rest:
        edit(entries[known.index(name)], rest, value)
    else:
        raise InputError(f"name one of its keys, such as {name}.path")
