"""One budget of memory for all the KV caches.

A cache only saves time: a conversation that loses its own reads its history again on its next turn. So idle caches
go first, the longest idle before the others. Only when the running replies alone do not fit is one refused.
"""

import os
from weakref import WeakKeyDictionary

import torch

from generate import Context
from model import SpeechModel
from support.formats.config import InputError
from support.layers.attention import CACHE_PAGE, KVCache, whole_pages


def default_bytes(device: torch.device) -> int:
    """The rest is for activations, and on a CPU also for the weights and for other programs."""
    if device.type == "cuda":
        free, _ = torch.cuda.mem_get_info(device)
        return free // 2
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 4


class Budget:
    def __init__(self, model: SpeechModel, gib: float | None) -> None:
        channels = sum(layer.kv_heads * layer.head_dim for layer in model.decoder.config.layers)
        token_bytes = 2 * channels * model.decoder.norm.weight.dtype.itemsize  # a key and a value
        page_bytes = CACHE_PAGE * token_bytes
        pages = int(gib * 2**30 if gib else default_bytes(model.device)) // page_bytes
        if not pages:
            raise InputError(f"--cache-gib must be at least {page_bytes / 2**30:.2g} for this model")
        self.tokens = pages * CACHE_PAGE
        # How many tokens each cache has room for, the longest idle first. One that nobody keeps leaves by itself.
        self.held: WeakKeyDictionary[Context, int] = WeakKeyDictionary()

    def free(self) -> int:
        return self.tokens - sum(self.held.values())

    def reserve(self, wanted: dict[Context, int]) -> list[Context]:
        """Make room for so many tokens in each running context, in order. Returns those for which there is none."""
        left, refused = self.tokens, []
        for context, tokens in wanted.items():
            size = max(whole_pages(tokens), self.held.get(context, 0))  # a cropped cache keeps its memory
            if size > left:
                self.drop(context)
                refused.append(context)
            else:
                left -= size
                self.held.pop(context, None)  # so that it moves to the end
                self.held[context] = size
        for context in [context for context in self.held if context not in wanted]:
            if self.free() >= 0:
                break
            self.drop(context)
        return refused

    def drop(self, context: Context) -> None:
        context.tokens, context.cache = [], KVCache()
        self.held.pop(context, None)

    def pin(self, context: Context) -> None:
        """Take a cache's room out of the budget for good."""
        self.tokens -= self.held.pop(context)
