"""Get replies from a model: read the prompt, then add one token at a time.

The same loop comes three times, each faster than the last:

    plain_decode    runs the whole sequence again for every token
    advance         keeps each sequence's keys and values, and computes only what is new
    Batch.step      also checks guessed tokens, or lays the caches side by side to attend once

`decode` and the server's engine both call `Batch.step` until their replies end.

Shapes: B sequences, T tokens, D width, V vocabulary, G key and value heads, R query heads for
each, K cache columns, E channels in a head.
"""

import itertools
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model import Attention, Causal, Decoder, SpeechModel, load
from support.formats.audio import Clip, read
from support.formats.chat import Chat, Token
from support.formats.config import InputError, cli, located
from support.formats.conversation import TRANSCRIBE, Conversation
from support.formats.guesses import Guesser, loops
from support.formats.silero import has_speech
from support.formats.tool_calls import Reply
from support.layers.attention import Attend, AttentionSpec, KVCache
from support.layers.basic import rotate
from support.layers.fuse import FastLinear, FusedMLP, fp32_on_x86, fuse_norms
from support.layers.hardware import record_graph, to_device


def sample(logits: Tensor, temperature: float) -> list[int]:
    """(B, V) -> a token for each row. At temperature 0, the likeliest."""
    if temperature == 0:
        return logits.argmax(-1).tolist()
    probabilities = (logits / temperature).softmax(-1)
    return torch.multinomial(probabilities, 1)[:, 0].tolist()


@torch.inference_mode()
def plain_decode(
    model: SpeechModel, prompt: list[Token], max_tokens: int, temperature: float = 0.0
) -> list[int]:
    """A reply's tokens, with no cache. The tests hold the faster loops to this one."""
    reply: list[int] = []
    for _ in range(max_tokens):
        inputs = to_device(model.inputs([*prompt, *reply]), model.device)
        positions = torch.arange(len(inputs.ids), device=model.device)
        hidden = model.decoder(model.embed(inputs), Causal(positions))  # (T, D)
        reply += sample(model.decoder.logits(hidden[-1:]), temperature)
        if reply[-1] in model.tokenizer.stops:
            break
    return reply


# With a KV cache. A token's keys and values never change, so they are computed once and kept.


@dataclass(eq=False)
class Context:
    """A KV cache, and the tokens that it holds."""

    tokens: list[Token] = field(default_factory=list)
    cache: KVCache = field(default_factory=KVCache)

    def copy(self) -> "Context":
        return Context(list(self.tokens), self.cache.copy())

    def rewind(self, sequence: list[Token], rerun: int) -> list[Token]:
        """Keep what the sequence starts with, less its last `rerun` tokens. Returns the rest."""
        kept = min(common_length(self.tokens, sequence), len(sequence) - rerun)
        self.cache.crop(kept)
        del self.tokens[kept:]
        return sequence[kept:]


def common_length(a: Sequence[Token], b: Sequence[Token]) -> int:
    """The length of the longest common prefix."""
    if b[: len(a)] == a:  # the usual case, and far quicker than the loop
        return len(a)
    return next((i for i, (x, y) in enumerate(zip(a, b)) if x != y), len(b))


@torch.inference_mode()
def advance(model: SpeechModel, contexts: list[Context], sequences: list[list[Token]]) -> Tensor:
    """Bring each context up to its sequence, and return the last tokens' hidden rows, (B, D).

    This one function is the prefill, each decoding step, and the next turn of a conversation.
    """
    # The last token always runs, because its hidden row is not in the cache.
    additions = [context.rewind(sequence, 1) for context, sequence in zip(contexts, sequences)]
    hidden = model.extend([context.cache for context in contexts], additions)
    for context, addition in zip(contexts, additions):
        context.tokens += addition
    return hidden


@torch.inference_mode()
def next_logits(
    model: SpeechModel, contexts: list[Context], sequences: list[list[Token]]
) -> Tensor:
    """(B, V), for the token after each sequence."""
    return model.decoder.logits(advance(model, contexts, sequences))


# In a batch.

PREFILL_TOKENS = {"cpu": 1024, "cuda": 32_768}  # a pass stays in a CPU's cache, or fills a GPU
SPARE_COLUMNS = 128  # steps, after which a batch's caches are laid out again
STILL_RUNNING = 0.6  # of a batch. With fewer, dropping the finished rows is worth a new layout.
GUESSED_TOKENS = 16  # in one step. With more rows, arithmetic sets the time and nothing is saved.


class Lockstep:
    """A layout for sequences that each gain one token a step. Their caches become rows of one:

        a a a a _ _ _ _ _ x        _ is not written yet, and is masked
        b b b b b b b _ _ x        x takes what a row writes while its sequence sits a step out

    No shape changes between steps. So a GPU records a step's hundreds of kernels once, as a CUDA
    graph, and replays them without waiting for Python.
    """

    def __init__(self, decoder: Decoder, caches: list[KVCache]) -> None:
        self.decoder, self.caches = decoder, caches
        self.device = decoder.norm.weight.device
        self.replays = self.device.type == "cuda" and not decoder.config.experts
        self.capacity = self.columns = self.capacity_for(caches)
        self.size = len(caches) * self.capacity  # in tokens
        self.layers: list[Tensor] = []  # keys and values, each (2, B, G, K, E)
        for layer in range(len(decoder.layers)):  # each old layer is freed once it is copied
            old = caches[0].layers[layer]
            _, G, _, E = old.shape
            self.layers.append(old.new_zeros(2, len(caches), G, self.capacity, E))
            for row, cache in enumerate(caches):
                cache.move(layer, self.layers[layer][:, row, :, :-1])
        self.rows = {cache: cache.layers[0] for cache in caches}
        # What changes between steps lives on the device, where a graph can read it.
        self.inputs = torch.zeros(2, len(caches), dtype=torch.long, device=self.device)
        self.tokens, self.positions = self.inputs  # each (B,)
        self.graph: torch.cuda.CUDAGraph | None = None

    @staticmethod
    def capacity_for(caches: list[KVCache]) -> int:
        longest = max(cache.length for cache in caches)
        return longest + SPARE_COLUMNS + -longest % 8  # a GPU likes eights

    def suits(self, caches: list[KVCache]) -> bool:
        """Whether these caches are all here with a column to spare, and are most of the rows."""
        here = all(cache in self.rows and self.rows[cache] is cache.layers[0] for cache in caches)
        spare = all(cache.length < self.capacity - 1 for cache in caches)
        return here and spare and (self.replays or len(caches) > STILL_RUNNING * len(self.caches))

    def release(self) -> None:
        """Give each cache its own memory again."""
        self.rows.clear()
        self.layers.clear()
        for layer in range(len(self.decoder.layers)):
            for cache in self.caches:
                cache.layers[layer] = cache.layers[layer][:, :, : cache.length].clone()

    def attention(self, specs: list[AttentionSpec]) -> list[Attend]:
        age = self.positions[:, None] - torch.arange(self.columns, device=self.device)  # (B, K)
        biases = {}
        for window in {spec.window for spec in specs}:
            visible = (age >= 0) & (age < window) if window else age >= 0
            bias = torch.where(visible, 0, -torch.inf).to(self.layers[0].dtype)
            biases[window] = bias[:, None, None]  # (B, 1, 1, K)
        layers = zip(self.layers, specs)
        return [partial(self.attend, kv, spec, biases[spec.window]) for kv, spec in layers]

    def attend(
        self, kv: Tensor, spec: AttentionSpec, bias: Tensor, q: Tensor, k: Tensor, v: Tensor
    ) -> Tensor:
        new = torch.stack([k, v]).unsqueeze(3)  # (2, B, G, 1, E)
        kv.scatter_(3, self.positions.view(1, -1, 1, 1, 1).expand_as(new), new)
        keys, values = kv.narrow(3, 0, bias.shape[3]).unbind()  # (B, G, K, E)
        q = q.unflatten(1, (-1, spec.group))  # (B, G, R, E)
        if q.is_cuda:  # the fused kernel would give a whole head to one of a GPU's many processors
            scores = (q @ keys.mT).float() * spec.scale + bias
            mixed = scores.softmax(3).to(q.dtype) @ values
        else:
            mixed = F.scaled_dot_product_attention(q, keys, values, bias, scale=spec.scale)
        return mixed.flatten(1, 2)

    def forward(self) -> Tensor:
        return self.decoder.logits(self.decoder(self.decoder.embed(self.tokens), self))

    def step(self, tokens: dict[KVCache, Any]) -> Tensor:
        """The next token for some of the caches -> their logits, (B, V)."""
        ids = [tokens.get(cache, 0) for cache in self.caches]
        positions = [c.length if c in tokens else self.capacity - 1 for c in self.caches]
        self.inputs.copy_(torch.tensor([ids, positions]))
        if self.replays:
            if not self.graph:  # recording runs the step too, which only writes its column twice
                self.graph, self.logits = record_graph(self.forward)
            self.graph.replay()
        else:
            self.columns = max(cache.length for cache in tokens) + 1
            self.logits = self.forward()
        for cache in tokens:
            cache.length += 1
        if list(tokens) == self.caches:
            return self.logits
        return self.logits[[self.caches.index(cache) for cache in tokens]]


@dataclass(eq=False)
class Generation:
    """One reply, as it grows."""

    prompt: list[Token]
    context: Context = field(default_factory=Context)
    max_tokens: int = 256
    temperature: float = 0.0
    guesser: Guesser | None = None
    tokens: list[int] = field(default_factory=list)
    finish: str | None = None  # in the end "stop", or "length" for a reply that was cut short

    def accept(self, tokens: list[int], model: SpeechModel) -> None:
        """Add tokens, up to the one that ends the reply."""
        for token in tokens:
            if self.finish:
                break
            self.tokens.append(token)
            full = len(self.tokens) >= self.max_tokens
            if token in model.tokenizer.stops:
                self.finish = "stop"
            elif full or loops(model.tokenizer, self.prompt, self.tokens):
                self.finish = "length"


@dataclass
class Batch:
    """Moves replies forward together. They may join and leave between any two steps."""

    model: SpeechModel
    patience: int = 0  # steps with no newcomer, after which a lockstep is worth its copying
    room: float = math.inf  # the most tokens that a lockstep may hold, with its padding
    lockstep: Lockstep | None = None
    calm_steps: int = 0

    @torch.inference_mode()
    def step(self, replies: Sequence[Generation]) -> list[list[int]]:
        """Each reply's next tokens: the right part of its guess, and one more.

        A guess runs as if the model had written it, so one pass gives the model's own choice
        after each guessed token. Those choices hold up to the first that differs from the guess:

            reply, then guess    timer   {"    minutes   ":     }
            model's choice       {"    minutes   ":      5      ?      the first four are kept
        """
        guesses = [self.guess(reply, GUESSED_TOKENS // len(replies)) for reply in replies]
        counts = [1 + len(guess) for guess in guesses]
        additions = [
            reply.context.rewind([*reply.prompt, *reply.tokens, *guess], count)
            for reply, guess, count in zip(replies, guesses, counts)
        ]
        logits = self.forward([reply.context.cache for reply in replies], additions, counts)
        for reply, addition in zip(replies, additions):
            reply.context.tokens += addition  # a wrong guess goes with the next `rewind`
        if len({reply.temperature for reply in replies}) == 1:
            chosen = sample(logits, replies[0].temperature)
        else:
            pairs = zip(logits.split(counts), replies)
            chosen = [token for rows, reply in pairs for token in sample(rows, reply.temperature)]
        new = []
        for guess, count in zip(guesses, counts):
            own, chosen = chosen[:count], chosen[count:]
            new.append(own[: common_length(guess, own) + 1])
        return new

    def guess(self, reply: Generation, most: int) -> list[int]:
        most = min(most, reply.max_tokens - len(reply.tokens) - 1)
        replaying = self.lockstep and self.lockstep.graph  # a guess would cost several such steps
        if not reply.guesser or most < 2 or replaying:
            return []
        return reply.guesser.guess(reply.tokens)[:most]

    def forward(
        self, caches: list[KVCache], additions: list[list[Token]], counts: list[int]
    ) -> Tensor:
        """The logits after the last `counts` tokens of each addition, by the quicker layout."""
        # A sequence that brings more than its newest token and a guess has only just joined.
        joined = sum(map(len, additions)) > sum(counts) or any(not c.length for c in caches)
        self.calm_steps = 0 if joined else self.calm_steps + 1
        single = all(len(addition) == 1 and isinstance(addition[0], int) for addition in additions)
        if single and not joined and (lockstep := self.lay_out(caches)):
            return lockstep.step({cache: token for cache, [token] in zip(caches, additions)})
        return self.model.decoder.logits(self.model.extend(caches, additions, counts))

    def lay_out(self, caches: list[KVCache]) -> Lockstep | None:
        """Keep the lockstep while it suits these caches, and make a new one once that pays."""
        if self.lockstep and not self.lockstep.suits(caches):
            self.release()
        fits = len(caches) * Lockstep.capacity_for(caches) <= self.room
        if not self.lockstep and fits and self.calm_steps > self.patience:
            self.lockstep = Lockstep(self.model.decoder, caches)
        return self.lockstep

    def release(self) -> None:
        lockstep, self.lockstep = self.lockstep, None
        if lockstep:
            lockstep.release()


@torch.inference_mode()
def decode(
    model: SpeechModel,
    prompts: list[list[Token]],
    max_tokens: int,
    temperature: float,
    shared: Context,
    guessers: Sequence[Guesser] = (),
) -> Iterator[list[list[int]]]:
    """After each step, all the replies so far.

    The prompts' common prefix runs once, in `shared`, which outlives the batch.
    """
    prefix_length = min(common_length(prompts[0][:-1], prompt) for prompt in prompts)
    if len(prompts) > 1 and prefix_length:
        advance(model, [shared], [prompts[0][:prefix_length]])
    replies = []
    for prompt, guesser in itertools.zip_longest(prompts, guessers):
        context = shared.copy() if len(prompts) > 1 else shared
        room = model.decoder.config.max_position_embeddings - len(prompt)
        replies.append(Generation(prompt, context, min(max_tokens, room), temperature, guesser))

    batch = Batch(model)
    longest = max(len(prompt) for prompt in prompts) - prefix_length
    at_once = max(1, PREFILL_TOKENS[model.device.type] // longest)
    groups = [replies[start : start + at_once] for start in range(0, len(replies), at_once)]
    while any(groups):  # the prompts are read in groups, and after that there is one group
        for group in groups:
            for reply, tokens in zip(group, batch.step(group)):
                reply.accept(tokens, model)
        yield [reply.tokens for reply in replies]
        groups = [[reply for reply in replies if not reply.finish]]


# Fewer and larger matmuls. Decoding spends its time reading weights and starting small operations.


class FusedAttention(Attention):
    """The same attention, with its three projections as one product."""

    def __init__(self, plain: Any, int8: bool) -> None:
        nn.Module.__init__(self)
        self.head_dim = plain.head_dim
        self.q_norm, self.k_norm, self.v_norm = plain.q_norm, plain.k_norm, plain.v_norm
        projections = list(filter(None, [plain.q_proj, plain.k_proj, plain.v_proj]))
        self.sizes = [projection.out_features for projection in projections]
        self.qkv_proj = FastLinear(projections, int8)
        self.o_proj: Any = FastLinear([plain.o_proj], int8)
        # With no norm in between, the queries and the keys can also be rotated as one tensor.
        unnormed = isinstance(plain.q_norm, nn.Identity)
        self.rotates_once = unnormed and fp32_on_x86(plain.o_proj.weight)

    def project(self, x: Tensor) -> tuple[Tensor, ...]:
        parts = self.qkv_proj(x).split_with_sizes(self.sizes, 1)
        return parts[0], parts[1], parts[-1]  # with no v_proj, the keys are the values

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, attend: Attend) -> Tensor:
        if not self.rotates_once:
            return super().forward(x, cos, sin, attend)
        H, G, _ = (size // self.head_dim for size in self.sizes)
        heads = self.qkv_proj(x).view(x.shape[0], -1, self.head_dim)  # (T, H + 2 * G, E)
        qk, v = heads.split_with_sizes([H + G, G], 1)
        q, k = rotate(qk, cos, sin).split_with_sizes([H, G], 1)
        return self.o_proj(attend(q, k, v).flatten(1))


def fuse(model: SpeechModel, int8: bool = False) -> SpeechModel:
    """Swap the decoder's modules for faster ones. The model can then not be trained or saved."""
    if int8 and model.device.type != "cpu":
        raise InputError("int8 weights are for a CPU")
    decoder: Any = model.decoder
    for layer in decoder.layers:
        layer.self_attn = FusedAttention(layer.self_attn, int8)
        layer.mlp = FusedMLP(layer.mlp, int8)
    head = decoder.head
    if fp32_on_x86(head):
        fuse_norms(decoder.layers)
    decoder.lm_head = FastLinear([decoder.lm_head or decoder.embed_tokens], int8)
    decoder.lm_head.weight = head  # for `decoder.head`
    return model


# From conversations to replies.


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
    chat = Chat(model)
    shared = Context()
    limit = model.decoder.config.max_position_embeddings
    remaining = iter(conversations)
    while batch := list(itertools.islice(remaining, batch_size)):
        prompts = []
        for conversation in batch:
            with located(conversation.where):
                prompt = chat.prompt(conversation, thinking, text_view)
                if (size := len(prompt)) >= limit:
                    raise InputError(f"the prompt has {size} tokens, and the model takes {limit}")
            prompts.append(prompt)
        guessers = [Guesser(chat, prompt, c.tools) for prompt, c in zip(prompts, batch)]
        *_, replies = decode(model, prompts, max_tokens, temperature, shared, guessers)
        for conversation, prompt, tokens in zip(batch, prompts, replies):
            yield chat.read(tokens, has_tools=bool(conversation.tools), prompt=prompt)


def reply(model: SpeechModel, text: str = "", audio: str | Path | None = None, **how: Any) -> str:
    """The answer to a text, a sound file or both. A tool call is a line of JSON.

    The model is offered the tools that it was saved with. `how` goes to `generate`.
    """
    transcribe = text.strip() == TRANSCRIBE.strip()
    parts: list[dict] = [{"type": "text", "text": TRANSCRIBE if transcribe else text}]
    if audio:
        waveform = read(Path(audio))
        if transcribe and not has_speech(waveform):  # the model would make words up
            return ""
        parts.append({"type": "audio", "clip": Clip(waveform)})
    tools = [] if transcribe else model.config.get("tools", [])
    [answer] = generate(model, [Conversation([{"role": "user", "content": parts}], tools)], **how)
    calls = [json.dumps(call, ensure_ascii=False) for call in answer.calls]
    return "\n".join(filter(None, [answer.content, *calls])) or answer.raw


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
    """Print a model's reply to a clip, to text, or to both. A tool call is a line of JSON.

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
    if not (clip or prompt):
        raise InputError("give a clip or a --prompt")
    if temperature < 0 or max_tokens < 1:
        raise InputError("--temperature must be 0 or more, and --max-tokens 1 or more")
    text = TRANSCRIBE if transcribe else prompt
    how = {"max_tokens": max_tokens, "temperature": temperature, "thinking": thinking}
    print(reply(fuse(load(model), int8), text, clip, **how))


if __name__ == "__main__":
    cli(main)
