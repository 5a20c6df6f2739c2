"""Tasks -> predictions -> scores (Apriel Voice, 8).

A row of data is a conversation. The model gets everything before its last assistant message, and its own reply is
compared with that message.
"""

import json as jsonlib
import re
from collections.abc import Iterable
from itertools import tee
from pathlib import Path
from typing import Literal

import jiwer
import torch
from tqdm import tqdm
from whisper_normalizer.english import EnglishTextNormalizer

import spoken
import store
from chat import Chat, question
from config import InputError, cli
from conversation import Conversation
from corpora import open_corpus
from data import make_example, make_pack
from generate import generate
from losses import mixture_loss
from model import SpeechModel
from teacher import read
from tool_calls import Reply


def words(text: str) -> str:
    """The words as spoken: numbers spelled out, and no case or punctuation."""
    return " ".join(re.sub(r"[^\w\s]", " ", re.sub("['’]", "", spoken.spell(text).casefold())).split())


def score_asr(pairs: list[tuple[Reply, dict]]) -> dict[str, float]:
    heard = [reply.content for reply, _ in pairs]
    said = ["".join(part["text"] for part in answer["content"]) for _, answer in pairs]
    normalise = EnglishTextNormalizer()  # Whisper's: it merges "one five" into "15", so it is reported apart
    return {
        "wer": jiwer.wer([*map(words, said)], [*map(words, heard)]),
        "wer_normalised": jiwer.wer([*map(normalise, said)], [*map(normalise, heard)]),
        "exact": sum(words(a) == words(b) for a, b in zip(said, heard)) / len(pairs),
    }


def score_tools(pairs: list[tuple[Reply, dict]]) -> dict[str, float]:
    """Right means the same calls in any order, with exactly the same arguments; or no call where none is due."""

    def canonical(calls: Iterable[dict]) -> list[str]:
        return sorted(jsonlib.dumps(call, sort_keys=True) for call in calls)

    wanted = [[call["function"] for call in answer.get("tool_calls", [])] for _, answer in pairs]
    return {"accuracy": sum(canonical(r.calls) == canonical(w) for (r, _), w in zip(pairs, wanted)) / len(pairs)}


def first_call(conversation: Conversation) -> Conversation:
    """Cut a conversation after its first tool call, if it has one: what follows is the reply to the result."""
    calls = [i for i, message in enumerate(conversation.messages) if message.get("tool_calls")]
    conversation.messages = conversation.messages[: calls[0] + 1] if calls else conversation.messages
    return conversation


def evaluate(task: str, model: SpeechModel, conversations: Iterable[Conversation]) -> dict[str, float]:
    asked, expected = tee(map(question, map(first_call, conversations) if task == "tools" else conversations))
    replies = generate(model, (conversation for conversation, _ in asked), max_tokens=256)
    pairs = [(reply, answer) for reply, (_, answer) in zip(replies, expected)]
    if not pairs:
        raise InputError("there are no examples to score")
    return {"examples": len(pairs)} | {"asr": score_asr, "tools": score_tools}[task](pairs)


@torch.no_grad()
def drift(model: SpeechModel, backbone: SpeechModel, conversations: Iterable[Conversation]) -> float:
    """KL(backbone || model) for each token of the replies in text conversations, in nats."""
    chat, kls = Chat(model), []
    for conversation in conversations:
        pack = make_pack([make_example(chat, conversation, distilled=True)])
        ours, theirs = read(model, pack.text_view), read(backbone, pack.text_view)
        ones, targets, softcap = (
            ours.new_ones(len(ours)).float(),
            model.tensor(pack.targets),
            model.decoder.config.softcap,
        )
        kls.append(
            mixture_loss(ours, model.decoder.head, targets, 0 * ones, ones, theirs, backbone.decoder.head, softcap)[2]
        )
    return float(torch.cat(kls).mean())


def main(task: Literal["asr", "tools"], model: str, data: Path, /, json: Path | None = None) -> None:
    """Score a model on a corpus. Scores are fractions.

    Args:
        task: asr gives wer, wer_normalised and exact; tools gives accuracy.
        model: A saved model's folder.
        data: A corpus, in any format that data.py reads.
        json: Also write the scores to this file.
    """
    corpus = open_corpus(data)
    rows = (corpus[i] for i in tqdm(range(len(corpus)), unit="row", disable=None, leave=False))
    scores = jsonlib.dumps(evaluate(task, store.load(model), rows), indent=1)
    print(scores)
    if json:
        json.write_text(scores)


if __name__ == "__main__":
    cli(main)
