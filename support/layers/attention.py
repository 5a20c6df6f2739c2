"""Two fast layouts, each of which computes what `plain_attention` in model.py does.

`Packed`, for training, takes the prefix tree that data.py draws: token i sees token j if j <= i < ends[j]. Any one
token sees little of a pack, so both of its methods skip the blocks that are masked entirely.
`Cached`, for generation, appends each sequence's new tokens to the keys and values that it already has.

Shapes: T tokens, H query heads, G key and value heads, R = H / G, C channels in a head, K visible keys.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.utils.checkpoint import checkpoint

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # queries (T, H, C), keys and values (T, G, C) -> (T, H, C)
BLOCK = 128
CPU_BLOCK = 64  # queries. A larger block gathers more keys that most of its queries do not see.
CACHE_PAGE = 128  # tokens. A cache grows by pages, so that it never holds much more than it uses.
KEPT_KEYS = 4096  # a block that sees more keys computes its weights again for the backward pass


class AttentionSpec(NamedTuple):
    """How one kind of layer looks at the other tokens."""

    head_dim: int
    group: int  # R
    scale: float
    window: int | None = None
    two_way_images: bool = False

    def oldest(self, position: int) -> int:
        """The first position that is still in the window of `position`."""
        return max(0, position + 1 - self.window) if self.window else 0


class Layout(Protocol):
    positions: Tensor

    def attention(self, specs: list[AttentionSpec]) -> list[Attend]:
        """One function for each layer."""


class Mask:
    """Who sees whom, as four numbers for each token rather than T x T."""

    def __init__(self, spec: AttentionSpec, positions: Tensor, ends: Tensor, images: Tensor | None):
        starts = torch.arange(len(ends), device=ends.device)
        if spec.two_way_images and images is not None:
            # All of an image's tokens come into sight with its first.
            continues = (images >= 0) & (images == images.roll(1))
            starts = starts.masked_fill(continues, 0).cummax(0).values
        self.starts, self.ends, self.positions = starts.int(), ends.int(), positions.int()
        self.expiries = self.positions + (spec.window or 2**30)

    def sees(self, i: Tensor, j: Tensor) -> Tensor:
        return (self.starts[j] <= i) & (i < self.ends[j]) & (self.positions[i] < self.expiries[j])

    def keys_in_sight(self, Q: int) -> Tensor:
        """For each block of Q queries and each key: may any of those queries see it?"""
        T = len(self.ends)
        i = torch.arange(T + -T % Q, device=self.ends.device).view(-1, Q).clamp(max=T - 1)
        shallowest = self.positions[i].amin(1, keepdim=True)
        return (self.starts <= i[:, -1:]) & (i[:, :1] < self.ends) & (shallowest < self.expiries)

    def blocks(self) -> tuple[Tensor, Tensor]:
        """For each block of queries and block of keys: may any pair be in sight, and are all of them?"""
        T = len(self.ends)
        index = torch.arange(T + -T % BLOCK, device=self.ends.device).view(-1, BLOCK)
        real = index.clamp(max=T - 1)
        i, positions = (x.aminmax(dim=1, keepdim=True) for x in (index, self.positions[real]))
        starts, ends, expiries = (x[real].aminmax(dim=1) for x in (self.starts, self.ends, self.expiries))
        some = (starts.min <= i.max) & (i.min < ends.max) & (positions.min < expiries.max)
        every = (starts.max <= i.min) & (i.max < ends.min) & (positions.max < expiries.min)
        return some, every


@dataclass
class Packed:
    positions: Tensor
    ends: Tensor
    images: Tensor | None = None  # the number of the image that a token belongs to, or -1

    def attention(self, specs: list[AttentionSpec]) -> list[Attend]:
        """Layers of a kind share their function, with its mask."""
        kinds = {}
        for spec in dict.fromkeys(specs):
            mask = Mask(spec, self.positions, self.ends, self.images)
            if not self.ends.is_cuda:
                kinds[spec] = gathered(spec, mask, CPU_BLOCK)
            else:
                # Gemma 4's heads of 512 overflow a fused kernel's shared memory, and are wide enough for plain matmuls.
                attend = flex(spec, mask) if 16 <= spec.head_dim <= 256 else gathered(spec, mask, 4 * BLOCK)
                kinds[spec] = torch.compiler.disable(attend)  # or a compiled layer would be tied to this one pack
        return [kinds[spec] for spec in specs]

    def padded(self, extra: int) -> "Packed":
        """With `extra` more tokens, each of which sees only itself."""
        ends = torch.cat([self.ends, len(self.ends) + 1 + torch.arange(extra, device=self.ends.device)])
        images = None if self.images is None else F.pad(self.images, (0, extra), value=-1)
        return Packed(F.pad(self.positions, (0, extra)), ends, images)


def fold(q: Tensor, group: int) -> Tensor:
    """(T, H, C) -> (G, T * R, C): the query heads that share a key head become more rows of one matrix product."""
    return q.unflatten(1, (-1, group)).transpose(0, 1).flatten(1, 2)


def unfold(out: Tensor, group: int) -> Tensor:
    return out.unflatten(1, (-1, group)).transpose(0, 1).flatten(1, 2)


def gathered(spec: AttentionSpec, mask: Mask, Q: int) -> Attend:
    """Plain attention, a block of queries at a time, over only the keys that the block sees."""
    wanted = mask.keys_in_sight(Q)  # (blocks, T)
    # A few masked keys more cost less than a new shape, for which the CPU's library compiles a new kernel.
    T = len(mask.ends)
    counts = [min(T, count + -count % 32) for count in wanted.sum(1).tolist()]
    wanted_first = wanted.argsort(dim=1, descending=True, stable=True)
    keys = [order[:count] for order, count in zip(wanted_first, counts)]
    queries = torch.arange(T, device=mask.ends.device)[:, None].split(Q)
    masks = [mask.sees(i, j)[:, None] for i, j in zip(queries, keys)]
    all_keys = torch.cat(keys)

    @cache  # all the layers of a kind share them
    def biases(dtype: torch.dtype) -> list[Tensor]:
        return [torch.where(mask, 0, -torch.inf).to(dtype) for mask in masks]

    def block(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
        scores = (q @ k.mT).unflatten(1, (-1, spec.group)) + bias  # (G, queries, R, K)
        return scores.softmax(-1, dtype=v.dtype).flatten(1, 2) @ v

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        qs = fold(q * spec.scale, spec.group).split(Q * spec.group, 1)
        ks, vs = (x.index_select(0, all_keys).transpose(0, 1).split(counts, 1) for x in (k, v))
        outs = [
            block(*inputs) if count <= KEPT_KEYS else checkpoint(block, *inputs, use_reentrant=False)
            for count, *inputs in zip(counts, qs, ks, vs, biases(q.dtype))
        ]
        return unfold(torch.cat(outs, 1), spec.group)

    return attend


@cache
def flex_kernel() -> Callable[..., Any]:
    return torch.compile(flex_attention)


def flex(spec: AttentionSpec, mask: Mask) -> Attend:
    """FlexAttention: a fused kernel that skips the blocks out of sight, and masks only those partly in sight."""

    def listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
        blocks = blocks[None, None].int()
        return blocks.sum(-1).int(), blocks.argsort(descending=True, stable=True).int()

    T, (some, every), kernel = len(mask.ends), mask.blocks(), flex_kernel()
    blocks = BlockMask.from_kv_blocks(
        *listed(some & ~every), *listed(every), BLOCK, lambda b, h, i, j: mask.sees(i, j), (T, T)
    )

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
        # Left to choose, it takes a short pack for decoding, and compiles another kernel.
        out = kernel(q, k, v, None, blocks, spec.scale, enable_gqa=True, kernel_options={"BACKEND": "TRITON"})
        return out[0].transpose(0, 1)

    return attend


def whole_pages(tokens: int) -> int:
    return tokens + -tokens % CACHE_PAGE


class KVCache:
    """One sequence's keys and values."""

    def __init__(self) -> None:
        self.length = 0
        self.layers: dict[int, Tensor] = {}  # (2, G, capacity, C)

    def write(self, layer: int, start: int, new: Tensor) -> Tensor:
        """Put (2, G, T, C) at `start`, and return the layer's whole store."""
        self.length = end = start + new.shape[2]
        store = self.layers.get(layer, new)
        if store is new or end > store.shape[2]:
            store = self.layers[layer] = F.pad(store[:, :, :start], (0, 0, 0, whole_pages(end) - start))
        store[:, :, start:end] = new
        return store

    def crop(self, length: int) -> None:
        self.length = min(self.length, length)

    def move(self, layer: int, store: Tensor) -> None:
        """Keep a layer in `store` from now on."""
        store[:, :, : self.length] = self.layers[layer][:, :, : self.length]
        self.layers[layer] = store

    def copy(self, length: int | None = None) -> "KVCache":
        """All of it, or its first `length` tokens."""
        twin = KVCache()
        twin.length = self.length if length is None else length
        capacity = whole_pages(twin.length)
        twin.layers = {layer: store[:, :, :capacity].clone() for layer, store in self.layers.items()}
        return twin


class Cached:
    """The flat tokens are `counts[b]` new ones for each `caches[b]`. An image must arrive whole, in one pass."""

    def __init__(
        self, caches: list[KVCache], counts: list[int], device: torch.device | str, images: Tensor | None = None
    ):
        self.caches, self.counts, self.images = caches, counts, images
        self.spans = [range(cache.length, cache.length + count) for cache, count in zip(caches, counts)]
        self.positions = torch.tensor([position for span in self.spans for position in span], device=device)

    def attention(self, specs: list[AttentionSpec]) -> list[Attend]:
        masks = {spec: [self.mask(spec, b) for b in range(len(self.caches))] for spec in dict.fromkeys(specs)}
        return [partial(self.attend, layer, spec, masks[spec]) for layer, spec in enumerate(specs)]

    def mask(self, spec: AttentionSpec, b: int) -> Tensor | None:
        """(new tokens * R, K). A single token needs none, and nor does a plain causal beginning."""
        span = self.spans[b]
        if len(span) == 1 or not (span.start or spec.oldest(span.stop - 1) or self.images is not None):
            return None
        index = torch.arange(span.stop, device=self.positions.device)
        images = None if self.images is None else F.pad(self.images.split(self.counts)[b], (span.start, 0), value=-1)
        mask = Mask(spec, index, torch.full_like(index, span.stop), images)
        return mask.sees(index[span.start :, None], index[spec.oldest(span.start) :]).repeat_interleave(spec.group, 0)

    def attend(
        self, layer: int, spec: AttentionSpec, masks: list[Tensor | None], q: Tensor, k: Tensor, v: Tensor
    ) -> Tensor:
        queries = fold(q, spec.group)[None].split([count * spec.group for count in self.counts], 2)
        pairs = torch.stack([k, v]).transpose(1, 2).split(self.counts, 2)
        outs = []
        for sequence, span, mask, query, pair in zip(self.caches, self.spans, masks, queries, pairs):
            store = sequence.write(layer, span.start, pair)
            keys, values = store[:, :, spec.oldest(span.start) : span.stop].chunk(2)
            if mask is None and len(span) > 1:  # told that it is causal, the kernel skips half of the work
                heads = query.unflatten(2, (-1, spec.group)).transpose(2, 3).flatten(1, 2)
                out = F.scaled_dot_product_attention(
                    heads, keys, values, None, 0, True, scale=spec.scale, enable_gqa=True
                )
                outs.append(out.unflatten(1, (-1, spec.group)).transpose(2, 3).flatten(2, 3))
            else:
                outs.append(F.scaled_dot_product_attention(query, keys, values, mask, scale=spec.scale))
        return unfold(torch.cat(outs, 2)[0], spec.group)
