"""Add to an agent's chats what is none of its business, so that it learns to call no tool for that.

An agent that has heard only requests takes any sound for one. These chats are everyday sentences, requests for other
things, and noise, each with the agent's own tools.
"""

import random
from pathlib import Path

from examples import everyday, home, steps, wordings
from examples.grammar import say
from model import load
from support.formats.config import InputError, cli
from support.formats.corpora import open_corpus
from support.formats.released import SMALL_DECODER
from support.formats.tables import write_rows

NOISE = 0.08  # of the chats


def main(chats: Path, out: Path, /, count: int = 1000, reply: str = wordings.CANT) -> None:
    """Write text chats in which an agent declines, for synth.py to voice.

    Args:
        chats: The agent's own chats, whose tools the new ones offer too.
        out: A .jsonl file. Clips of noise go in the folder `noise` beside it.
        count: How many chats.
        reply: What the agent says to speech. To noise, it says that it did not catch that.
    """
    if count < 1 or out.resolve() == chats.resolve():
        raise InputError("--count must be 1 or more, and OUT another file than CHATS")
    corpus, rng = open_corpus(chats, "train"), random.Random(0)
    words = everyday.common_words(load(SMALL_DECODER), wordings.WORDS)
    made = steps.noises(out.parent, int(NOISE * count), home.NOT_HEARD)
    made += [[wordings.outside(words, rng)[0], say("assistant", reply)] for _ in range(count - len(made))]
    write_rows(out, ({"messages": messages, "tools": corpus[rng.randrange(len(corpus))].tools} for messages in made))


if __name__ == "__main__":
    cli(main)
