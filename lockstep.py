"""Decode a batch whose sequences each gain one token in every step.

Their caches are laid side by side and end in the same column, so a layer attends once for all of them:

    . . . a a a a | _ _ _        . is padding, which is masked
    b b b b b b b | _ _ _        | is the column that the next step writes

No shape changes from one step to the next. So a GPU records a step's hundreds of kernels once, as a CUDA graph, and
replays them without waiting for Python.

Shapes: B sequences, V vocabulary, G key and value heads, R query heads for each, K columns, C channels in a head.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from attention import Attend, KVCache, Sight
from decoder import Decoder

ROOM = 128  # steps, after which the caches are laid out again


class Lockstep:
    def __init__(self, decoder: Decoder, caches: list[KVCache]) -> None:
        self.decoder, self.device = decoder, decoder.norm.weight.device
        self.rows = {i: i for i in range(len(caches))}  # by the sequence's number
        self.lengths, self.stores = [cache.length for cache in caches], [dict(cache.layers) for cache in caches]
        self.layers: list[Tensor] = []  # each (2, B, G, K, C)
        self.column = self.capacity = 0
        self.replays = self.device.type == "cuda" and not decoder.config.experts
        self.graph: torch.cuda.CUDAGraph | None = None

    def lay_out(self, running: list[int]) -> None:
        """Leave out the sequences that have ended, and make room."""
        rows, old, ends = [self.rows[i] for i in running], self.layers, self.column
        self.lengths, self.layers = [self.lengths[row] for row in rows], []
        self.column = max(self.lengths)
        self.capacity = self.column + ROOM + -self.column % 8
        for layer in range(len(self.decoder.layers)):
            if self.stores:
                pasts = [self.stores[row].pop(layer)[:, :, :n] for row, n in zip(rows, self.lengths)]
            else:
                store = old.pop(0)
                pasts = [store[:, row, :, ends - n : ends] for row, n in zip(rows, self.lengths)]
            _, G, _, C = pasts[0].shape
            self.layers.append(pasts[0].new_zeros(2, len(rows), G, self.capacity, C))
            for row, past in enumerate(pasts):
                self.layers[-1][:, row, :, self.column - past.shape[2] : self.column] = past
        self.rows, self.stores, self.graph = {i: row for row, i in enumerate(running)}, [], None
        self.positions = torch.tensor(self.lengths, device=self.device)
        self.at, self.tokens = torch.tensor([self.column], device=self.device), torch.zeros_like(self.positions)

    def attention(self, sights: list[Sight]) -> list[Attend]:
        age = self.at - torch.arange(self.capacity if self.replays else self.column + 1, device=self.device)
        seen, dtype = (age >= 0) & (age <= self.positions[:, None]), self.layers[0].dtype  # (B, K)
        windows = {sight.window: seen & (age < sight.window) if sight.window else seen for sight in set(sights)}
        biases = {w: torch.where(mask, 0, -torch.inf).to(dtype)[:, None, None] for w, mask in windows.items()}
        return [partial(self.attend, store, sight, biases[sight.window]) for store, sight in zip(self.layers, sights)]

    def attend(self, store: Tensor, sight: Sight, bias: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        store.index_copy_(3, self.at, torch.stack([k, v]).unsqueeze(3))
        keys, values = store.narrow(3, 0, bias.shape[3]).unbind()
        queries = q.unflatten(1, (-1, sight.group))  # (B, G, R, C)
        if q.is_cuda:  # the fused kernel would give each head's whole row to one of a GPU's many processors
            return ((queries @ keys.mT).float().mul(sight.scale).add(bias).softmax(3).to(q.dtype) @ values).flatten(
                1, 2
            )
        return F.scaled_dot_product_attention(queries, keys, values, bias, scale=sight.scale).flatten(1, 2)

    def forward(self) -> Tensor:
        return self.decoder.logits(self.decoder(self.decoder.embed(self.tokens), self))

    def record(self) -> None:
        """A step may be run twice: it writes the same column again."""
        self.graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self.forward()  # libraries set themselves up on first use, which must not be recorded
            self.graph.capture_begin(capture_error_mode="thread_local")
            self.logits = self.forward()
            self.graph.capture_end()
        torch.cuda.current_stream().wait_stream(stream)

    def step(self, tokens: dict[int, int]) -> Tensor:
        """The next token of each sequence that goes on, by its number -> their logits (B, V)."""
        if self.column == self.capacity or len(tokens) <= 0.6 * len(self.rows) and not self.replays:
            self.lay_out(list(tokens))
        self.tokens.copy_(torch.tensor([tokens.get(i, 0) for i in self.rows]))
        if self.replays and not self.graph:
            self.record()
        if self.graph:
            self.graph.replay()
        else:
            self.logits = self.forward()
        self.positions += 1
        self.at += 1
        self.column, self.lengths = self.column + 1, [length + 1 for length in self.lengths]
        return self.logits if len(tokens) == len(self.rows) else self.logits[[self.rows[i] for i in tokens]]
