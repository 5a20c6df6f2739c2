"""The encoder is frozen, so a clip that is not augmented has the same frames in every epoch (ours).

The cache keeps the first clips that it meets, on their device, until it is full. It never evicts: an epoch shows each
clip once in a random order, so no clip is more worth keeping than another.
"""

import hashlib
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor


def fingerprint(waveform: np.ndarray) -> int:
    """A key for the cache, which fits in a tensor."""
    return int.from_bytes(hashlib.sha256(np.ascontiguousarray(waveform).data).digest()[:8], signed=True)


@dataclass
class FrameCache:
    room: float  # in bytes
    # A matmul rounds a row differently in another batch, and a resumed run meets its clips in other batches.
    # With `exact`, a clip that may be kept is encoded alone, so that its frames are always the same bit for bit.
    exact: bool
    kept: dict[int, list[Tensor]] = field(default_factory=dict)  # a clip's key -> its chunks of frames

    def encode(self, encoder: Any, waveforms: list[Tensor], keys: list[int]) -> list[Tensor]:
        """What `encoder(waveforms)` gives. A clip whose key is 0 will not come again, and is not kept."""
        found = {i: self.kept[key] for i, key in enumerate(keys) if key in self.kept}
        missing = [i for i in range(len(keys)) if i not in found]
        alone = [[i] for i in missing if self.exact and keys[i]]
        together = [i for i in missing if not (self.exact and keys[i])]
        for batch in [*alone, together]:
            chunks = iter(encoder([waveforms[i] for i in batch]))
            for i in batch:
                found[i] = list(islice(chunks, len(encoder.lengths(len(waveforms[i])))))
                self.keep(keys[i], found[i])
        return [chunk for i in range(len(keys)) for chunk in found[i]]

    def keep(self, key: int, chunks: list[Tensor]) -> None:
        size = sum(chunk.nbytes for chunk in chunks)
        if key and key not in self.kept and size <= self.room:
            self.kept[key] = [chunk.clone() for chunk in chunks]  # a view would hold on to its whole batch
            self.room -= size
