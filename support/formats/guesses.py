"""What a reply's tokens tell without the model: which are likely to come next, and whether it is stuck in a loop.

Much of a reply is known in advance. A call's syntax and its parameters' names are fixed once the tool is chosen, and a
reply often copies words from its prompt. Both are found in one way: look for the reply's last few tokens in a known
text, and guess what follows them there (prompt lookup decoding). The model checks every guess, so a wrong one costs
only a little time.
"""

import functools
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby, pairwise, takewhile

from support.formats.chat import Chat, Slot, Token
from support.formats.config import InputError
from support.formats.conversation import Conversation, parse_call
from support.formats.tokenizer import Tokenizer

LONGEST_MATCH = 4  # tokens
SHORTEST_COPY = 3  # a shorter match is often chance, and on a CPU a wrong guess costs half a step
SHORT_VALUE = 3  # tokens
MAX_TOOLS = 32  # each is written out through the chat template, while other replies wait
BLANK = "7"  # stands for a value in a sample call. A name that has one only loses a guess.

LOOP_COPIES = 4
LOOP_TOKENS = 96
LOOP_TOKENS_WITHOUT_LETTERS = 512  # a long number, a row of zeros or a table's rule repeats with good reason


def call_phrases(chat: Chat, tool: dict) -> list[list[int]]:
    """The tokens of a call to the tool, as the model's template writes it, cut apart where the values go."""
    function = tool["function"]
    fields = (function.get("parameters") or {}).get("properties")
    arguments = {}
    for name, schema in fields.items() if isinstance(fields, dict) else ():
        is_text = isinstance(schema, dict) and schema.get("type") == "string"
        arguments[name] = BLANK if is_text else int(BLANK)
    call = parse_call({"name": function["name"], "arguments": arguments}, "sample")
    messages: list[dict] = [{"role": "user", "content": []}, {"role": "assistant", "content": [], "tool_calls": [call]}]
    [turn] = chat.turns(Conversation(messages, [tool]))
    runs = groupby(turn.targets, lambda token: BLANK in chat.decode([token]))
    return [list(run) for is_value, run in runs if not is_value]


def matches(text: list, ending: list) -> list[tuple[int, int]]:
    """For each place in `text` that follows the ending's last token: how much of the ending matches, and the place."""
    found = []
    for place in [i for i, token in enumerate(text[:-1], 1) if token == ending[-1]]:
        length = 1
        while length < min(len(ending), place) and text[place - length - 1] == ending[-length - 1]:
            length += 1
        found.append((length, place))
    return found


@dataclass
class Guesser:
    chat: Chat
    prompt: list[Token]
    tools: list[dict]

    @functools.cached_property
    def calls(self) -> list[list[list]]:
        """For each tool, the fixed phrases of its call. The first follows the prompt, as a reply may open with it."""
        calls: list[list[list]] = []
        for tool in self.tools[:MAX_TOOLS]:
            with suppress(InputError):  # a template that cannot write the call leaves nothing to guess
                opening, *rest = call_phrases(self.chat, tool)
                calls.append([[*self.prompt[-LONGEST_MATCH:], *opening], *rest])
        return calls

    def guess(self, reply: list[int]) -> list[int]:
        """The likely next tokens, or none. The longest match wins, and a call's syntax wins a tie."""
        sequence: list = [*self.prompt, *reply]
        ending = sequence[-LONGEST_MATCH:]
        copied, place = max(matches(sequence, ending), default=(0, 0))  # of equal matches, the latest
        phrases = [phrase for call in self.calls for phrase in call]
        options = [(length, phrase[at:]) for phrase in phrases for length, at in matches(phrase, ending)]
        fixed = max((length for length, _ in options), default=0)
        if copied >= SHORTEST_COPY and copied > fixed:
            following = sequence[place : place + 2 * copied]  # a longer match earns a longer guess
        elif fixed <= 1 and (closing := self.after_value(reply)):
            following = closing
        else:  # only as far as all the tools that match agree
            following = list(os.path.commonprefix([rest for length, rest in options if length == fixed]))
        return list(takewhile(lambda token: not isinstance(token, Slot), following))

    def after_value(self, reply: list[int]) -> list:
        """Most values are short. So a few tokens into one, guess that it has ended."""
        for written in range(1, SHORT_VALUE + 1):
            for call in self.calls:
                for before, after in pairwise(call):
                    ending = before[-LONGEST_MATCH:]
                    if reply[:-written][-len(ending) :] == ending:
                        return after[1:] if reply[-1] == after[0] else after
        return []


def run_length(tokens: list[int], period: int) -> int:
    """How many of the last tokens are copies of one stretch of `period` tokens."""
    start = len(tokens) - period
    while start > 0 and tokens[start - 1] == tokens[start - 1 + period]:
        start -= 1
    return len(tokens) - start


def loops(tokenizer: Tokenizer, prompt: list[Token], reply: list[int]) -> bool:
    """Whether the reply ends in a long run of exact copies of one stretch. A list's items differ, so it is no loop."""
    for period in range(1, len(reply) // LOOP_COPIES + 1):
        length = run_length(reply, period)
        if length >= max(LOOP_TOKENS, LOOP_COPIES * period):
            has_letters = any(character.isalpha() for character in tokenizer.decode(reply[-period:]))
            if not has_letters and length < LOOP_TOKENS_WITHOUT_LETTERS:
                return False
            run = reply[-length + period :]  # less its first copy, which may be tokenised in another way
            return as_string(run) not in as_string(prompt)  # a quotation is no loop
    return False


def as_string(tokens: Sequence[Token]) -> str:
    """A character for each token, because Python searches a string in linear time."""
    return "".join(chr(token + 1) if isinstance(token, int) else "\0" for token in tokens)
