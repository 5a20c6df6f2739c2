"""Shuffle a corpus of any size without storing the order."""

import hashlib


def shuffled(index: int, size: int, key: str) -> int:
    """Element `index` of a random permutation of range(size).

    Mixing each half of the bits into the other can be undone, so it permutes a power of four (a Feistel network).
    A result beyond `size` is sent round again.
    """
    bits = (size.bit_length() + 1) // 2
    while True:
        left, right = divmod(index, 1 << bits)
        for turn in range(4):
            mixed = int.from_bytes(hashlib.blake2b(f"{key} {turn} {right}".encode(), digest_size=8).digest())
            left, right = right, left ^ mixed % (1 << bits)
        if (index := left << bits | right) < size:
            return index
