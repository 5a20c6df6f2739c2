"""A row of data -> what the model is asked, and what is wanted back.

As a rule the model gets everything before the row's last assistant message, and that message is the reference.
Big Bench Audio, IFEval and BFCL keep their references in columns or files of their own, which are read here.
"""

import hashlib
import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from support.formats.chat import question
from support.formats.config import ROOT, InputError, located
from support.formats.conversation import Conversation, expect
from support.formats.corpora import AUDIO, Corpus, Table, first, open_corpus, to_clip
from support.formats.tool_calls import Reply
from support.scoring import bfcl
from support.scoring.scoring import plain_minus

Task = Literal["asr", "translation", "tools", "reasoning", "instructions", "judged", "calls", "retention"]
SHIPPED = {"home:tasks": ROOT / "recipes/home-tasks.jsonl"}
LABEL = re.compile(r"(in)?valid|yes|no|-?\d+(\.\d+)?")


@dataclass
class Item:
    """One row, from its questions to its marks."""

    where: str
    questions: list[Conversation] = field(default_factory=list)  # one for each turn that is scored
    wanted: Any = None
    got: Any = None
    marks: dict[str, list[float]] = field(default_factory=dict)
    cut: bool = False  # a reply ran out of tokens
    error: str | None = None
    digest: str = ""  # a hash of all in the row that could change the item's marks

    @property
    def asked(self) -> str:
        messages = self.questions[-1].messages if self.questions else []
        return "\n".join(text_of(message) for message in messages if message["role"] == "user")

    @contextmanager
    def recording_errors(self) -> Iterator[None]:
        """Bad input fails this row, and the run goes on."""
        try:
            yield
        except InputError as error:
            self.error = str(error)

    def receive(self, replies: list) -> list[Reply]:
        """Keep the replies for the record, or raise the error that came in place of one."""
        for reply in replies:
            if isinstance(reply, InputError):
                raise reply
        got = [reply.calls or reply.content or reply.raw for reply in replies]
        self.got = got[0] if len(got) == 1 else got
        self.cut = any(reply.cut for reply in replies)
        return replies

    def record(self) -> dict:
        """What is saved. It leaves out the questions, whose sound would fill the memory."""
        names = ("where", "asked", "wanted", "got", "marks", "cut", "error")
        return {name: getattr(self, name) for name in names}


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

    messages = [m | {"content": [*map(written, m["content"])]} for m in conversation.messages]
    return replace(conversation, messages=messages)


def read_row(table: Table, i: int) -> Conversation:
    with located(table.where(i)):
        row = table[i]
        if "messages" not in row and row.keys() & {"official_answer", "instruction_id_list"}:
            said, sound = first(row, ("prompt", "transcript")), first(row, AUDIO)
            part: dict = {"type": "text"}
            if sound:
                part = {"type": "audio", "clip": to_clip(sound, row, table.path.parent)}
            part["text"] = None if sound and said is None else expect(said, str, "the prompt")
            messages = [{"role": "user", "content": [part]}]
            return Conversation(messages, where=table.where(i), row=row)
    return Corpus([table])[i]


def read_rows(corpus: Corpus) -> Iterator[Conversation | Item]:
    """A row that cannot be read becomes an item with an error."""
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
    """The turns that answer the user or call a tool, and not those that only report a result."""
    return [
        i
        for i, message in enumerate(messages)
        if i and message["role"] == "assistant" and message.get("weight") != 0
        if message.get("tool_calls") or messages[i - 1]["role"] == "user"
    ]


def reference(task: str, text: str) -> str:
    if not text.strip():
        raise InputError("the answer has no text; if it is a call, use the task tools")
    if task == "reasoning" and not LABEL.fullmatch(text := plain_minus(text).casefold().strip().rstrip(".")):
        raise InputError(f"the answer {text!r:.40} is not a label or a number; use the task judged")
    return text


def split(task: str, chat: Conversation, answers: dict[str, list]) -> tuple[list[Conversation], Any]:
    """The conversations to answer, and the reference."""
    row, is_open = chat.row or {}, chat.messages[-1]["role"] == "user"
    if task == "calls" and not any(message["role"] == "user" for message in chat.messages):
        raise InputError("there is no user's turn for the caller to speak")
    if task == "calls":
        return [chat], expect(row.get("latest_call_wins") or {}, dict, "latest_call_wins")
    if task == "retention":
        return [chat], None
    if task == "tools" and is_open and bfcl.ID.fullmatch(str(row.get("id"))):
        asked, due = bfcl.prepare(chat, row["id"], answers)
        return [asked], {"bfcl": due}
    if task == "tools" and (turns := decisions(chat.messages)):
        calls = [[c["function"] for c in chat.messages[i].get("tool_calls", [])] for i in turns]
        if any(calls) and not chat.tools:
            raise InputError('a call is due, but the row offers no "tools"')
        return [replace(chat, messages=chat.messages[:i]) for i in turns], calls
    if task == "instructions":
        keys = ("instruction_id_list", "kwargs")
        rules = {key: expect(row.get(key), list, key, encoded=True) for key in keys}
        return [chat if is_open else question(chat)[0]], rules | {"prompt": row.get("prompt", "")}
    if task in ("reasoning", "judged") and is_open and "official_answer" in row:
        return [chat], reference(task, str(row["official_answer"]))
    if task == "judged" and is_open:
        as_text(chat)  # raises if there is no transcript, which the judge needs
        return [chat], None
    if task == "tools" or not any(message["role"] == "assistant" for message in chat.messages[1:]):
        raise InputError("there is no assistant message after the user's to compare with")
    asked, answer = question(chat)
    return [asked], reference(task, text_of(answer))


def make_item(task: str, row: Conversation | Item, answers: dict, text_view: bool = False) -> Item:
    """Hashing reads every clip and picture, so a bad one fails its own row here, and no batch."""
    if isinstance(row, Item):
        return row
    item = Item(row.where)
    with item.recording_errors(), located(row.where):
        item.questions, item.wanted = split(task, row, answers)
        if text_view or task == "retention":
            item.questions = [as_text(asked) for asked in item.questions]
        content = [item.wanted, [(asked.messages, asked.tools) for asked in item.questions]]
        item.digest = hashlib.sha256(json.dumps(content, default=media_digest).encode()).hexdigest()
    return item


def media_digest(media: Any) -> str:
    content = media.waveform if hasattr(type(media), "waveform") else media.image
    return f"{content.size} {hashlib.sha256(content.tobytes()).hexdigest()}"


class TestSet:
    """The rows to score. They are read again for each view, and never held in memory."""

    def __init__(self, task: str, data: Path, answers: Path | None, limit: int | None) -> None:
        self.task = task
        self.corpus = open_corpus(SHIPPED.get(str(data), data), "test")
        self.size = min(len(self.corpus), limit or len(self.corpus))
        rows = islice(read_rows(self.corpus), self.size)
        if task == "tools" and not any(isinstance(row, Conversation) and row.tools for row in rows):
            raise InputError(f'no readable row of {data} offers "tools"; see `data.py {data}`')
        self.answers = read_answers(answers, data) if task == "tools" else {}

    def items(self, text_view: bool) -> Iterator[Item]:
        for row in islice(read_rows(self.corpus), self.size):
            yield make_item(self.task, row, self.answers, text_view)
