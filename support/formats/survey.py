"""What `python data.py PATH` prints: what a corpus holds, which rows are bad, and how one row reaches the model."""

import sys
from collections import Counter
from itertools import groupby, pairwise

from torch import Tensor
from tqdm import tqdm

from support.formats.audio import RATE
from support.formats.chat import Chat, Slot, Turn
from support.formats.config import InputError, located
from support.formats.conversation import Conversation
from support.formats.corpora import Corpus
from support.formats.tokenizer import Tokenizer

AFTER_RESULTS, NO_CALL = "replies in words to a tool's result", "replies in words to a user, though tools are offered"
# What a corpus with tool calls must also have, and what a model does that has never seen it.
LESSONS = {
    AFTER_RESULTS: "call the tool again after every result. Let some chats go on to a result and a reply.",
    NO_CALL: "take anything for a request. Add chats that call no tool, as `nanovoice declines` does.",
}


def measure(conversation: Conversation) -> Counter:
    """Read everything that a row names, and count it."""
    with located(conversation.where):
        replies = [message for message in conversation.messages if message["role"] == "assistant"]
        clips = conversation.parts("audio")
        answered_in_words = [
            asked["role"]
            for asked, reply in pairwise(conversation.messages)
            if reply["role"] == "assistant" and not reply.get("tool_calls")
        ]
        return Counter(
            {
                "usable rows": 1,
                "rows with no answer (not for training)": not replies,
                "assistant turns": len(replies),
                "tool calls": sum(len(reply.get("tool_calls", [])) for reply in replies),
                AFTER_RESULTS: answered_in_words.count("tool"),
                NO_CALL: answered_in_words.count("user") if conversation.tools else 0,
                "images": len([part["picture"].image for part in conversation.parts("image")]),
                "clips": len(clips),
                "frames of codes": sum(len(part["codes"]) for part in conversation.parts("codes")),
                "clips without text (CE only)": sum(part["text"] is None for part in clips),
                "seconds of audio": sum(len(part["clip"].waveform) for part in clips) / RATE,
            }
        )


def draw(chat: Chat, conversation: Conversation, text_view: bool) -> str:
    """Each training sequence as text, with the tokens that bear loss between ⟦ and ⟧."""
    text = ""
    for turn in chat.turns(conversation, text_view) or [Turn(chat.prompt(conversation, text_view=text_view), [])]:
        kinds = [t.media if isinstance(t, Slot) else i in turn.supervised for i, t in enumerate(turn.tokens)]
        for kind, group in groupby(zip(kinds, turn.tokens), key=lambda pair: pair[0]):
            tokens = [token for _, token in group]
            words = chat.tokenizer.decode([token for token in tokens if isinstance(token, int)])
            text += f"⟦{words}⟧" if kind is True else words or f"[{type(kind).__name__}: {len(tokens)} tokens]"
        text += "\n\n"
    return text


def has_text_view(conversation: Conversation) -> bool:
    return all(part["text"] is not None for part in conversation.parts("audio"))


def print_views(chat: Chat, conversation: Conversation) -> bool:
    """Returns whether any token bears loss."""
    print(f"Audio view, for the student (⟦loss⟧):\n\n{draw(chat, conversation, False)}", end="")
    if has_text_view(conversation):
        print(f"Text view, for the teacher:\n\n{draw(chat, conversation, True)}", end="")
    return bool(chat.turns(conversation))


def print_tokens(tokenizer: Tokenizer, targets: Tensor, ce: Tensor, kl: Tensor, likeliest: dict[str, Tensor]) -> None:
    def spelt(tokens: Tensor) -> list[str]:
        return [repr(tokenizer.decode([token])) for token in tokens.tolist()]

    terms = {"CE": ce, "KL": kl} if "teacher" in likeliest else {"CE": ce}
    columns = {"target": spelt(targets)} | {name: [f"{x:.3f}" for x in row.tolist()] for name, row in terms.items()}
    columns |= {f"{name}'s likeliest": spelt(tokens) for name, tokens in likeliest.items()}
    widths = [2 + max(map(len, [name, *cells])) for name, cells in columns.items()]
    for line in (columns, *zip(*columns.values())):
        print("".join(map(str.ljust, line, widths)).rstrip())


def summarise(corpus: Corpus) -> None:
    totals: Counter = Counter()
    speakers = set()
    for index in tqdm(range(len(corpus)), unit="row", disable=None, leave=False):
        try:
            conversation = corpus[index]
            totals.update(measure(conversation))
            speakers.add(conversation.speaker)
        except InputError as error:
            totals["bad rows"] += 1
            tqdm.write(str(error))
    totals["speakers"] = len(speakers - {None})
    for name, count in (+totals).items():
        print(f"{round(count, 1):>12,} {name}")
    for name, fault in LESSONS.items():
        if totals["tool calls"] and not totals[name]:
            print(f"warning: there are no {name}, so a model trained on this alone will {fault}", file=sys.stderr)
    sys.exit(1 if totals["bad rows"] else 0)
