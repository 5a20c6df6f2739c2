"""Tool calls by the rules of the Berkeley Function Calling Leaderboard, for its single-turn Python categories.

The answer to a row is a list of calls, each {name: {argument: [the values allowed]}}. An argument may be left out
if "" is among its values. The rules have quirks, and we keep them, since the point is to give BFCL's own verdict.
"""

import re
from dataclasses import replace
from typing import Any

from support.formats.config import InputError
from support.formats.conversation import Conversation, expect

ID = re.compile(r"(live_)?(simple|multiple|parallel|parallel_multiple|irrelevance|relevance)(_[a-z]+)?_[\d-]+")
JSON_NAMES = {"dict": "object", "float": "number", "tuple": "array", "any": "string"}
TYPES = {"string": str, "integer": int, "number": float, "boolean": bool, "array": list, "object": dict}


def prepare(chat: Conversation, name: str, answers: dict) -> tuple[Conversation, list | None]:
    """The question, with its tools as OpenAI's API takes them, and the calls due. None stands for any call at all."""
    if "java" in name:
        raise InputError("BFCL's Java and JavaScript categories are not implemented")
    if "relevance" not in name and name not in answers:
        raise InputError(f"found no answer to {name}; give possible_answer/ as --answers")
    tools = []
    for function in (tool["function"] for tool in chat.tools):
        function = function | {"name": undotted(function["name"])}
        function["parameters"] = as_json_schema(function["parameters"])
        tools.append({"type": "function", "function": function})
    return replace(chat, tools=tools), [] if "irrelevance" in name else answers.get(name)


def checked(answer: Any) -> list[dict]:
    for due in expect(answer, list, "ground_truth"):
        for name, allowed in expect(due, dict, "a call in ground_truth").items():
            for key, options in expect(allowed, dict, f"the arguments of {name}").items():
                expect(options, list, f"the values allowed for {key}")
    return answer


def undotted(name: str) -> str:
    return name.replace(".", "_")


def as_json_schema(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return schema
    converted = {key: as_json_schema(value) for key, value in schema.items()}
    if isinstance(kind := schema.get("type"), str):
        converted["type"] = JSON_NAMES.get(kind, kind)
    return converted


def is_right(calls: list[dict], answer: list[dict] | None, tools: list[dict]) -> bool:
    """Each call that is due takes the first unused call that fits it, and none may be left over."""
    if answer is None:
        return bool(calls)
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}
    unused = list(calls)
    for name, allowed in ((undotted(key), due[key]) for due in answer for key in due):
        named = (i for i, call in enumerate(unused) if call["name"] == name and name in schemas)
        fitting = (i for i in named if call_fits(unused[i]["arguments"], allowed, schemas[name]))
        match = next(fitting, None)
        if match is None:
            return False
        del unused[match]
    return not unused


def keys_fit(given: dict, allowed: dict) -> bool:
    return {key for key in allowed if "" not in allowed[key]} <= given.keys() <= allowed.keys()


def call_fits(arguments: dict, allowed: dict, schema: dict) -> bool:
    fields = schema.get("properties", {})
    return (
        keys_fit(arguments, allowed)
        and set(schema.get("required", [])) <= arguments.keys() <= fields.keys()
        and all(value_fits(value, allowed[key], fields[key]) for key, value in arguments.items())
    )


def value_fits(value: Any, options: list, field: dict) -> bool:
    kind = TYPES.get(field.get("type", ""))
    inner = TYPES.get(field.get("items", {}).get("type"))
    kinds = types_of(options, kind)
    given = float if type(value) is int and kind is float else type(value)
    if given not in kinds:
        return False
    if type(value) is kind is list and not any(elements_fit(value, o, inner) for o in options):
        return False
    if len(kinds) > 1:  # BFCL takes a reference of another type for a variable's name: match exactly
        return value in options
    if kind is dict:
        return any(dict_fits(value, option) for option in options)
    if kind is list and inner is dict:
        return any(len(value) == len(o) and all(map(dict_fits, value, o)) for o in options)
    if kind is list:
        return [*map(loosely, value)] in ([*map(loosely, option)] for option in options)
    return loosely(value) in map(loosely, options)


def types_of(options: list, declared: type | None) -> set:
    return {declared, next((type(option) for option in options if option != ""), declared)}


def elements_fit(values: list, option: Any, declared: type | None) -> bool:
    return not isinstance(option, list) or set(map(type, values)) <= types_of(option, declared)


def dict_fits(value: Any, allowed: Any) -> bool:
    if not (isinstance(value, dict) and isinstance(allowed, dict) and keys_fit(value, allowed)):
        return False
    return all(loosely(item) in map(loosely, allowed[key]) for key, item in value.items())


def loosely(value: Any) -> Any:
    """So that "April 1, 2024" equals "april 1 2024"."""
    if not isinstance(value, str):
        return value
    return re.sub(r"[ ,./_*^-]", "", value).lower().replace("'", '"')
