"""Choose which stretches of a user's turn become speech (Apriel Voice, 5.2 and A).

A chooser takes a turn's text and returns passages of it, word for word and in order. What only works in writing
(code, URLs, identifiers) stays text whoever chooses: `locate` refuses a passage that touches it.
"""

import itertools
import json
import random
from collections.abc import Iterable, Iterator
from typing import Literal

import regex as re  # whose \w, unlike re's, holds combining marks such as the vowel signs of Hindi

from support.formats import endpoint
from support.formats.config import InputError
from support.synthesis.spoken import UNITS, one_of

Strategy = Literal["whole", "instruction", "question", "content", "several", "mixed"]
ATTEMPTS = 3  # that an LLM gets at one turn
ASKED_FOR = {
    "whole": "everything that a person could say aloud",
    "instruction": "the instruction, without the material that it is about",
    "question": "the questions, without their background",
    "content": "the material to be read out, without the instruction about it",
    "several": "two or more separate passages, leaving some text between them",
}
BLOCKS = re.compile(
    r"""```(?s:.*?)(?:```|\Z) | `[^`\n]+`                                 # code in Markdown
    | \{(?s:.*)\} | </?[a-z][^<>\n]*> | \$\$(?s:.*?)\$\$                  # JSON, tags and formulas
    | ^(?:\ {4}|\t).* | ^.*\);\ *$ | ^(?:import|SELECT)\ .*  # code that nobody fenced
    | ^(?:def|class)\ \w+[(:].*
    """,
    re.VERBOSE | re.MULTILINE,
)
SUFFIX = rf"st|nd|rd|th|s|[kKMB]|bn|[apAP]\.?[mM]|{one_of(UNITS)}"
QUANTITY = re.compile(rf"[-$€£₹]?[\d.,:]+-?(?:{SUFFIX})|{one_of(UNITS)}")  # "3pm" is no identifier
IDENTIFIER = re.compile(
    r"""://|\w@\w|\w\.[a-z]{2}|^(?:\.*/|--)\w|[a-z]/\w+/            # URLs, addresses, files and flags
    | [_\\^<>|~*{}\[\]\u2190-\u2bff\U0001f000-\U0001ffff]           # signs that nobody says, and emoji
    | \w\( | \b[a-z]{2,}[A-Z] | [A-Za-z]\d | \d[A-Za-z] | \#[A-Za-z] | \b[A-Z]{2,}-\d{3}
    """,
    re.VERBOSE,
)
NO_TITLE = r"(?<!\b[A-Z])(?<!\b[DMJS][rst])(?<!Mrs)"  # "J." and "Dr." end no sentence
SENTENCE_END = re.compile(NO_TITLE + r"[.!?]+[\"”')]* +(?![a-z\d])|[。！？।؟]|\n+")


def written_only(text: str) -> list[tuple[int, int]]:
    """Where the text holds what must be seen to be understood."""
    found = [match.span() for match in BLOCKS.finditer(text)]
    for match in re.finditer(r"\S+", text):
        word = match[0].strip("\"'“”().,;:!?") if match[0][0] != "." else match[0]
        ends = re.split(r"(?<=\w)-(?=\d)", word)  # of a range, such as 10am-2pm
        if IDENTIFIER.search(word) and not all(map(QUANTITY.fullmatch, ends)):
            found.append(match.span())
    return sorted(found)


def overlapping(places: list[tuple[int, int]], start: int, end: int) -> list[tuple[int, int]]:
    return [(a, b) for a, b in places if a < end and b > start]


def sentences(text: str) -> list[tuple[int, int]]:
    cuts = [0, *(match.end() for match in SENTENCE_END.finditer(text)), len(text)]
    return [(start, end) for start, end in zip(cuts, cuts[1:]) if text[start:end].strip()]


def between(start: int, end: int, places: list[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """What is left of a stretch without the sorted `places`."""
    for a, b in [*overlapping(places, start, end), (end, end)]:
        if start < a:
            yield start, a
        start = max(start, b)


def sayable(text: str, regions: Iterable[tuple[int, int]]) -> list[str]:
    """What is left of the regions without the written-only parts, less any lone word between those."""
    passages, excluded = [], written_only(text)
    for region in regions:
        for start, end in between(*region, excluded):
            if len(re.findall(r"\w+", text[start:end])) > ((start, end) != region):
                passages.append(text[start:end].strip())
    return passages


def by_rules(text: str, rng: random.Random, strategy: Strategy = "whole") -> list[str]:
    """Material is what is quoted, or what follows a colon or a blank line. The instruction is the rest."""
    each = sentences(text)
    questions = [(a, b) for a, b in each if text[a:b].rstrip().endswith(("?", "？", "؟"))]
    material = re.search(r"[\"“][^\"“”]+ [^\"“”]+[\"”]|(?:(?<=:)\s|\n\n)\s*\S.*", text, re.DOTALL)
    statements = [sentence for sentence in each if sentence not in questions]
    around = [(0, material.start()), (material.end(), len(text))] if material else statements[:1]
    regions = {
        "whole": [(0, len(text))],
        "instruction": around,
        "question": questions,
        "content": [material.span()] if material else [],
        "several": each[::2] if len(each) > 2 else [],
    }
    if strategy == "mixed":
        choices = [sayable(text, where) for where in regions.values()]
        return rng.choice([passages for passages in choices if passages] or [[]])
    return sayable(text, regions[strategy])


def read_list(reply: str) -> list:
    listed = reply[reply.find("[") : reply.rfind("]") + 1]
    try:
        return json.loads(listed)
    except (ValueError, RecursionError):
        raise InputError("the reply is not a JSON list") from None


def by_llm(text: str, rng: random.Random, llm: str, strategy: Strategy = "whole") -> list[str]:
    """Ask the model that `llm` names as MODEL@URL. It is told what was wrong with an answer, and tries again."""
    wanted = rng.choice(list(ASKED_FOR.values())) if strategy == "mixed" else ASKED_FOR[strategy]
    task = (
        f"Parts of the user's message will be spoken aloud. Do not answer it. Select {wanted}. Never select code, "
        "URLs or identifiers. Reply with only a JSON list of strings, copied exactly and in order, or [] for none."
    )
    messages = [{"role": "system", "content": task}, {"role": "user", "content": text}]
    for _ in range(ATTEMPTS):
        reply = endpoint.ask(llm, messages)
        try:
            passages = read_list(reply)
            locate(text, passages)
            return passages
        except InputError as error:
            problem = str(error)
        messages.append({"role": "assistant", "content": reply})
        messages.append({"role": "user", "content": f"Try again: {problem}."})
    raise InputError(f"no valid choice in {ATTEMPTS} attempts: {problem}")


def locate(text: str, passages: list[str]) -> list[tuple[int, int]]:
    """The first fidelity check: each passage is whole words of the source, in order, and can be said."""
    excluded, places, cursor = written_only(text), [], 0
    for passage in passages:
        if not isinstance(passage, str) or not re.search(r"\w", passage):
            raise InputError(f"{passage!r} holds no words")
        whole_words = re.compile(rf"(?!(?<=\w)\w)(?=({re.escape(passage)})(?!(?<=\w)\w))")
        found = [match.span(1) for match in whole_words.finditer(text, cursor)]
        if not found:
            raise InputError(f"{passage!r} is not in the turn, word for word and in order")
        clear = [place for place in found if not overlapping(excluded, *place)]
        if not clear:
            raise InputError(f"{passage!r} holds code, a URL or an identifier")
        places.append(clear[0])
        cursor = clear[0][1]
    return places


def split(text: str, passages: list[str], unspoken: list[tuple[int, int]]) -> list[dict]:
    """The text as parts: of type "span" for the passages less the `unspoken` places, and "text" for the rest."""
    cuts = [0]
    for passage in locate(text, passages):
        for start, end in between(*passage, unspoken):
            if re.search(r"\w", span := text[start:end]):
                cuts += [end - len(span.lstrip()), start + len(span.rstrip())]  # without its spaces
    cuts.append(len(text))
    pieces = zip(itertools.cycle(["text", "span"]), itertools.pairwise(cuts))
    return [{"type": kind, "text": text[start:end]} for kind, (start, end) in pieces if start < end]


def halves(text: str) -> tuple[str, str]:
    """Cut near the middle: between sentences, or else clauses, or else words, numbers last."""
    for boundary in (SENTENCE_END, r"(?<=\D)[,;:] +|[，、]", r"(?<=[^\s\d]) +(?=[^\s\d])", " +"):
        cuts = [match.end() for match in re.finditer(boundary, text)]
        for cut in sorted(cuts, key=lambda cut: abs(2 * cut - len(text))):
            if re.search(r"\w", text[:cut]) and re.search(r"\w", text[cut:]):
                return text[:cut], text[cut:]
    raise InputError(f"speech: {text[:60]!r} is too long for one clip, and has no place to cut it")
