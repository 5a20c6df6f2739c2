"""Each sequence of a ragged batch gets what it would alone."""

import pytest
import torch
import torch.nn.functional as F

from support.formats import audio
from support.layers import ragged

LENGTHS = [1, 9, 2, 8, 11, 40, 1, 10]
pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def test_log_mel(device):
    waveforms = [torch.randn(size) * 10**-i for i, size in enumerate([400, 1600, 1639, 479, 1759, 480])]
    expected = torch.cat([audio.log_mel(waveform, 80) for waveform in waveforms])
    torch.testing.assert_close(ragged.log_mel(waveforms, 80, torch.device(device)).cpu(), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("stride", [1, 2])
def test_convolve(device, stride):
    conv, x = torch.nn.Conv1d(5, 7, 3, stride, padding=1), torch.randn(sum(LENGTHS), 5)
    expected = torch.cat([conv(rows.T).T for rows in x.split(LENGTHS)])
    ours = ragged.convolve(conv.to(device), x.to(device), torch.tensor(LENGTHS, device=device))
    torch.testing.assert_close(ours.cpu(), expected)


def test_attention(device):
    qkv = torch.randn(3, sum(LENGTHS), 2, 16)
    alone = [F.scaled_dot_product_attention(*rows.transpose(1, 2)).transpose(0, 1) for rows in qkv.split(LENGTHS, 1)]
    ours = ragged.attention(torch.tensor(LENGTHS, device=device))(*qkv.to(device))
    torch.testing.assert_close(ours.cpu(), torch.cat(alone), atol=1e-4, rtol=0)
