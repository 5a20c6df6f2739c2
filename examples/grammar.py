"""Sentences from small grammars, in which [a|b] is a choice, and chats from sentences."""

import random
import re

ASKS = "what|how|who|why|where|when|which|is|are|was|were|will|would|do|does|did|can|could|should|may|has"


def expand(grammar: str, rng: random.Random) -> str:
    """Choices may nest: [a|b [c|d]]."""
    while "[" in grammar:
        grammar = re.sub(r"\[([^][]*)\]", lambda choices: rng.choice(choices[1].split("|")), grammar)
    return " ".join(grammar.split())


def is_question(text: str) -> bool:
    return bool(re.match(rf"(?i)(\w+, )?({ASKS})\b(?! not)", text))


def sentence(text: str) -> str:
    return text[0].upper() + text[1:] + ("?" if is_question(text) else ".")


def say(role: str, content: str | list[dict]) -> dict:
    return {"role": role, "content": content}


def exchange(text: str, reply: str) -> list[dict]:
    return [say("user", sentence(text)), say("assistant", reply)]


def call(name: str, arguments: dict) -> dict:
    function = {"name": name, "arguments": arguments}
    return {"role": "assistant", "tool_calls": [{"type": "function", "function": function}]}
