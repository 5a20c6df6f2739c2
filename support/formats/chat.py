"""A conversation -> tokens, through the checkpoint's own chat template (Apriel Voice, 5.1 and 6.1).

A conversation has two views. In the audio view, which the student gets, a clip is a run of slots. In the text
view, which the teacher gets, it is the clip's transcript. The replies are the same tokens in both, which is
all that distillation needs: no frame is ever aligned with a word.

Each assistant turn is its own training sequence: the very prompt that inference would build, then the reply.
That stays true when a template rewrites history, as those that drop old thoughts do, and it costs nothing,
because data.py computes a common prefix once.
"""

import functools
import json
import os
import re
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn, Protocol

import jinja2.sandbox

from support.formats.audio import Clip
from support.formats.config import InputError
from support.formats.conversation import Conversation, Picture
from support.formats.tokenizer import Tokenizer
from support.formats.tool_calls import COMPACT, Reply, syntax_of, write_call, write_tools

# Two of Unicode's noncharacters, which exist for such private use. BREAK goes into users' text wherever a control
# token could start, and comes out again once the real ones are found. SPAN stands around the number of a clip.
BREAK, SPAN = "\ufdd0", "\ufdd1"


class Slot(NamedTuple):
    """One position's share of a clip or an image. Slots compare like ids, so a common prefix may include them."""

    media: Clip | Picture
    place: int
    size: int  # how many slots the clip or image fills


Token = int | tuple  # a text id, a Slot, or another model's own kind of tuple


class Model(Protocol):
    config: dict
    tokenizer: Tokenizer

    def slots(self, media: Clip | Picture) -> list[Token]: ...


@dataclass
class Turn:
    tokens: list[Token]
    supervised: list[int]  # where the reply's tokens are

    @property
    def targets(self) -> list[Any]:
        return [self.tokens[i] for i in self.supervised]


def refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class Chat:
    def __init__(self, model: Model) -> None:
        self.model, self.tokenizer = model, model.tokenizer
        if not self.tokenizer.template:
            raise InputError("the checkpoint has no chat template: use its instruction-tuned version")
        self.syntax = syntax_of(self.tokenizer.template)
        jinja = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)  # jinja's own escapes for HTML
        self.template = jinja.from_string(self.tokenizer.template, {"raise_exception": refuse, **self.tokenizer.named})
        controls = sorted(self.tokenizer.controls, key=len, reverse=True)
        self.marks = re.compile("(" + "|".join([rf"{SPAN}\d+{SPAN}", *map(re.escape, controls)]) + ")")
        self.escapes = str.maketrans(
            {name[0]: name[0] + BREAK for name in controls} | {BREAK: "\ufffd", SPAN: "\ufffd"}
        )
        self.encode_text = functools.lru_cache(1024)(self.tokenizer.encode)  # system prompts and earlier turns recur
        try:
            probe = [{"role": role, "content": role.upper()} for role in ("user", "assistant", "tool")]
            self.result_role = "tool" if "TOOL" in self.template.render(messages=probe) else "user"
        except jinja2.TemplateError:
            self.result_role = "user"

    def prompt(self, conversation: Conversation, thinking: bool = False, text_view: bool = False) -> list[Token]:
        """The tokens after which the assistant speaks next."""
        messages, spans = self.flatten(conversation, text_view)
        return self.encode(self.render(messages, conversation, thinking, opening=True), spans).tokens

    def turns(self, conversation: Conversation, text_view: bool = False) -> list[Turn]:
        """One training sequence for each assistant message."""
        messages, spans = self.flatten(conversation, text_view)
        thinking = any(message.get("reasoning_content") for message in messages)
        turns = []
        for i, message in enumerate(messages):
            if message["role"] != "assistant" or i == 0 or message.get("weight") == 0:
                continue
            before = self.render(messages[:i], conversation, thinking, opening=True)
            after = self.render(messages[: i + 1], conversation, thinking, opening=False)
            text = after[self.divergence(before, after) :]
            thought = message.get("reasoning_content")
            if thought and self.syntax.think_end not in text:  # some templates write no thoughts at all
                text = f"{self.syntax.think}\n{thought}\n{self.syntax.think_end}{text}"
            prompt, reply = self.encode(before, spans).tokens, self.encode(text, spans)
            stops = [j for j in reply.supervised if reply.tokens[j] in self.tokenizer.stops]
            if not stops:
                raise InputError("the chat template does not end this reply with a stop token")
            end = stops[0] + (message.get("finish_reason") != "length")  # a reply that was cut short did not stop
            turns.append(Turn(prompt + reply.tokens[:end], [len(prompt) + j for j in reply.supervised if j < end]))
        return turns

    def read(self, tokens: list[int], has_tools: bool, finished: bool = True) -> Reply:
        """Generated tokens -> thoughts, words and calls."""
        text = self.tokenizer.decode([token for token in tokens if token not in self.tokenizer.stops])
        return replace(self.syntax.read(text, has_tools, finished), cut=not {*tokens[-1:]} & {*self.tokenizer.stops})

    def flatten(self, conversation: Conversation, text_view: bool) -> tuple[list[dict], list[list[Token]]]:
        """Messages as templates want them, each content one string; and the tokens of the spans marked in those."""
        messages, spans = [], list[list[Token]]()
        for original in conversation.messages:
            message = self.escape({key: value for key, value in original.items() if key != "content"})
            message["content"] = ""
            for part in original["content"]:
                read = part["type"] == "audio" and text_view
                if read and part.get("text") is None:
                    raise InputError('a clip has no "text", so there is no text view for the teacher to read')
                # A transcript in a reply stays a span: it bears no loss, as the clip bears none in the audio view.
                if part["type"] == "text" or (read and message["role"] != "assistant"):
                    message["content"] += self.escape(part["text"])
                else:
                    message["content"] += f"{SPAN}{len(spans)}{SPAN}"
                    spans.append(list(self.encode_text(part["text"])) if read else self.span(part))
            if self.syntax is COMPACT:
                calls = (call["function"] for call in message.pop("tool_calls", None) or [])
                message["content"] += "".join(write_call(call["name"], call["arguments"]) for call in calls)
                message["role"] = self.result_role if message["role"] == "tool" else message["role"]
            messages.append(message)
        if self.syntax is COMPACT and conversation.tools:
            system = messages.pop(0)["content"] + "\n\n" if messages and messages[0]["role"] == "system" else ""
            messages.insert(0, {"role": "system", "content": system + self.escape(write_tools(conversation.tools))})
        return messages, spans

    def span(self, part: dict) -> list[Token]:
        if part["type"] == "audio":
            return self.model.slots(part["clip"])
        if part["type"] == "codes":
            raise InputError("codes are for a Voila model; this one needs the sound itself")
        slots, config = self.model.slots(part["picture"]), self.model.config["text_config"]
        return [config["boi_token_id"], *slots, config["eoi_token_id"]]

    def escape(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.escape(item) for item in value]
        return value.translate(self.escapes) if isinstance(value, str) else value

    def render(self, messages: list[dict], conversation: Conversation, thinking: bool, opening: bool) -> str:
        tools = None if self.syntax is COMPACT else self.escape(conversation.tools) or None
        try:
            return self.template.render(
                messages=messages, tools=tools, enable_thinking=thinking, add_generation_prompt=opening
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise InputError(f"the chat template refuses this conversation: {error}") from None

    def divergence(self, before: str, after: str) -> int:
        """Where the reply starts. Gemma's prompt ends in an empty thought that its finished turns leave out."""
        if after.startswith(before):
            return len(before)
        cut = len(os.path.commonprefix([before, after]))
        return next((mark.start() for mark in self.marks.finditer(after) if mark.start() < cut < mark.end()), cut)

    def encode(self, text: str, spans: list[list[Token]]) -> Turn:
        """Rendered text -> its tokens, and which of them lie outside the spans."""
        turn = Turn([], [])
        for i, piece in enumerate(self.marks.split(text)):  # text and marks alternate
            if piece.startswith(SPAN):
                turn.tokens += spans[int(piece.strip(SPAN))]
                continue
            tokens = [self.tokenizer.controls[piece]] if i % 2 else self.encode_text(piece.replace(BREAK, ""))
            turn.supervised += range(len(turn.tokens), len(turn.tokens) + len(tokens))
            turn.tokens += tokens
        return turn


def question(conversation: Conversation) -> tuple[Conversation, dict]:
    """Split a conversation at its last assistant message: what came before, and that message."""
    answers = [i for i, message in enumerate(conversation.messages) if message["role"] == "assistant"]
    if not answers:
        raise InputError(f"{conversation.where}: there is no assistant message to compare with")
    return replace(conversation, messages=conversation.messages[: answers[-1]]), conversation.messages[answers[-1]]


def as_message(reply: Reply) -> dict:
    """Just what the model wrote, as a turn that can be read again or learnt from."""
    content = [{"type": "text", "text": reply.raw}]
    return {"role": "assistant", "content": content, "finish_reason": "length" if reply.cut else "stop"}
