"""Get replies from a model: read the prompt in one pass, then add one token at a time.

A `Context` remembers which tokens its KV cache holds. Give it any sequence and it computes only what is new,
so one function serves for the prefill, for each decoding step, and for the next turn of a conversation.

Shapes: B sequences, V vocabulary.
"""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

import audio
import store
from attention import KVCache
from audio import Clip
from chat import Chat
from config import InputError, cli, located
from conversation import TRANSCRIBE, Conversation
from model import SpeechModel, Token
from tool_calls import Reply


@dataclass
class Context:
    tokens: list[Token] = field(default_factory=list)
    cache: KVCache = field(default_factory=KVCache)

    def copy(self) -> "Context":
        return Context(list(self.tokens), self.cache.copy())


def common_length(a: list[Token], b: list[Token]) -> int:
    if b[: len(a)] == a:
        return len(a)
    return next((i for i, (x, y) in enumerate(zip(a, b)) if x != y), len(b))


@torch.inference_mode()
def next_logits(model: SpeechModel, contexts: list[Context], sequences: list[list[Token]]) -> Tensor:
    """(B, V): bring each context up to its sequence, and predict the token after it."""
    additions = []
    for context, sequence in zip(contexts, sequences):
        kept = min(common_length(context.tokens, sequence), len(sequence) - 1)
        context.cache.crop(kept)
        del context.tokens[kept:]
        additions.append(sequence[kept:])
    logits = F.linear(model.extend([context.cache for context in contexts], additions), model.decoder.head).float()
    for context, addition in zip(contexts, additions):
        context.tokens += addition
    softcap = model.decoder.config.softcap
    return softcap * torch.tanh(logits / softcap) if softcap else logits


def sample(logits: Tensor, temperature: float) -> list[int]:
    if temperature == 0:
        return logits.argmax(-1).tolist()
    return torch.multinomial((logits / temperature).softmax(-1), 1)[:, 0].tolist()


@torch.inference_mode()
def complete(
    model: SpeechModel, prompts: list[list[Token]], max_tokens: int, temperature: float, shared: Context
) -> list[list[int]]:
    """Decode a batch. What its prompts have in common is computed once, in `shared`, and kept for the next batch."""
    prefix = prompts[0][: min(common_length(prompts[0], prompt) for prompt in prompts)]
    if prefix:
        next_logits(model, [shared], [prefix])
    replies: list[list[int]] = [[] for _ in prompts]
    running = {i: shared.copy() for i in range(len(prompts))}
    while running:
        logits = next_logits(model, list(running.values()), [prompts[i] + replies[i] for i in running])
        for i, token in zip(list(running), sample(logits, temperature)):
            replies[i].append(token)
            room = model.decoder.config.max_position_embeddings - len(prompts[i])
            if token in model.tokenizer.stops or len(replies[i]) >= min(max_tokens, room):
                del running[i]
    return replies


def generate(
    model: SpeechModel,
    conversations: Iterable[Conversation],
    max_tokens: int = 256,
    temperature: float = 0.0,
    thinking: bool = False,
    text_view: bool = False,
    batch_size: int = 64,
) -> Iterator[Reply]:
    """The assistant's next message in each conversation, in order."""
    chat, shared, remaining = Chat(model), Context(), iter(conversations)
    limit = model.decoder.config.max_position_embeddings
    while batch := list(islice(remaining, batch_size)):
        prompts = []
        for conversation in batch:
            with located(conversation.where):
                prompts.append(chat.prompt(conversation, thinking, text_view))
                if len(prompts[-1]) >= limit:
                    raise InputError(f"the prompt has {len(prompts[-1])} tokens, and the model takes {limit}")
        for conversation, tokens in zip(batch, complete(model, prompts, max_tokens, temperature, shared)):
            yield chat.read(tokens, bool(conversation.tools))


def main(
    model: str,
    clip: Path | None = None,
    /,
    prompt: str = "",
    transcribe: bool = False,
    thinking: bool = False,
    temperature: float = 0.0,
    max_tokens: int = 256,
) -> None:
    """Print a model's reply to a clip, to text, or to both. A tool call is printed as one line of JSON.

    Args:
        model: A saved model's folder, or a Hugging Face name.
        clip: A sound file.
        prompt: Text that comes before the clip.
        transcribe: Ask for the clip's words, in place of an answer.
        thinking: Let a model that can think do so first.
        temperature: 0 always takes the likeliest token.
        max_tokens: The longest reply.
    """
    if not (clip or prompt) or temperature < 0 or max_tokens < 1:
        raise InputError("give a clip or a --prompt, a --temperature of 0 or more, and a --max-tokens of 1 or more")
    transcribe = transcribe or prompt.strip() == TRANSCRIBE.strip()
    parts: list[dict] = [{"type": "text", "text": TRANSCRIBE if transcribe else prompt}]
    if clip:
        parts.append({"type": "audio", "clip": Clip(audio.read(clip))})
    loaded = store.load(model)
    tools = loaded.config.get("tools", []) if not transcribe else []
    asked = Conversation([{"role": "user", "content": parts}], tools)
    [reply] = generate(loaded, [asked], max_tokens, temperature, thinking)
    lines = [reply.content, *(json.dumps(call, ensure_ascii=False) for call in reply.calls)]
    print("\n".join(filter(None, lines)) or reply.raw)


if __name__ == "__main__":
    cli(main)
