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


def pose(conversation: Conversation, name: str, answers: dict[str, list]) -> tuple[Conversation, list | None]:
    """The question, with its tools as OpenAI's API takes them, and the calls due. None stands for any call at all."""
    if "java" in name:
        raise InputError("BFCL's Java and JavaScript categories are not implemented")
    if "relevance" not in name and name not in answers:
        raise InputError(f"found no answer to {name}; give BFCL's possible_answer folder as --answers")
    functions = [tool["function"] for tool in conversation.tools]
    functions = [f | {"name": undotted(f["name"]), "parameters": as_json_schema(f["parameters"])} for f in functions]
    question = replace(conversation, tools=[{"type": "function", "function": function} for function in functions])
    return question, [] if "irrelevance" in name else answers.get(name)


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
    return {
        key: JSON_NAMES.get(value, value) if key == "type" and isinstance(value, str) else as_json_schema(value)
        for key, value in schema.items()
    }


def is_right(calls: list[dict], answer: list[dict] | None, tools: list[dict]) -> bool:
    """Each call that is due takes the first unused call that fits it, and none may be left over."""
    if answer is None:
        return bool(calls)
    schemas, unused = {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}, list(calls)
    for name, allowed in ((undotted(name), allowed) for due in answer for name, allowed in due.items()):
        named = (i for i, call in enumerate(unused) if call["name"] == name and name in schemas)
        match = next((i for i in named if call_fits(unused[i]["arguments"], allowed, schemas[name])), None)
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
    kind, inner = TYPES.get(field.get("type", "")), TYPES.get(field.get("items", {}).get("type"))
    kinds = types_of(options, kind)
    if ({int: float} if kind is float else {}).get(type(value), type(value)) not in kinds:
        return False
    if type(value) is kind is list and not any(elements_fit(value, option, inner) for option in options):
        return False
    if len(kinds) > 1:  # an answer of another type than the schema's is taken for a variable's name, to the letter
        return value in options
    if kind is dict:
        return any(dict_fits(value, option) for option in options)
    if kind is list and inner is dict:
        return any(len(value) == len(option) and all(map(dict_fits, value, option)) for option in options)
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
    return re.sub(r"[ ,./_*^-]", "", value).lower().replace("'", '"') if isinstance(value, str) else value
