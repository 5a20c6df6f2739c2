"""Get replies from a model: read the prompt in one pass, then add one token at a time.

A `Context` remembers which tokens its KV cache holds. Give it any sequence and it computes only what is new,
so one function serves for the prefill, for each decoding step, and for the next turn of a conversation. That is the
plain way, and the server's. A batch that starts together takes its steps faster in lockstep.py.

Shapes: B sequences, V vocabulary.
"""

if __name__ == "__main__":
    import flags

    flags.check("generate")

import itertools
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

import audio
import store
from attention import KVCache
from audio import Clip
from chat import Chat
from config import InputError, cli, located
from conversation import TRANSCRIBE, Conversation
from fuse import fuse
from lockstep import Lockstep
from model import SpeechModel, Token
from tool_calls import Reply

PREFILL_TOKENS = {"cpu": 1024, "cuda": 32_768}  # in one pass: enough to fill a GPU, or to stay in a CPU's cache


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
def advance(model: SpeechModel, contexts: list[Context], sequences: list[list[Token]]) -> Tensor:
    """Bring each context up to its sequence, and return the last token's hidden row."""
    additions = []
    for context, sequence in zip(contexts, sequences):
        kept = min(common_length(context.tokens, sequence), len(sequence) - 1)
        context.cache.crop(kept)
        del context.tokens[kept:]
        additions.append(sequence[kept:])
    hidden = model.extend([context.cache for context in contexts], additions)
    for context, addition in zip(contexts, additions):
        context.tokens += addition
    return hidden


@torch.inference_mode()
def next_logits(model: SpeechModel, contexts: list[Context], sequences: list[list[Token]]) -> Tensor:
    """(B, V), for the token after each sequence."""
    return model.decoder.logits(advance(model, contexts, sequences))


def sample(logits: Tensor, temperature: float) -> list[int]:
    if temperature == 0:
        return logits.argmax(-1).tolist()
    return torch.multinomial((logits / temperature).softmax(-1), 1)[:, 0].tolist()


@torch.inference_mode()
def prefill(model: SpeechModel, prompts: list[list[Token]], shared: Context) -> tuple[Tensor, list[KVCache]]:
    """What the prompts have in common is computed once, in `shared`, and kept for the next batch."""
    prefix = prompts[0][: min(common_length(prompts[0][:-1], prompt) for prompt in prompts)]
    if len(prompts) > 1 and prefix:
        advance(model, [shared], [prefix])
    contexts = [shared.copy() for _ in prompts] if len(prompts) > 1 else [shared]
    at_once = max(1, PREFILL_TOKENS[model.device.type] // (max(map(len, prompts)) - len(prefix)))
    groups = [slice(start, start + at_once) for start in range(0, len(prompts), at_once)]
    logits = torch.cat([next_logits(model, contexts[group], prompts[group]) for group in groups])
    return logits, [context.cache for context in contexts]


@torch.inference_mode()
def decode(
    model: SpeechModel, prompts: list[list[Token]], max_tokens: int, temperature: float, shared: Context
) -> Iterator[dict[int, int]]:
    """For each step, the new token of every reply that has not ended, by its prompt's number."""
    logits, caches = prefill(model, prompts, shared)
    limits = [min(max_tokens, model.decoder.config.max_position_embeddings - len(prompt)) for prompt in prompts]
    batch, running = Lockstep(model.decoder, caches), list(range(len(prompts)))
    del caches
    for count in itertools.count(1):
        new = dict(zip(running, sample(logits, temperature)))
        yield new
        running = [i for i, token in new.items() if token not in model.tokenizer.stops and count < limits[i]]
        if not running:
            return
        logits = batch.step({i: new[i] for i in running})


def complete(
    model: SpeechModel, prompts: list[list[Token]], max_tokens: int, temperature: float, shared: Context
) -> list[list[int]]:
    steps = list(decode(model, prompts, max_tokens, temperature, shared))
    return [[step[i] for step in steps if i in step] for i in range(len(prompts))]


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
    while batch := list(itertools.islice(remaining, batch_size)):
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
    int8: bool = False,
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
        int8: Round the decoder's weights to 8 bits, which a CPU decodes faster.
    """
    if not (clip or prompt) or temperature < 0 or max_tokens < 1:
        raise InputError("give a clip or a --prompt, a --temperature of 0 or more, and a --max-tokens of 1 or more")
    transcribe = transcribe or prompt.strip() == TRANSCRIBE.strip()
    parts: list[dict] = [{"type": "text", "text": TRANSCRIBE if transcribe else prompt}]
    if clip:
        parts.append({"type": "audio", "clip": Clip(audio.read(clip))})
    loaded = fuse(store.load(model), int8)
    tools = loaded.config.get("tools", []) if not transcribe else []
    asked = Conversation([{"role": "user", "content": parts}], tools)
    [reply] = generate(loaded, [asked], max_tokens, temperature, thinking)
    lines = [reply.content, *(json.dumps(call, ensure_ascii=False) for call in reply.calls)]
    print("\n".join(filter(None, lines)) or reply.raw)


if __name__ == "__main__":
    cli(main)
