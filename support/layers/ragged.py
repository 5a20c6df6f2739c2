"""The encoder's operations on a *ragged* batch: sequences of many lengths, laid end to end with no padding.

A pack holds up to a thousand clips, and a GPU would wait for a Python loop that took them one by one. Each function
here gives every sequence what it would get alone, in a number of operations that does not grow with the batch.

Shapes: B sequences, N samples, F spectrogram columns, M mel bands, S rows in all, L rows of a padded sequence,
C channels, H heads, E channels in a head.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from support.formats import audio
from support.formats.audio import HOP, WINDOW


def starts(lengths: Tensor) -> Tensor:
    return lengths.cumsum(0) - lengths


def locate(lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's sequence, and its place in that sequence: [2, 3] -> [0, 0, 1, 1, 1] and [0, 1, 0, 1, 2]."""
    sequence = torch.repeat_interleave(lengths)
    return sequence, torch.arange(len(sequence), device=lengths.device) - starts(lengths)[sequence]


def log_mel(waveforms: list[Tensor], bands: int, device: torch.device) -> Tensor:
    """(F, M): `audio.log_mel` of each waveform, end to end."""
    counts = [len(waveform) for waveform in waveforms]
    samples, sizes = torch.cat(waveforms).to(device), torch.tensor(counts, device=device)

    # A column's window is centred on it, so each clip is extended by its mirror image at both ends.
    steps = torch.arange(1, WINDOW // 2 + 1, device=device)
    first, last = starts(sizes)[:, None], sizes.cumsum(0)[:, None] - 1
    before, after = samples[first + steps.flip(0)], samples[last - steps]  # (B, WINDOW / 2)
    extended = torch.cat([piece for pieces in zip(before, samples.split(counts), after) for piece in pieces])

    clip, column = locate(sizes // HOP)
    windows = extended.unfold(0, WINDOW, 1).index_select(0, starts(sizes + WINDOW)[clip] + HOP * column)  # (F, WINDOW)
    mel = audio.log_power(torch.fft.rfft(windows * torch.hann_window(WINDOW, device=device)), bands)
    peaks = mel.new_full(sizes.shape, -torch.inf).scatter_reduce(0, clip, mel.amax(1), "amax")  # (B,)
    return audio.scale_to_peak(mel, peaks[clip, None])


def convolve(conv: nn.Conv1d, x: Tensor, lengths: Tensor) -> Tensor:
    """conv(x) with time first, as a matmul: convolution libraries plan afresh for every new length."""
    # Space the sequences out, with a row of zeros before and after each.
    first_rows = starts(lengths + 1)  # of the zeros before each
    sequence, place = locate(lengths)
    spaced = x.new_zeros(len(x) + len(lengths) + 1, x.shape[1])
    spaced[first_rows[sequence] + 1 + place] = x

    [stride] = conv.stride
    sequence, place = locate((lengths + stride - 1) // stride)
    windows = spaced.unfold(0, 3, 1).index_select(0, first_rows[sequence] + stride * place)  # (S, C, 3)
    return F.linear(windows.flatten(1), conv.weight.flatten(1), conv.bias)


def attention(lengths: Tensor) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    """A function of q, k and v, each (S, H, E), in which a row sees all of its own sequence and nothing else.

    Attention kernels want equal lengths. So sequences within a factor of 1.4 form a group, padded to its longest.
    """
    sizes = lengths.tolist()
    groups: dict[int, list[int]] = {}
    for sequence, size in enumerate(sizes):
        groups.setdefault(int(2 * math.log2(size)), []).append(sequence)

    first_rows = starts(lengths)
    padded_first_rows = torch.empty_like(lengths)
    rows, masks, total = [], [], 0
    for group in groups.values():
        B, L = len(group), max(sizes[sequence] for sequence in group)
        members = torch.tensor(group, device=lengths.device)
        places = torch.arange(L, device=lengths.device)
        is_real = places < lengths[members, None]  # (B, L)
        rows.append(first_rows[members, None] + places * is_real)  # the padding repeats the first row
        masks.append(is_real[:, None, None] if B > 1 else None)
        padded_first_rows[members] = total + L * torch.arange(B, device=lengths.device)
        total += B * L
    owner, place = locate(lengths)
    real_rows = padded_first_rows[owner] + place  # (S,)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        mixed = []
        for group_rows, mask in zip(rows, masks):
            batch = (x.index_select(0, group_rows.flatten()).unflatten(0, group_rows.shape) for x in (q, k, v))
            queries, keys, values = (x.transpose(1, 2) for x in batch)  # (B, H, L, E)
            mixed.append(F.scaled_dot_product_attention(queries, keys, values, mask).transpose(1, 2).flatten(0, 1))
        return torch.cat(mixed).index_select(0, real_rows)

    return attend
