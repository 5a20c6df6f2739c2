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
from support.scoring.backends import local
from support.scoring.questions import Item
from support.scoring.scoring import Marks


def likeliest(hidden: torch.Tensor, head: torch.Tensor) -> torch.Tensor:
    """(N, D) -> (N,), a few rows at a time, since all the logits at once may not fit."""
    return torch.cat([(rows @ head.T).argmax(-1) for rows in hidden.split(256)])


@torch.no_grad()
def divergence(model: SpeechModel, backbone: SpeechModel, conversation: Conversation) -> Marks:
    turns = Chat(model).turns(conversation, text_view=True)
    context = model.decoder.config.max_position_embeddings
    if not turns or max(len(turn.tokens) for turn in turns) > context:
        raise InputError("there is no reply to read, or the chat exceeds the model's context")
    view = Tree(turns).view(model)
    ours, theirs = model(view), backbone(view)  # (N, D)
    our_head, their_head = model.decoder.head, backbone.decoder.head
    our_picks, their_picks = likeliest(ours, our_head), likeliest(theirs, their_head)  # (N,)
    ones, softcap = torch.ones(len(ours), device=model.device), model.decoder.config.softcap
    _, _, kl = mixture_loss(ours, our_head, our_picks, 0 * ones, ones, theirs, their_head, softcap)
    agreeing = int((our_picks == their_picks).sum())
    return {"kl": [float(kl.sum()), len(kl)], "agreement": [agreeing, len(kl)]}


def mark(model: SpeechModel, backbone: SpeechModel, max_tokens: int, items: list[Item]) -> None:
    """A row that ends on the user's turn gets its reply from the backbone."""
    same_size = len(model.decoder.head) == len(backbone.decoder.head)
    if not same_size or model.tokenizer.controls != backbone.tokenizer.controls:
        raise InputError("the model and the backbone have different vocabularies")
    readable = [item for item in items if not item.error]
    chats = [item.questions[0] for item in readable]
    unanswered = [chat for chat in chats if chat.messages[-1]["role"] == "user"]
    replies = iter(local(backbone, max_tokens, False, unanswered))
    for item, chat in zip(readable, chats):
        with item.recording_errors():
            if chat.messages[-1]["role"] == "user":
                if isinstance(reply := next(replies), InputError):
                    raise reply
                chat = replace(chat, messages=[*chat.messages, as_message(reply)])
            with located(chat.where):
                item.marks = divergence(model, backbone, chat)
