"""What `python data.py PATH` prints: what a corpus holds, which rows are bad, and how one row reaches the model."""

import sys
from collections import Counter
from itertools import groupby
from pathlib import Path

from tqdm import tqdm

import store
from audio import RATE
from chat import Chat, Turn
from config import InputError, located
from conversation import Conversation
from corpora import open_corpus
from model import Slot
from parts import Parts, assemble


def measure(conversation: Conversation) -> Counter:
    """Read everything that a row names, and count it."""
    with located(conversation.where):
        replies = [message for message in conversation.messages if message["role"] == "assistant"]
        clips = conversation.parts("audio")
        return Counter(
            {
                "usable rows": 1,
                "rows with no answer (not for training)": not replies,
                "assistant turns": len(replies),
                "tool calls": sum(len(reply.get("tool_calls", [])) for reply in replies),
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


def main(path: Path, /, show: int | None = None, model: str | None = None) -> None:
    """Say what a corpus holds, and list its bad rows. The exit status is 0 if every row is usable.

    Args:
        path: A corpus: a file or a folder.
        show: Print only this example (from 1), in both views, with its loss mask.
        model: The saved model whose chat template --show uses. By default, the quickstart's parts.
    """
    corpus = open_corpus(path)
    if show is not None:
        if not 1 <= show <= len(corpus):
            raise InputError(f"--show must be from 1 to {len(corpus)}")
        parts = Parts(model) if model else Parts(None, store.SMALL_ENCODER, store.SMALL_DECODER)
        chat, conversation = Chat(assemble(parts, seed=0).skeleton()), corpus[show - 1]
        with located(conversation.where):
            print(f"Audio view, for the student (⟦loss⟧):\n\n{draw(chat, conversation, False)}", end="")
            if all(part["text"] is not None for part in conversation.parts("audio")):
                print(f"Text view, for the teacher:\n\n{draw(chat, conversation, True)}", end="")
        return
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
    sys.exit(1 if totals["bad rows"] else 0)
