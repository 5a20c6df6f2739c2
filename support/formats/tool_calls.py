"""How a model writes its thoughts and its tool calls, and how to read them back out of its reply.

Each family has a syntax of its own, which its chat template writes:

    Gemma 4    <|tool_call>call:set_timer{minutes:5}<tool_call|>
    Qwen       <tool_call>{"name": "set_timer", "arguments": {"minutes": 5}}</tool_call>
    Llama 3    {"name": "set_timer", "parameters": {"minutes": 5}}

For any other template we bring a compact one (ours), since a small model pays for every token:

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
    raw: str = ""  # all but the thoughts, just as it was written
    cut: bool = False  # it ran out of room before its stop token


def json_at(text: str) -> tuple[dict, int]:
    """The first JSON object in `text`, and where it ends. If it is garbled, nothing and 0."""
    try:
        return json.JSONDecoder().raw_decode(text, text.index("{"))
    except (ValueError, RecursionError):
        return {}, 0


# A reader gets the text from the start of a call. It returns the call's name, its arguments, and where they end.


def read_compact(text: str) -> tuple[Any, Any, int]:
    """<call>name{...}, or Llama's <function=name>{...}."""
    name = re.sub(r"^<call>|^<function=|>\s*$", "", text.partition("{")[0])
    return name.strip(), *json_at(text)


def read_json(text: str) -> tuple[Any, Any, int]:
    """Qwen's call, or Llama's. Both stray into the other's spelling and into OpenAI's, so all are read."""
    if text.startswith("<function="):
        return read_compact(text)
    call, end = json_at(text)
    if isinstance(call.get("function"), dict):
        call = call["function"]
    no_arguments: dict | None = {} if call.keys() <= {"name", "type"} else None
    arguments = call.get("arguments", call.get("parameters", no_arguments))
    if isinstance(arguments, str):
        decoded, length = json_at(arguments)
        arguments = decoded if length else None
    return call.get("name", call.get("function")), arguments, end


def read_gemma(text: str) -> tuple[Any, Any, int]:
    """call:name{key:<|"|>value<|"|>} is JSON but for its bare keys and its quotation mark."""
    call = text.partition("<tool_call|>")[0]
    pieces = call.removeprefix("<|tool_call>").removeprefix("call:").split('<|"|>')  # syntax and strings alternate
    for i, piece in enumerate(pieces):
        if i % 2:
            pieces[i] = json.dumps(piece, ensure_ascii=False)
        else:
            piece = re.sub(r"(?<=[{,])\s*([^{}\[\],:]+):", r'"\1":', piece)
            pieces[i] = re.sub(r"(?<=[:,\[])None\b", "null", piece)
    name, arguments, end = read_compact("".join(pieces))
    return name, arguments, len(call) if end else 0


def skip_past(pattern: str, text: str, start: int) -> int:
    match = re.compile(pattern).search(text, start)
    return match.end() if match else len(text)


@dataclass(frozen=True)
class Syntax:
    call: str  # opens a call
    read_call: Callable[[str], tuple[Any, Any, int]]
    naming: str  # what follows `call`, with the tool's name for %s
    call_end: str = ""  # without one, nothing but calls can follow a call
    think: str = "<think>"
    think_end: str = "</think>"
    spellings: str = ""  # a pattern for all that opens a call, if `call` is not the only way
    undecided: str = r"<\S*$"  # a pattern for an ending that may yet become the start of a call or a thought

    def read(self, text: str, has_tools: bool, finished: bool = True) -> Reply:
        """Split a reply. On an unfinished one `content` only ever grows, so it can be spoken as it comes."""
        call_start = self.spellings or re.escape(self.call)
        starts = re.escape(self.think) + (f"|{call_start}" if has_tools else "")
        content, thinking, raw, calls = "", "", "", []
        while start := re.search(starts, text):
            words, text = text[: start.start()], text[start.start() :]
            content += words
            raw += words
            if start[0] == self.think:
                thought, _, text = text.removeprefix(self.think).partition(self.think_end)
                thinking += thought
                continue
            name, arguments, end = self.read_call(text)
            call_end = re.escape(self.call_end) or "$"
            if end and isinstance(name, str) and isinstance(arguments, dict):
                calls.append({"name": name, "arguments": arguments})
                end = skip_past(f"{call_end}|(?={call_start})", text, end)
            elif end and self is LLAMA:  # its calls are bare JSON, but this JSON is only an answer
                content += text[:end]
            else:  # a garbled call is neither run nor spoken
                end = skip_past(call_end, text, 0)
            raw += text[:end]
            text = text[end:]
        raw += text
        if not finished:
            text = re.sub(self.undecided, "", text.rstrip("\ufffd"))  # U+FFFD is half a character
        return Reply((content + text).strip(), calls, thinking.strip(), raw)

    def begun_thought(self, prompt: str) -> str:
        """What a prompt's end has written of the reply's thought: nothing, its opening, or a whole empty one."""
        _, think, rest = prompt.rpartition(self.think)
        return think + rest if think and rest.strip() in ("", self.think_end) else ""

    def split_thought(self, content: str) -> tuple[str, str]:
        """Corpora often write a thought inside the content. Returns the thought, and the content without it."""
        think, end = re.escape(self.think), re.escape(self.think_end)
        if self.think not in content and f"\n{self.think_end}" in content:  # its prompt had opened it
            content = self.think + content
        if self.think_end not in content and content.lstrip().startswith(self.think):  # it was cut short
            content += self.think_end
        before, closing, after = content.rpartition(self.think_end)
        pieces = re.split(f"(?s){think}(.*?){end}", before + closing)  # words and thoughts alternate
        words = "".join(pieces[::2]) + after
        return "\n".join(pieces[1::2]).strip(), words.lstrip() if pieces[1:] else words


COMPACT = Syntax("<call>", read_compact, "%s")
GEMMA = Syntax("<|tool_call>", read_gemma, "call:%s", "<tool_call|>", "<|channel>thought", "<channel|>")
QWEN = Syntax("<tool_call>", read_json, '\n{"name": "%s', "</tool_call>")
LLAMA = Syntax(
    '{"name": ',
    read_json,
    '"%s',
    spellings=r'<\|python_tag\|>|<function=|(```(json)?\s*)?(\[\s*)?\{\s*"(name|type|function|parameters|arguments)"',
    undecided=r'<\S*$|[`\[{][`\[{\s"a-z]*$',
)
NATIVE = {"<|tool_call>": GEMMA, "<tool_call>": QWEN, '"parameters": ': LLAMA}  # by a string that its template holds


def describe_references(tool: dict) -> dict:
    """Gemma's template and ours list a tool's parameters one by one, which loses a schema's `$defs` and its
    alternatives. Such a schema is added whole to the description. Pydantic writes one for every enum."""
    function = tool["function"]
    schema = function.get("parameters") or {}
    written = json.dumps(schema, ensure_ascii=False)
    if '"$ref"' not in written and not {"anyOf", "oneOf", "allOf"} & {*schema}:
        return tool
    description = f"{function.get('description') or ''} Schema: {written}".lstrip()
    return tool | {"function": function | {"description": description}}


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
