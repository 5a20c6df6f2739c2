"""A conversation -> tokens, through the checkpoint's own chat template (Apriel Voice, 5.1 and 6.1).

A conversation has two views. In the audio view, which the student gets, a clip is a run of slots. In the text
view, which the teacher gets, it is the clip's transcript. The replies are the same tokens in both, which is
all that distillation needs: no frame is ever aligned with a word.

Each assistant message is a training sequence of its own: the very prompt that inference would build, then the
reply. That stays true when a template rewrites history, as those that drop old thoughts do, and it costs little,
because data.py computes a common prefix once.

The loss mask needs to know where the reply starts, and a template returns only one string. So we render the
message alone, after a stand-in question Q, and take away what the template writes to ask for it. With Qwen3's,
for the reply "Noon." to the question "Time?":

    1. Q, asking for a reply    Q<|im_end|> <|im_start|>assistant
    2. Q and the message        Q<|im_end|> <|im_start|>assistant <think> </think> Noon.<|im_end|>
    3. 2 less 1: the reply                                        <think> </think> Noon.<|im_end|>
    4. the real prompt      Time?<|im_end|> <|im_start|>assistant <think> </think>
    5. 4, then the rest of 3                                                       Noon.<|im_end|>
       supervised                                                                  ^^^^^^^^^^^^^^^

Comparing the whole chat before and after the message would not do: a template may write an earlier message
differently once another follows it, and the difference would then start in the wrong reply.
"""

import functools
import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import groupby
from typing import Any, NamedTuple, NoReturn, Protocol

import jinja2.sandbox

from support.formats.audio import Clip
from support.formats.config import InputError
from support.formats.conversation import Conversation, Picture, parse_call, parse_tool
from support.formats.tokenizer import AUDIO, Tokenizer
from support.formats.tool_calls import (
    COMPACT,
    GEMMA,
    LLAMA,
    NATIVE,
    Reply,
    Syntax,
    describe_references,
    write_call,
    write_tools,
)

# Two of Unicode's noncharacters, which exist for such private use. BREAK goes into users' text wherever a control
# token could start, and comes out again once the real ones are found. SPAN stands around the number of a clip.
BREAK, SPAN = "\ufdd0", "\ufdd1"
STAND_IN = f"{SPAN}Q{SPAN}"  # a question that no user's text can be mistaken for


class Slot(NamedTuple):
    """One position's share of a clip or an image. Slots compare like ids, so a common prefix may include them."""

    media: Clip | Picture
    place: int
    size: int  # how many slots the clip or image fills


Token = int | tuple  # a text id, a Slot, or another model's own kind of tuple


class Model(Protocol):
    config: dict
    decoder: Any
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


def compile_template(source: str) -> jinja2.Template:
    """With all that `transformers` gives a template."""
    jinja = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    jinja.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)  # jinja's own escapes for HTML
    jinja.globals |= {"raise_exception": refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
    # {% generation %} marks the replies for `transformers`' loss mask. We find ours without it.
    source = re.sub(r"(\{%[-+]?\s*)generation\b", r"\1if true", source)
    source = re.sub(r"(\{%[-+]?\s*)endgeneration\b", r"\1endif", source)
    try:
        return jinja.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise InputError(f"the chat template is damaged at line {error.lineno}: {error.message}") from None


def map_strings(change: Any, value: Any) -> Any:
    """Apply `change` to every string in nested lists and dicts."""
    if isinstance(value, dict):
        return {map_strings(change, key): map_strings(change, item) for key, item in value.items()}
    if isinstance(value, list):
        return [map_strings(change, item) for item in value]
    return change(value) if isinstance(value, str) else value


class Chat:
    def __init__(self, model: Model) -> None:
        self.model, self.tokenizer = model, model.tokenizer
        if not self.tokenizer.template:
            raise InputError("the checkpoint has no chat template: use its instruction-tuned version")
        self.template = compile_template(self.tokenizer.template)
        self.tool_template = self.template
        if self.tokenizer.tool_template:
            self.tool_template = compile_template(self.tokenizer.tool_template)
        controls = sorted(self.tokenizer.controls, key=len, reverse=True)
        self.control_ids = set(self.tokenizer.controls.values())
        self.marks = re.compile("(" + "|".join([rf"{SPAN}\d+{SPAN}", *map(re.escape, controls)]) + ")")
        self.escapes = str.maketrans(
            {name[0]: name[0] + BREAK for name in controls} | {BREAK: "\ufffd", SPAN: "\ufffd"}
        )
        self.encode_text = functools.lru_cache(1024)(self.tokenizer.encode)  # system prompts and earlier turns recur

        # What a template can write is found by trying it.
        self.syntax = COMPACT  # until the trial of a call is over
        self.syntax = self.find_syntax()
        result = [{"role": "assistant", "content": "A"}, {"role": "tool", "content": "RESULT"}]
        self.result_role = "tool" if "RESULT" in self.trial(STAND_IN, result) else "user"
        parts = [{"type": "text", "text": STAND_IN}, {"type": "audio"}]
        self.takes_audio_parts = self.trial(parts, []) == self.trial(STAND_IN, []) != ""

    def trial(self, question: str | list, replies: list[dict], tools: Sequence[dict] = ()) -> str:
        """What the template writes after the stand-in question, or nothing if it refuses."""
        try:
            return self.render([{"role": "user", "content": question}, *replies], tools).partition(STAND_IN)[2]
        except InputError:
            return ""

    def find_syntax(self) -> Syntax:
        """The family's own, if a call that the template writes reads back as the same call."""
        call = {"name": "f", "arguments": {"x": 1}}
        message = {"role": "assistant", "content": "", "tool_calls": [parse_call(call, "id")]}
        written = self.trial(STAND_IN, [message], [parse_tool({"name": "f"})])
        for mark, syntax in NATIVE.items():
            in_template = mark in (self.tokenizer.tool_template or self.tokenizer.template)
            if in_template and syntax.read(written, has_tools=True).calls == [call]:
                return syntax
        return COMPACT

    def prompt(self, conversation: Conversation, thinking: bool = False, text_view: bool = False) -> list[Token]:
        """The tokens after which the assistant speaks next."""
        messages, tools, spans = self.flatten(conversation, text_view)
        return self.encode(self.render(messages, tools, thinking, ask=True), spans).tokens

    def turns(self, conversation: Conversation, text_view: bool = False, pack_tokens: int = 0) -> list[Turn]:
        """One training sequence for each assistant message. Each must fit in a pack, or else in the model's context."""
        messages, tools, spans = self.flatten(conversation, text_view)
        thinking = any(message.get("reasoning_content") for message in messages)
        limit = pack_tokens or self.model.decoder.config.max_position_embeddings

        def turn(i: int) -> Turn:
            prompt_text = self.render(messages[:i], tools, thinking, ask=True)
            prompt = self.encode(prompt_text, spans).tokens
            reply = self.encode(self.write_reply(messages[i], prompt_text, tools, thinking), spans)
            stops = [j for j in reply.supervised if reply.tokens[j] in self.tokenizer.stops]
            if not stops:
                raise InputError("the chat template does not end this reply with a stop token")
            end = stops[0] + (messages[i].get("finish_reason") != "length")  # a reply that was cut short did not stop
            if (size := len(prompt) + end - 1) > limit:  # the last token is predicted, but never read
                room = "pack_tokens" if pack_tokens else "the model's context"
                advice = ", or start a run with larger packs" if pack_tokens else ""
                raise InputError(
                    f"the example has at least {size} tokens, more than {room} ({limit}); shorten or remove it{advice}"
                )
            return Turn(prompt + reply.tokens[:end], [len(prompt) + j for j in reply.supervised if j < end])

        replies = [i for i, m in enumerate(messages) if i and m["role"] == "assistant" and m.get("weight") != 0]
        # Every turn repeats those before it, so all of them take quadratic time. Trying the 16th, the 32nd and so on
        # up to the last refuses a chat that is too long before that time is spent.
        for power in range(4, len(replies).bit_length() + 1):
            turn(replies[: 2**power][-1])
        return [turn(i) for i in replies]

    def write_reply(self, message: dict, prompt: str, tools: list[dict], thinking: bool) -> str:
        """The text that the model should write after `prompt`: steps 1, 2, 3 and 5 above."""
        syntax = self.syntax
        question = {"role": "user", "content": STAND_IN}
        tools = tools[:1]  # enough to choose the template
        asked = self.render([question], tools, thinking, ask=True).partition(STAND_IN)[2]
        asked = asked.removesuffix(syntax.begun_thought(asked))
        answered = self.render([question, message], tools, thinking).partition(STAND_IN)[2]
        text = answered[len(os.path.commonprefix([asked, answered])) :]

        # Some templates leave out a part of the message: Llama's the words before a call, and many the thought.
        if syntax is LLAMA and "tool_calls" in message and text.startswith(syntax.call):
            text = message["content"].strip() + text
        if (thought := message.get("reasoning_content")) and syntax.think_end not in text:
            text = f"{syntax.think}\n{thought}\n{syntax.think_end}{text}"

        begun = syntax.begun_thought(prompt)
        if begun.strip() == syntax.think:  # the prompt has opened a thought, which even a reply without one must close
            text = text.removeprefix(syntax.think).removeprefix(begun.removeprefix(syntax.think))
            text = text if syntax.think_end in text else syntax.think_end + text
        else:
            text = text.removeprefix(begun)
        if thought and message.get("finish_reason") == "length" and not (message["content"] or "tool_calls" in message):
            text = re.sub(rf"\s*{re.escape(syntax.think_end)}\s*", "", text)  # it was cut short while thinking
        return text

    def opens_thought(self, prompt: Sequence[Token]) -> bool:
        """Whether the reply starts inside a thought: Qwen3-Thinking's always does, and Gemma 4's after a result."""
        ending = [token for token in prompt[-32:] if isinstance(token, int)]  # enough for the opening, byte by byte
        return self.syntax.begun_thought(self.decode(ending)).strip() == self.syntax.think

    def read(self, tokens: list[int], has_tools: bool, finished: bool = True, prompt: Sequence[Token] = ()) -> Reply:
        """The tokens that were generated after `prompt` -> thoughts, words and calls."""
        text = self.decode([token for token in tokens if token not in self.tokenizer.stops])
        if self.opens_thought(prompt):
            text = self.syntax.think + text
        reply = self.syntax.read(text, has_tools, finished)
        reply.cut = not tokens or tokens[-1] not in self.tokenizer.stops
        return Reply(**map_strings(lambda string: string.replace(BREAK, ""), vars(reply)))

    def call_prefix(self, prompt: list[Token], tools: list[dict]) -> list[int]:
        """A model that has to call a tool is handed the first tokens of a call, and the name if there is no choice."""
        syntax = self.syntax
        closing = syntax.think_end if self.opens_thought(prompt) else ""  # or the call would be part of the thought
        name = syntax.naming % self.escape(tools[0]["function"]["name"]) if len(tools) == 1 else ""
        return self.encode(closing + syntax.call + name, []).targets

    def flatten(self, conversation: Conversation, text_view: bool) -> tuple[list[dict], list[dict], list[list[Token]]]:
        """Messages and tools as templates want them, and the tokens of the spans that are marked in the messages."""
        tools = conversation.tools
        if self.syntax in (COMPACT, GEMMA):
            tools = [describe_references(tool) for tool in tools]
        messages: list[dict] = []
        spans: list[list[Token]] = []
        previous_role = ""
        for original in conversation.messages:
            role = original["role"]
            if role == "assistant":
                original = self.separate(original, tools)
            message = self.escape({key: value for key, value in original.items() if key != "content"})
            message["content"] = ""
            for part in original["content"]:
                transcribed = part["type"] == "audio" and text_view
                if transcribed and part.get("text") is None:
                    raise InputError('a clip has no "text", so there is no text view for the teacher to read')
                # A transcript in a reply stays a span: it bears no loss, as the clip bears none in the audio view.
                if part["type"] == "text" or (transcribed and role != "assistant"):
                    message["content"] += self.escape(part["text"])
                else:
                    message["content"] += f"{SPAN}{len(spans)}{SPAN}"
                    spans.append(list(self.encode_text(part["text"])) if transcribed else self.span(part))
            # Apriel Voice's template asks for speech before calls if a chat has audio. Both views show it the clips,
            # so that they get the same instruction.
            clips = [{"type": "audio"} for part in original["content"] if part["type"] == "audio"]
            if clips and role == "user" and self.takes_audio_parts:
                message["content"] = [{"type": "text", "text": message["content"]}, *clips]
            if self.syntax is COMPACT:
                calls = (call["function"] for call in message.pop("tool_calls", None) or [])
                message["content"] += "".join(write_call(call["name"], call["arguments"]) for call in calls)
                message["role"] = self.result_role if role == "tool" else role
            if role == previous_role == "tool" and message["role"] == "user":  # Mistral's roles have to alternate
                messages[-1]["content"] += "\n" + message["content"]
            else:
                messages.append(message)
            previous_role = role
        if self.syntax is COMPACT and tools:
            system = messages.pop(0)["content"] + "\n\n" if messages and messages[0]["role"] == "system" else ""
            messages.insert(0, {"role": "system", "content": system + self.escape(write_tools(tools))})
            tools = []
        return messages, self.escape(tools), spans

    def separate(self, message: dict, tools: list[dict]) -> dict:
        """Move the thoughts and calls that an assistant message spells out in its text to their own fields."""
        thoughts = [message.get("reasoning_content", "")]
        calls = list(message.get("tool_calls", []))
        names = {tool["function"]["name"] for tool in tools}
        parts = []
        for part in message["content"]:
            if part["type"] == "text":
                text = part["text"]
                for syntax in (COMPACT, self.syntax):  # a corpus may use <think> whatever the backbone does
                    thought, text = syntax.split_thought(text)
                    thoughts.append(thought)
                if self.syntax is not COMPACT and tools and not calls:  # a compact call is text in any case
                    reply = self.syntax.read(text, has_tools=True)
                    if any(call["name"] in names for call in reply.calls):
                        text, calls = reply.content, [parse_call(call, "inline") for call in reply.calls]
                part = part | {"text": text}
            parts.append(part)
        thought = "\n".join(dict.fromkeys(filter(None, thoughts)))  # a copy in both places counts once
        fields = {"reasoning_content": thought, "tool_calls": calls}
        return message | {"content": parts} | {name: value for name, value in fields.items() if value}

    def span(self, part: dict) -> list[Token]:
        if part["type"] == "audio":
            return self.model.slots(part["clip"])
        if part["type"] == "codes":
            raise InputError("codes are for a Voila model; this one needs the sound itself")
        slots, config = self.model.slots(part["picture"]), self.model.config["text_config"]
        return [config["boi_token_id"], *slots, config["eoi_token_id"]]

    def escape(self, value: Any) -> Any:
        return map_strings(lambda text: text.translate(self.escapes), value)

    def render(self, messages: list[dict], tools: Sequence[dict], thinking: bool = False, ask: bool = False) -> str:
        """With `ask`, the text ends by asking for the assistant's reply."""
        # Gemma's template writes a message's words after its calls and their results, and then closes the turn.
        # The words came first, so we hide them from it, and put them back in front of the message's first call.
        words = []  # for each call
        if self.syntax is GEMMA:
            words = ["" if i else m["content"].strip() for m in messages for i in range(len(m.get("tool_calls", [])))]
            messages = [m | {"content": ""} if m.get("tool_calls") else m for m in messages]
        template = self.tool_template if tools else self.template
        options = {"tools": tools or None, "enable_thinking": thinking, "add_generation_prompt": ask}
        try:
            text = template.render(messages=messages, **options, **self.tokenizer.named)
        except (jinja2.TemplateError, TypeError) as error:
            raise InputError(f"the chat template refuses this conversation: {error}") from None
        text, *calls = text.rsplit(GEMMA.call, len(words))
        text += "".join(said + GEMMA.call + call for said, call in zip(words, calls))
        return text.replace(AUDIO, "")  # a clip's place is marked by its span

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

    def decode(self, tokens: list[int]) -> str:
        """The inverse of `encode`: text that only spells a control token gets a BREAK, and so stays text."""
        text = ""
        for is_control, run in groupby(tokens, self.control_ids.__contains__):
            piece = self.tokenizer.decode(list(run))
            text += piece if is_control else self.marks.sub(lambda mark: mark[0][0] + BREAK + mark[0][1:], piece)
        return text


def question(conversation: Conversation) -> tuple[Conversation, dict]:
    """Split a conversation at its last assistant message: what came before, and that message."""
    answers = [i for i, message in enumerate(conversation.messages) if message["role"] == "assistant"]
    if not answers:
        raise InputError(f"{conversation.where}: there is no assistant message to compare with")
    return replace(conversation, messages=conversation.messages[: answers[-1]]), conversation.messages[answers[-1]]


def as_message(reply: Reply) -> dict:
    """Just what the model wrote, as a turn that can be read again or learnt from."""
    content = [{"type": "text", "text": reply.raw}]
    message = {"role": "assistant", "content": content, "finish_reason": "length" if reply.cut else "stop"}
    return message | ({"reasoning_content": reply.thinking} if reply.thinking else {})
