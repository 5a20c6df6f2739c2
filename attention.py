"""How tokens see each other. They are always flat, with no batch axis, and a view says who sees whom.

`Packed`, for training, lays a prefix tree out depth first, so that a shared prefix is computed once:

    token      sys sys  a   a   b   b   b       examples `sys sys a a` and `sys sys b b b`
    positions   0   1   2   3   2   3   4       the depth in the tree
    ends        7   7   4   4   7   7   7       token i sees token j if j <= i < ends[j]

`Cached`, for generation, appends each sequence's new tokens to the keys and values that it already has.

Shapes: T tokens, H query heads, G key and value heads, C channels in a head, N blocks, Q queries and K keys in a block.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # queries (T, H, C), keys and values (T, G, C) -> (T, H, C)
Rule = Callable[[Tensor, Tensor], Tensor]  # does token i see token j?


@dataclass(frozen=True)
class Sight:
    """How one kind of layer looks at the other tokens."""

    scale: float
    window: int | None = None
    two_way_images: bool = False


def rule(sight: Sight, positions: Tensor, ends: Tensor, images: Tensor | None) -> Rule:
    """The mask, as a function of indices, so that nobody has to hold all T x T of it."""
    starts = index = torch.arange(len(ends), device=ends.device)
    if sight.two_way_images and images is not None:
        # An image's tokens are all in sight from its first token on.
        continues = (images >= 0) & (images == images.roll(1))
        starts = index.masked_fill(continues, 0).cummax(0).values
    last_position = positions + (sight.window or 2**30)
    return lambda i, j: (starts[j] <= i) & (i < ends[j]) & (positions[i] < last_position[j])


@dataclass
class Packed:
    positions: Tensor
    ends: Tensor
    images: Tensor | None = None  # the number of the image that a token belongs to, or -1

    def attention(self, sights: list[Sight]) -> list[Attend]:
        """One function for each layer. Layers of a kind share theirs, with its mask."""
        kinds = {
            sight: gathered_attention(rule(sight, self.positions, self.ends, self.images), self.ends, sight.scale)
            for sight in dict.fromkeys(sights)
        }
        return [kinds[sight] for sight in sights]


def gathered_attention(sees: Rule, ends: Tensor, scale: float, Q: int = 32) -> Attend:
    """Cut the queries into blocks and hand each block only the keys that it sees, which in a pack are few."""
    T = len(ends)
    index = torch.arange(T, device=ends.device)
    queries = F.pad(index, (0, -T % Q), value=T - 1).view(-1, Q, 1)
    needed = torch.stack([sees(block, index).any(0) for block in queries])  # (N, T)
    keys = needed.argsort(descending=True, stable=True)[:, : int(needed.sum(1).max())]  # (N, K), the needed ones first
    bias = torch.where(sees(queries, keys[:, None]), 0.0, -torch.inf)  # (N, Q, K)
    N, K = keys.shape
    keys = keys.flatten()

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        G, C = k.shape[1:]
        # The query heads that share a key head become more rows of one matrix product.
        q = F.pad(q * scale, (0, 0, 0, 0, 0, -T % Q)).view(N, Q, G, -1, C).permute(0, 2, 3, 1, 4).flatten(2, 3)
        k, v = (x.index_select(0, keys).view(N, K, G, C).transpose(1, 2) for x in (k, v))
        scores = (q @ k.mT).view(N, G, -1, Q, K) + bias[:, None, None].to(q.dtype)
        out = scores.softmax(-1).flatten(2, 3) @ v
        return out.view(N, G, -1, Q, C).permute(0, 3, 1, 2, 4).reshape(N * Q, -1, C)[:T]

    return attend


class KVCache:
    """One sequence's keys and values."""

    def __init__(self) -> None:
        self.length = 0
        self.layers: dict[int, Tensor] = {}  # (2, G, capacity, C)

    def write(self, layer: int, start: int, new: Tensor) -> Tensor:
        """Put (2, G, T, C) at `start`, and return everything up to its end."""
        end = start + new.shape[2]
        store = self.layers.get(layer, new[:, :, :0])
        if end > store.shape[2]:
            store = self.layers[layer] = F.pad(store[:, :, :start], (0, 0, 0, max(end, 2 * store.shape[2]) - start))
        store[:, :, start:end] = new
        return store[:, :, :end]

    def crop(self, length: int) -> None:
        self.length = min(self.length, length)

    def copy(self) -> "KVCache":
        twin = KVCache()
        twin.length, twin.layers = self.length, {layer: store.clone() for layer, store in self.layers.items()}
        return twin


class Cached:
    """The flat tokens are `counts[b]` new ones for each `caches[b]`. An image must arrive whole, in one pass."""

    def __init__(
        self, caches: list[KVCache], counts: list[int], device: torch.device | str, images: Tensor | None = None
    ):
        self.caches, self.counts, self.images = caches, counts, images
        self.starts = [cache.length for cache in caches]
        positions = [start + i for start, count in zip(self.starts, counts) for i in range(count)]
        self.positions = torch.tensor(positions, device=device)

    def attention(self, sights: list[Sight]) -> list[Attend]:
        for cache, start, count in zip(self.caches, self.starts, self.counts):
            cache.length = start + count
        masks = {sight: [self.mask(sight, b) for b in range(len(self.caches))] for sight in dict.fromkeys(sights)}
        return [partial(self.attend, layer, sight, masks[sight]) for layer, sight in enumerate(sights)]

    def mask(self, sight: Sight, b: int) -> Tensor | None:
        start, count = self.starts[b], self.counts[b]
        if count == 1:
            return None
        index = torch.arange(start + count, device=self.positions.device)
        images = None if self.images is None else F.pad(self.images.split(self.counts)[b], (start, 0), value=-1)
        sees = rule(sight, index, torch.full_like(index, len(index)), images)
        return sees(index[start:, None], index[oldest(sight, start) :])

    def attend(self, layer: int, sight: Sight, masks: list[Tensor | None], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        queries = q.transpose(0, 1)[None].split(self.counts, 2)
        pairs = torch.stack([k, v]).transpose(1, 2).split(self.counts, 2)
        outs = []
        for cache, start, mask, query, pair in zip(self.caches, self.starts, masks, queries, pairs):
            keys, values = cache.write(layer, start, pair)[:, None, :, oldest(sight, start) :]
            outs.append(F.scaled_dot_product_attention(query, keys, values, mask, scale=sight.scale, enable_gqa=True))
        return torch.cat(outs, 2)[0].transpose(0, 1)


def oldest(sight: Sight, position: int) -> int:
    """The first position that is still in the window of `position`."""
    return max(0, position + 1 - sight.window) if sight.window else 0
