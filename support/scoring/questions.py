"""A row of data -> what the model is asked, and what is wanted back.

As a rule the model gets everything before the row's last assistant message, and that message is the reference.
Big Bench Audio, IFEval and BFCL keep their references in columns or files of their own, which are read here.
"""

import hashlib
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from support.formats.chat import question
from support.formats.config import InputError, located
from support.formats.conversation import Conversation, expect
from support.formats.corpora import AUDIO, Corpus, Table, first, open_corpus, to_clip
from support.scoring import bfcl

LABEL = re.compile(r"(in)?valid|yes|no|-?\d+(\.\d+)?")


@dataclass
class Item:
    where: str
    questions: list[Conversation] = field(default_factory=list)  # one for each turn that is scored
    wanted: Any = None
    error: str | None = None
    digest: str = ""  # of all that could change the item's marks

    @property
    def asked(self) -> str:
        messages = self.questions[-1].messages if self.questions else []
        return "\n".join(text_of(message) for message in messages if message["role"] == "user")


def text_of(message: dict) -> str:
    return "".join(part.get("text") or "" for part in message["content"])


def transcript(part: dict) -> str:
    if part.get("text") is None:
        raise InputError('a clip has no "text", so there is no text view')
    return part["text"]


def as_text(conversation: Conversation, words: Callable[[dict], str] = transcript) -> Conversation:
    """The same conversation, with words in place of each audio part."""

    def written(part: dict) -> dict:
        return {"type": "text", "text": words(part)} if part["type"] == "audio" else part

    return replace(
        conversation, messages=[m | {"content": [*map(written, m["content"])]} for m in conversation.messages]
    )


def read_row(table: Table, i: int) -> Conversation:
    with located(table.where(i)):
        row = table[i]
        if "messages" not in row and row.keys() & {"official_answer", "instruction_id_list"}:
            said, sound = first(row, ("prompt", "transcript")), first(row, AUDIO)
            part: dict = (
                {"type": "audio", "clip": to_clip(sound, row, table.path.parent)} if sound else {"type": "text"}
            )
            part["text"] = None if sound and said is None else expect(said, str, "the prompt")
            return Conversation([{"role": "user", "content": [part]}], where=table.where(i), row=row)
    return Corpus([table])[i]


def read_rows(corpus: Corpus) -> Iterator[Conversation | Item]:
    """A row that cannot be read is an item that has failed already."""
    for table in corpus.tables:
        for i in range(len(table)):
            try:
                yield read_row(table, i)
            except InputError as error:
                yield Item(table.where(i), error=str(error))


def read_answers(given: Path | None, data: Path) -> dict[str, list]:
    """BFCL's references, by id. Unless they are `given`, they are where BFCL keeps them, if anywhere."""
    usual = (folder / "possible_answer" for folder in (data, data.parent))
    path, answers = given or next(filter(Path.is_dir, usual), None), {}
    for table in open_corpus(path).tables if path else []:
        for i in range(len(table)):
            with located(table.where(i)):
                if bfcl.ID.fullmatch(name := expect((row := table[i]).get("id"), str, "id")):
                    answers[name] = bfcl.checked(row.get("ground_truth"))
    return answers


def decisions(messages: list[dict]) -> list[int]:
    """Where the assistant answers the user or calls a tool. Putting a result into words decides nothing."""
    return [
        i
        for i, message in enumerate(messages)
        if i and message["role"] == "assistant" and message.get("weight") != 0
        if message.get("tool_calls") or messages[i - 1]["role"] == "user"
    ]


def before_answer(chat: Conversation) -> tuple[Conversation, dict]:
    if not any(message["role"] == "assistant" for message in chat.messages[1:]):
        raise InputError("there is no assistant message after the user's to compare with")
    return question(chat)


def reference(task: str, text: str) -> str:
    if not text.strip():
        raise InputError("the answer has no text to compare with; if it is a call, use the task tools")
    if task == "reasoning" and not LABEL.fullmatch(text := text.casefold().strip().rstrip(".")):
        raise InputError(f"the answer {text!r:.40} is not valid, invalid, yes, no or a number; use the task judged")
    return text


def split(task: str, chat: Conversation, answers: dict[str, list]) -> tuple[list[Conversation], Any]:
    """The conversations to answer, and the reference."""
    row, is_open = chat.row or {}, chat.messages[-1]["role"] == "user"
    if task == "calls" and not any(message["role"] == "user" for message in chat.messages):
        raise InputError("there is no user's turn for the caller to speak")
    if task in ("retention", "calls"):
        return [chat], None
    if task == "tools" and is_open and bfcl.ID.fullmatch(str(row.get("id"))):
        asked, due = bfcl.pose(chat, row["id"], answers)
        return [asked], {"bfcl": due}
    if task == "tools" and (turns := decisions(chat.messages)):
        calls = [[call["function"] for call in chat.messages[i].get("tool_calls", [])] for i in turns]
        if any(calls) and not chat.tools:
            raise InputError('a call is due, but the row offers no "tools"')
        return [replace(chat, messages=chat.messages[:i]) for i in turns], calls
    if task == "instructions":
        rules = {key: expect(row.get(key), list, key, encoded=True) for key in ("instruction_id_list", "kwargs")}
        return [chat if is_open else before_answer(chat)[0]], rules | {"prompt": row.get("prompt", "")}
    if task in ("reasoning", "judged") and is_open and "official_answer" in row:
        return [chat], reference(task, str(row["official_answer"]))
    if task == "judged" and is_open:
        as_text(chat)  # with no reference, the judge has to read the question
        return [chat], None
    if task == "tools":
        raise InputError("there is no assistant message after the user's to compare with")
    asked, answer = before_answer(chat)
    return [asked], reference(task, text_of(answer))


def pose(task: str, row: Conversation | Item, answers: dict[str, list], text_view: bool = False) -> Item:
    """Every clip and picture is read here, so that a bad one fails its own row and no other."""
    if isinstance(row, Item):
        return row
    item = Item(row.where)
    try:
        with located(row.where):
            item.questions, item.wanted = split(task, row, answers)
            item.questions = [as_text(asked) if text_view or task == "retention" else asked for asked in item.questions]
            content = [item.wanted, [(asked.messages, asked.tools) for asked in item.questions]]
            item.digest = hashlib.sha256(json.dumps(content, default=media_digest).encode()).hexdigest()
    except InputError as error:
        item.error = str(error)
    return item


def media_digest(media: Any) -> str:
    content = media.waveform if hasattr(type(media), "waveform") else media.image
    return f"{content.size} {hashlib.sha256(content.tobytes()).hexdigest()}"
