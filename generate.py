"""Get replies from a model: read the prompt, then add one token at a time.

The same loop comes three times, each faster than the last:

    plain_decode    runs the whole sequence again for every token
    advance         keeps each sequence's keys and values, and computes only what is new
    decode          also lays a batch's caches side by side, so a layer attends once for all

The server uses `advance`, because its callers come and go. The rest uses `decode`.

Shapes: B sequences, T tokens, D width, V vocabulary, G key and value heads, R query heads for
each, K cache columns, E channels in a head.
"""

import itertools
import json
from collections.abc import Iterable, Iterator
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


@dataclass
class Context:
    """A KV cache, and the tokens that it holds."""

    tokens: list[Token] = field(default_factory=list)
    cache: KVCache = field(default_factory=KVCache)

    def copy(self) -> "Context":
        return Context(list(self.tokens), self.cache.copy())


def common_length(a: list[Token], b: list[Token]) -> int:
    """The length of the longest common prefix."""
    if b[: len(a)] == a:  # the usual case, and far quicker than the loop
        return len(a)
    return next((i for i, (x, y) in enumerate(zip(a, b)) if x != y), len(b))


@torch.inference_mode()
def advance(model: SpeechModel, contexts: list[Context], sequences: list[list[Token]]) -> Tensor:
    """Bring each context up to its sequence, and return the last tokens' hidden rows, (B, D).

    This one function is the prefill, each decoding step, and the next turn of a conversation.
    """
    additions = []
    for context, sequence in zip(contexts, sequences):
        # The last token always runs, because its hidden row is not in the cache.
        kept = min(common_length(context.tokens, sequence), len(sequence) - 1)
        context.cache.crop(kept)
        del context.tokens[kept:]
        additions.append(sequence[kept:])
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


@torch.inference_mode()
def prefill(
    model: SpeechModel, prompts: list[list[Token]], shared: Context
) -> tuple[Tensor, list[KVCache]]:
    """Read the prompts. Their common prefix runs once, in `shared`, which outlives the batch."""
    prefix_length = min(common_length(prompts[0][:-1], prompt) for prompt in prompts)
    contexts = [shared]
    if len(prompts) > 1:
        if prefix_length:
            advance(model, [shared], [prompts[0][:prefix_length]])
        contexts = [shared.copy() for _ in prompts]
    longest = max(len(prompt) for prompt in prompts) - prefix_length
    at_once = max(1, PREFILL_TOKENS[model.device.type] // longest)
    groups = [slice(start, start + at_once) for start in range(0, len(prompts), at_once)]
    logits = torch.cat([next_logits(model, contexts[group], prompts[group]) for group in groups])
    return logits, [context.cache for context in contexts]


class Lockstep:
    """A layout for sequences that each gain one token a step. Their caches end in one column:

        . . . a a a a | _ _ _        . is padding, which is masked
        b b b b b b b | _ _ _        | is the column that the next step writes

    No shape changes between steps. So a GPU records a step's hundreds of kernels once, as a CUDA
    graph, and replays them without waiting for Python.
    """

    def __init__(self, decoder: Decoder, caches: list[KVCache]) -> None:
        self.decoder = decoder
        self.device = decoder.norm.weight.device
        self.replays = self.device.type == "cuda" and not decoder.config.experts
        self.row_of = {i: i for i in range(len(caches))}  # by the sequence's number
        self.lengths = [cache.length for cache in caches]  # by row
        self.prefilled = [dict(cache.layers) for cache in caches]  # until the first layout
        self.layers: list[Tensor] = []  # keys and values, each (2, B, G, K, E)
        self.column = self.capacity = 0
        self.graph: torch.cuda.CUDAGraph | None = None

    def lay_out(self, running: list[int]) -> None:
        """Leave out the sequences that have ended, and add spare columns."""
        rows = [self.row_of[i] for i in running]
        old_layers, old_end = self.layers, self.column
        self.lengths = [self.lengths[row] for row in rows]
        self.column = max(self.lengths)
        self.capacity = self.column + SPARE_COLUMNS + -self.column % 8  # a GPU likes eights
        self.layers = []
        for layer in range(len(self.decoder.layers)):  # each old layer is freed once it is copied
            if self.prefilled:
                stores = [self.prefilled[row].pop(layer) for row in rows]
                pasts = [store[:, :, :n] for store, n in zip(stores, self.lengths)]
            else:
                old = old_layers.pop(0)[:, :, :, :old_end]
                pasts = [old[:, row, :, -n:] for row, n in zip(rows, self.lengths)]
            _, G, _, E = pasts[0].shape
            new = pasts[0].new_zeros(2, len(rows), G, self.capacity, E)
            for row, (past, n) in enumerate(zip(pasts, self.lengths)):
                new[:, row, :, self.column - n : self.column] = past
            self.layers.append(new)
        self.row_of = {i: row for row, i in enumerate(running)}
        self.prefilled, self.graph = [], None
        # What changes between steps lives on the device too, where a graph can read it.
        self.positions = torch.tensor(self.lengths, device=self.device)  # (B,)
        self.device_column = torch.tensor([self.column], device=self.device)
        self.tokens = torch.zeros_like(self.positions)

    def attention(self, specs: list[AttentionSpec]) -> list[Attend]:
        K = self.capacity if self.replays else self.column + 1
        age = self.device_column - torch.arange(K, device=self.device)
        written = (age >= 0) & (age <= self.positions[:, None])  # (B, K)
        biases = {}
        for window in {spec.window for spec in specs}:
            visible = written & (age < window) if window else written
            bias = torch.where(visible, 0, -torch.inf).to(self.layers[0].dtype)
            biases[window] = bias[:, None, None]  # (B, 1, 1, K)
        layers = zip(self.layers, specs)
        return [partial(self.attend, kv, spec, biases[spec.window]) for kv, spec in layers]

    def attend(
        self, kv: Tensor, spec: AttentionSpec, bias: Tensor, q: Tensor, k: Tensor, v: Tensor
    ) -> Tensor:
        kv.index_copy_(3, self.device_column, torch.stack([k, v]).unsqueeze(3))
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

    def step(self, tokens: dict[int, int]) -> Tensor:
        """The next token of each running sequence, by its number -> their logits, (B, V)."""
        thinned = len(tokens) <= STILL_RUNNING * len(self.row_of) and not self.replays
        if self.column == self.capacity or thinned:
            self.lay_out(list(tokens))
        self.tokens.copy_(torch.tensor([tokens.get(i, 0) for i in self.row_of]))
        if self.replays:
            if not self.graph:  # recording runs the step too, which only writes its column twice
                self.graph, self.logits = record_graph(self.forward)
            self.graph.replay()
        else:
            self.logits = self.forward()
        self.positions += 1
        self.device_column += 1
        self.column += 1
        self.lengths = [length + 1 for length in self.lengths]
        if len(tokens) == len(self.row_of):
            return self.logits
        return self.logits[[self.row_of[i] for i in tokens]]


@torch.inference_mode()
def decode(
    model: SpeechModel,
    prompts: list[list[Token]],
    max_tokens: int,
    temperature: float,
    shared: Context,
) -> Iterator[dict[int, int]]:
    """For each step, the new token of every reply that has not ended, by its prompt's number."""
    logits, caches = prefill(model, prompts, shared)
    batch = Lockstep(model.decoder, caches)
    del caches  # so that their memory is freed as the batch takes them over
    context_tokens = model.decoder.config.max_position_embeddings
    limits = [min(max_tokens, context_tokens - len(prompt)) for prompt in prompts]
    running = list(range(len(prompts)))
    for count in itertools.count(1):
        new = dict(zip(running, sample(logits, temperature)))
        yield new
        running = [i for i in running if new[i] not in model.tokenizer.stops and count < limits[i]]
        if not running:
            return
        logits = batch.step({i: new[i] for i in running})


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
        biases = [projection.bias for projection in projections if projection.bias is not None]
        self.qkv_bias = torch.cat(biases) if biases else None
        self.o_proj: Any = FastLinear([plain.o_proj], int8)
        # With no norm in between, the queries and the keys can also be rotated as one tensor.
        self.rotates_once = isinstance(plain.q_norm, nn.Identity) and fp32_on_x86(
            plain.o_proj.weight
        )

    def project(self, x: Tensor) -> tuple[Tensor, ...]:
        qkv = self.qkv_proj(x) if self.qkv_bias is None else self.qkv_proj(x) + self.qkv_bias
        parts = qkv.split_with_sizes(self.sizes, 1)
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
        steps = list(decode(model, prompts, max_tokens, temperature, shared))
        for i, conversation in enumerate(batch):
            tokens = [step[i] for step in steps if i in step]
            yield chat.read(tokens, has_tools=bool(conversation.tools), prompt=prompts[i])


def reply(model: SpeechModel, text: str = "", audio: str | Path | None = None, **how: Any) -> str:
    """The answer to a text, a sound file or both. A tool call is a line of JSON.

    The model is offered the tools that it was saved with. `how` goes to `generate`.
    """
    transcribe = text.strip() == TRANSCRIBE.strip()
    parts: list[dict] = [{"type": "text", "text": TRANSCRIBE if transcribe else text}]
    if audio:
        parts.append({"type": "audio", "clip": Clip(read(Path(audio)))})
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
