"""Items -> records: ask the model, and mark what it says (Apriel Voice, 8.1).

A record is all that is known about one row: where it is, what was asked, wanted and got, its marks, and its error.
Every row gets one. A row that fails is counted as wrong, because dropping it would reward a model for failing.
"""

import asyncio
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from itertools import islice
from typing import Literal

from generate import fuse
from model import load
from support.formats.config import ROOT, InputError, located
from support.formats.released import SMALL_ENCODER, model_type
from support.formats.tool_calls import Reply
from support.layers.hardware import hardware
from support.scoring import bfcl, calls, retention, scoring
from support.scoring.questions import Item
from support.scoring.respondents import (
    Respondent,
    cascade,
    files_digest,
    is_address,
    local,
    model_digest,
    remote,
    voila,
    whisper,
)
from voila.speak import VoilaPipeline

Task = Literal[
    "asr", "translation", "tools", "reasoning", "instructions", "judged", "calls", "retention"
]
Examiner = Callable[
    [list[Item]], list[dict]
]  # for each item, its "got" and "marks", or its "error"


def mark(task: str, item: Item, replies: list[Reply], judge: str = "") -> scoring.Marks:
    match task, item.wanted:
        case "tools", {"bfcl": due}:
            return {"accuracy": [bfcl.is_right(replies[0].calls, due, item.questions[0].tools), 1]}
        case "tools", due:
            return scoring.tool_calls(due, [reply.calls for reply in replies])
        case "judged", wanted:
            return scoring.judged(item.asked, wanted, replies[0].content, judge)
    scorers: dict[str, Callable] = {
        "asr": scoring.recognition,
        "translation": scoring.translation,
        "reasoning": scoring.reasoning,
        "instructions": scoring.instructions,
    }
    return scorers[task](item.wanted, replies[0].content)


def ask_and_mark(task: str, respond: Respondent, items: list[Item], judge: str = "") -> list[dict]:
    """The turns of all the items are decoded together."""
    everything, outcomes = iter(respond([asked for item in items for asked in item.questions])), []
    for item in items:
        replies, outcome = list[Reply](), dict[str, object]()
        try:
            for reply in list(islice(everything, len(item.questions))):
                if isinstance(reply, InputError):
                    raise reply
                replies.append(reply)
            got = [reply.calls or reply.content or reply.raw for reply in replies]
            outcome["got"] = got[0] if len(got) == 1 else got
            with located(item.where):
                outcome["marks"] = mark(task, item, replies, judge)
        except InputError as error:
            outcome["error"] = str(error)
        outcomes.append(outcome)
    return outcomes


def examine(task: str, examiner: Examiner, items: list[Item]) -> list[dict]:
    sound = [item for item in items if not item.error]
    outcomes, records = iter(examiner(sound) if sound else []), []
    for item in items:
        record: dict = {
            "where": item.where,
            "asked": item.asked,
            "wanted": item.wanted,
            "got": None,
            "marks": {},
        }
        record |= {"error": item.error} | ({} if item.error else next(outcomes))
        if record["error"] and item.questions and task not in ("calls", "retention"):
            with suppress(
                InputError
            ):  # the marks of silence give the row's size, such as its number of words
                record["marks"] = mark(task, item, [Reply("", [])] * len(item.questions))
        records.append(record)
    return records


@dataclass
class Exam:
    """All that decides a row's record, besides the row. eval.py's help explains the fields."""

    task: Task
    model: str
    max_tokens: int
    thinking: bool
    cascade: str
    language: str
    judge: str
    backbone: str
    voice: str

    def __post_init__(self) -> None:
        if (self.task == "judged") != bool(self.judge) or self.judge and not is_address(self.judge):
            raise InputError("the task judged, and no other, takes --judge MODEL@URL")
        if (self.task == "retention") != bool(self.backbone):
            raise InputError(
                "the task retention, and no other, takes --backbone: the text model that training began at"
            )
        if self.task == "retention" and (
            is_address(self.model) or is_address(self.backbone) or self.thinking
        ):
            raise InputError(
                "retention compares two models' logits, so it takes no address, and no --thinking"
            )
        if self.cascade and self.task in ("calls", "retention"):
            raise InputError(f"the task {self.task} takes no --cascade")
        unsuited = self.cascade or self.thinking or self.task in ("tools", "calls", "retention")
        if unsuited and not is_address(self.model) and model_type(self.model) == "voila":
            raise InputError(
                "a Voila model has no tools, thoughts, cascade or backbone; voila_eval.py scores its calls"
            )
        if self.task == "instructions":
            scoring.ifeval()  # if it is not installed, say so before any decoding

    def fingerprint(self) -> str:
        """It goes by content, so it changes when a model is trained again in place, or a scorer is edited."""
        models = [model_digest(name) for name in (self.model, self.cascade, self.backbone) if name]
        code = files_digest(
            [*ROOT.glob("*.py"), *ROOT.glob("support/**/*.py"), *ROOT.glob("voila/*.py")]
        )
        return json.dumps([asdict(self), models, code, str(hardware())])

    def examiner(self) -> Examiner:
        if self.task == "retention":
            return partial(
                retention.examine, load(self.model), load(self.backbone), self.max_tokens
            )
        is_remote = is_address(self.model)
        if self.task == "calls":
            ring = (
                partial(calls.ring, self.model)
                if is_remote
                else partial(calls.ring_own, fuse(load(self.model)))
            )
            style = self.voice, self.max_tokens, self.thinking
            return lambda items: [asyncio.run(ring(item.questions[0], *style)) for item in items]
        if not is_remote and model_type(self.model) == "voila":
            ears = (
                None
                if self.task in ("asr", "translation")
                else whisper(SMALL_ENCODER, self.language)
            )
            speak = partial(voila, VoilaPipeline(self.model), ears, self.max_tokens)
            return partial(ask_and_mark, self.task, speak, judge=self.judge)
        reply = partial(remote, self.model) if is_remote else partial(local, fuse(load(self.model)))
        respond: Respondent = partial(reply, self.max_tokens, self.thinking)
        if self.cascade:
            respond = partial(cascade, whisper(self.cascade, self.language), respond)
        return partial(ask_and_mark, self.task, respond, judge=self.judge)
