"""Text about anything at all, with no download: the commonest words of English, in the patterns of everyday sentences.

The sentences are mostly nonsense, such as "Where is the purple of Egypt?" A projector hears one word at a time, so it
does not mind, and every word is read equally often. In real text, the 3,000th word comes once in two hours.
"""

import random
import re
from collections.abc import Iterator

import torch

from data import Tree
from examples.grammar import expand, sentence
from model import SpeechModel
from support.formats.chat import Turn
from support.formats.tokenizer import Tokenizer

THE = "[the|the|the|a|a|an|my|your|his|her|our|their|its|this|that|these|some|any|no|every|one|two|three]"
OF = "[of|of|in|in|on|at|to|for|with|from|by|about|into|after|before|over|under|as|than|like]"
IS = "[is|is|was|are|were|has|have|had|will|can|would|could|should|is not|does not|don't|can't|didn't|must be]"
WE = "[I|you|he|she|it|we|they|I'm|you're|it's|that's|there is|there are|I've|we'll]"
AND = "[and|and|or|but|so|if|when|because|that|then]"
# A * is any word.
STATEMENTS = [
    f"{THE} * * {IS} * {OF} * * {AND} * *",
    f"{WE} * {THE} * * {OF} * * *",
    f"{WE} {IS} * * {AND} * * {OF} * *",
    f"{THE} * {OF} * * *, * {AND} {THE} * *",
    f"{OF} * * {WE} * * * {OF} {THE} *",
]
QUESTIONS = [
    f"[what is|what's|what was|what are|who is|who was|where is|which is|when was] [the|the|a] * {OF} [|the|a] *",
    "[what|which] * [is|are|do|does|has|did] [the|a|] * [|*]",
    "how [many|many|much] * [are|are there|is|do|does] [in|] [a|the] * [|have]",
    f"[who|what] * [the|a|] * [|{OF} *]",
    "[how|why|where|when|what] [do|does|did|is|are|can] [you|we|I|a|the|people|] * [|*]",
    "[what is|what are|what's|who is|where is|tell me about|explain|describe|what do you know about] [|the|a] *",
    f"[can you|could you|do you|is there a|is the|are] * [|{OF}] * [|*]",
]


@torch.no_grad()
def common_words(backbone: SpeechModel, count: int) -> list[str]:
    """A tokenizer numbers its tokens from the commonest down. These are the first that are whole words."""
    tokenizer, words = backbone.tokenizer, list[str]()
    opening = tokenizer.encode("He said that the")
    for start in range(0, len(backbone.decoder.head), 1024):
        texts = {token: tokenizer.decode([token]) for token in range(start, start + 1024)}
        tokens = [token for token, text in texts.items() if re.fullmatch(" [A-Za-z][a-z]{2,}", text)]
        tokens = [token for token in tokens if texts[token] == " " + usual_case(texts[token], tokenizer)]
        # After a mere piece such as " prov", the backbone expects more letters.
        tree = Tree([Turn([*opening, token, 0], [len(opening) + 1]) for token in tokens])
        following = backbone.decoder.logits(backbone(tree.view(backbone))).argmax(-1).tolist()
        for token, after in zip(tokens, following):
            if not tokenizer.decode([after]).isalpha():
                words.append(texts[token].strip())
        if len(words) >= count:
            break
    return words[:count]


def usual_case(text: str, tokenizer: Tokenizer) -> str:
    """ "I SAW ENGLAND" -> "I saw England": each word as it has the fewest tokens, or else the commoner ones."""

    def rarity(word: str) -> tuple[int, list[int]]:
        tokens = tokenizer.encode(" " + word)
        return len(tokens), tokens

    return " ".join(min(word.lower(), word.capitalize(), key=rarity) for word in text.split())


def shuffled_for_ever(words: list[str], rng: random.Random) -> Iterator[str]:
    while True:
        yield from rng.sample(words, len(words))


def sentences(grammars: list[str], words: list[str], count: int, seed: str = "") -> list[str]:
    rng = random.Random(f"everyday {seed}")
    stream = shuffled_for_ever(words, rng)
    drawn = (expand(rng.choice(grammars), rng) for _ in range(count))
    return [sentence(re.sub(r"\*", lambda _: next(stream), text)) for text in drawn]
