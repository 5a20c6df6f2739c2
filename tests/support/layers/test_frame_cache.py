"""Cached equals uncached, within the room that the cache has."""

import pytest
import torch
from runs import after

from model import Encoder
from support.layers.frame_cache import FrameCache


@pytest.mark.parametrize("exact", [False, True])
def test_only_the_clips_that_were_not_kept_are_encoded_again(toy, exact):
    toy.encoder.chunk_frames = 8
    waveforms, keys = [torch.randn(320 * frames) for frames in (20, 5, 30, 6)], [11, 0, -12, 13]
    expected = toy.encoder(waveforms)
    frame_bytes = expected[0][0].nbytes
    cache, heard = FrameCache(40 * frame_bytes, exact), []
    torch.testing.assert_close(cache.encode(toy.encoder, waveforms, keys), expected)
    with after(Encoder, "forward", lambda encoder, batch: heard.extend(len(x) // 320 for x in batch)):
        torch.testing.assert_close(cache.encode(toy.encoder, waveforms, keys), expected)
    assert sorted(heard) == [5, 30]  # one has no key, and for one there was no room
    assert sum(x.untyped_storage().nbytes() for chunks in cache.kept.values() for x in chunks) == 26 * frame_bytes
