"""How a model writes its thoughts and its tool calls, and how to read them back out of its reply.

Gemma 4, Qwen3 and Llama 3 each have a syntax of their own, which their chat template writes. For a template
that knows no tools we bring a compact one (ours), since a small model pays for every token:

    set_timer(minutes: integer, label?: string) Start a timer.
    <call>set_timer{"minutes": 5}
"""

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from support.formats.config import InputError


@dataclass
class Reply:
    content: str  # what is said to the user: never a thought or a call
    calls: list[dict]  # each {"name": ..., "arguments": {...}}
    thinking: str = ""
    raw: str = ""
    cut: bool = False  # it ran out of room before its stop token


def json_at(text: str) -> dict | None:
    """The JSON object that `text` starts with, if it starts with one."""
    try:
        value, _ = json.JSONDecoder().raw_decode(text.lstrip())
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def read_compact(text: str) -> tuple[Any, Any]:
    name, brace, rest = text.partition("{")
    return name.strip(), json_at(brace + rest)


def read_qwen(text: str) -> tuple[Any, Any]:
    call = json_at(text) or {}
    return call.get("name"), call.get("arguments")


def read_llama(text: str) -> tuple[Any, Any]:
    call = json_at('{"name": ' + text) or {}
    return call.get("name"), call.get("parameters")


def read_gemma(text: str) -> tuple[Any, Any]:
    """call:name{key:<|"|>value<|"|>} is JSON but for its bare keys and its quotation mark."""
    pieces = text.removeprefix("call:").split('<|"|>')
    pieces[1::2] = map(json.dumps, pieces[1::2])
    bare = (re.sub(r"(?<=[{,])\s*([^{}\[\],:]+):", r'"\1":', piece) for piece in pieces[::2])
    pieces[::2] = (re.sub(r"(?<=[:,\[])None\b", "null", piece) for piece in bare)
    return read_compact("".join(pieces))


@dataclass(frozen=True)
class Syntax:
    call: str  # opens a call
    read_call: Callable[[str], tuple[Any, Any]]  # the text after that -> name and arguments
    naming: str  # how that text starts, with the tool's name for %s
    call_end: str = ""  # without one, nothing but calls can follow a call
    think: str = "<think>"
    think_end: str = "</think>"

    def read(self, text: str, has_tools: bool, finished: bool = True) -> Reply:
        """Split a reply. On an unfinished one `content` only ever grows, so it can be spoken as it comes."""
        thinking, rest = "", text.lstrip()
        if rest.startswith(self.think):
            thinking, _, rest = rest.removeprefix(self.think).partition(self.think_end)
        elif not finished and self.think.startswith(rest):
            rest = ""
        starts = [match.end() for match in re.finditer(re.escape(self.call), rest)] if has_tools else []
        content, *written = rest.split(self.call) if has_tools else [rest]
        content += "".join(call.partition(self.call_end)[2] for call in written if self.call_end)
        if not finished:  # hold back half a character, and what may become the start of a call
            content = content.rstrip("\ufffd")
            held = [n for n in range(len(self.call)) if content.endswith(self.call[:n])]
            content = content[: len(content) - max(held)] if has_tools else content
        calls = []
        for start in starts:
            name, arguments = self.read_call(rest[start:])
            if isinstance(name, str) and isinstance(arguments, dict):  # a garbled call is no call
                calls.append({"name": name, "arguments": arguments})
        return Reply(content.strip(), calls, thinking.strip(), text)


COMPACT = Syntax("<call>", read_compact, "%s")
NATIVE = {  # by a string that only this family's template holds
    "<|tool_call>": Syntax("<|tool_call>", read_gemma, "call:%s", "<tool_call|>", "<|channel>thought", "<channel|>"),
    "<tool_call>": Syntax("<tool_call>", read_qwen, '\n{"name": "%s', "</tool_call>"),
    '"parameters": ': Syntax('{"name": ', read_llama, '"%s'),
}


def syntax_of(template: str) -> Syntax:
    return next((syntax for mark, syntax in NATIVE.items() if mark in template), COMPACT)


def write_call(name: str, arguments: dict) -> str:
    return COMPACT.call + name + json.dumps(arguments, ensure_ascii=False)


def write_tools(tools: list[dict]) -> str:
    functions = [tool["function"] for tool in tools]
    lines = [f"{f['name']}({write_fields(f.get('parameters') or {})}) {f.get('description') or ''}" for f in functions]
    return "\n".join(["Tools, used as " + write_call("name", {"key": "value"}), *map(str.rstrip, lines)])


def schema_part(value: Any, kind: Any) -> Any:
    if not isinstance(value, kind):
        raise InputError("a tool's parameters are not a JSON schema")
    return value


def write_fields(schema: dict) -> str:
    schema_part(schema, dict)
    fields = schema_part(schema.get("properties") or {}, dict).items()
    required = schema_part(schema.get("required") or [], Iterable) if fields else []
    return ", ".join(f"{name}{'' if name in required else '?'}: {write_type(field)}" for name, field in fields)


def write_type(schema: dict) -> str:
    """A JSON schema, briefly. Keywords that have no short form stay as JSON, so nothing is lost."""
    if not isinstance(schema, dict):
        return json.dumps(schema)
    kind = str(schema.get("type", "any"))
    if "enum" in schema:
        kind = "|".join(map(str, schema_part(schema["enum"], Iterable)))
    elif "items" in schema:
        kind = f"[{write_type(schema['items'])}]"
    elif "properties" in schema:
        kind = f"{{{write_fields(schema)}}}"
    rest = {
        k: v for k, v in schema.items() if k not in ("type", "enum", "items", "properties", "required", "description")
    }
    notes = [schema.get("description"), rest and json.dumps(rest, ensure_ascii=False)]
    return kind + "".join(f" ({note})" for note in notes if note)
