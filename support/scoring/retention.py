"""How far has training moved the model from its backbone, on text and images (Apriel Voice, 9.3)?

The paper runs benchmarks on both models. We also compare them directly, which needs only prompts (ours): both read
the same reply, and at each of its tokens we take KL(backbone || model), and whether they would pick the same token.

Shapes: N tokens of the replies, D decoder width.
"""

from dataclasses import replace

import torch

from data import Tree
from losses import mixture_loss
from model import SpeechModel
from support.formats.chat import Chat, as_message
from support.formats.config import InputError, located
from support.formats.conversation import Conversation
from support.scoring.questions import Item
from support.scoring.respondents import local
from support.scoring.scoring import Marks


@torch.no_grad()
def divergence(model: SpeechModel, backbone: SpeechModel, conversation: Conversation) -> Marks:
    turns = Chat(model).turns(conversation, text_view=True)
    if not turns or max(len(turn.tokens) for turn in turns) > model.decoder.config.max_position_embeddings:
        raise InputError("there is no reply to read, or the conversation is longer than the model's context")
    view, heads = Tree(turns).view(model), (model.decoder.head, backbone.decoder.head)
    ours, theirs = model(view), backbone(view)  # (N, D)
    our_picks, their_picks = (
        torch.cat([(rows @ head.T).argmax(-1) for rows in hidden.split(256)])
        for hidden, head in zip((ours, theirs), heads)
    )
    ones, softcap = torch.ones(len(ours), device=model.device), model.decoder.config.softcap
    _, _, kl = mixture_loss(ours, heads[0], their_picks, 0 * ones, ones, theirs, heads[1], softcap)
    return {"kl": [float(kl.sum()), len(kl)], "agreement": [int((our_picks == their_picks).sum()), len(kl)]}


def examine(model: SpeechModel, backbone: SpeechModel, max_tokens: int, items: list[Item]) -> list[dict]:
    """A row that ends on the user's turn gets its reply from the backbone."""
    if model.tokenizer.controls != backbone.tokenizer.controls or len(model.decoder.head) != len(backbone.decoder.head):
        raise InputError("the model and the backbone have different vocabularies, so one was not made from the other")
    chats = [item.questions[0] for item in items]
    unanswered = {i: chat for i, chat in enumerate(chats) if chat.messages[-1]["role"] == "user"}
    replies, outcomes = dict(zip(unanswered, local(backbone, max_tokens, False, [*unanswered.values()]))), list[dict]()
    for i, chat in enumerate(chats):
        try:
            if isinstance(reply := replies.get(i), InputError):
                raise reply
            added = [as_message(reply)] if reply else []
            with located(chat.where):
                outcomes.append({"marks": divergence(model, backbone, replace(chat, messages=chat.messages + added))})
        except InputError as error:
            outcomes.append({"error": str(error)})
    return outcomes
