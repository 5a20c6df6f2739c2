import json

import numpy as np
import pytest
import torch
import transformers
from voices import noise, tiny_codec

from support.formats import audio
from support.formats.config import InputError
from support.formats.tables import write_rows
from support.synthesis import tts
from voila import codec, train_codec
from voila.codec import FRAME, RATE, Quantizer


def test_mimi_equals_transformers_past_its_sliding_window():
    sentence = tts.speak("Set a timer for twenty five minutes, please.", "espeak:en-us", rate=RATE)
    waveform = np.resize(sentence, 135 * FRAME)  # the window is 125 frames
    ours, theirs = codec.load(), transformers.MimiModel.from_pretrained(codec.MIMI)
    with torch.no_grad():
        codes = theirs.encode(torch.from_numpy(waveform)[None, None], num_quantizers=4).audio_codes
        rebuilt = theirs.decode(codes).audio_values[0, 0].numpy()
    assert (ours.encode(waveform) == codes[0].T).float().mean() > 0.995  # rounding may break a near tie
    np.testing.assert_allclose(ours.decode(codes[0].T), rebuilt, atol=1e-4)


@pytest.mark.parametrize("piece", [1, 3, 11])
def test_streamed_equals_whole(piece):
    tokenizer, waveform, encoder_state, decoder_state = tiny_codec(), noise(29, seed=1), {}, {}
    whole = tokenizer.encode(waveform)
    streamed = [
        tokenizer.encode(waveform[i : i + piece * FRAME], encoder_state) for i in range(0, 29 * FRAME, piece * FRAME)
    ]
    assert len(whole.unique(dim=0)) > 15 and torch.equal(torch.cat(streamed), whole)
    played = np.concatenate([tokenizer.decode(codes, decoder_state) for codes in streamed])
    np.testing.assert_allclose(played, tokenizer.decode(whole), atol=1e-4)


def test_no_output_depends_on_later_input():
    tokenizer, waveform = tiny_codec(), torch.from_numpy(noise(12))[None].requires_grad_()
    latents = tokenizer.analyse(waveform, {})
    [by_sample] = torch.autograd.grad(latents[:, :5].square().sum(), waveform)
    [by_frame] = torch.autograd.grad(tokenizer.synthesise(latents, {})[:, : 5 * FRAME].square().sum(), latents)
    assert by_sample[0].nonzero().max() == 5 * FRAME - 1 and by_frame[0].nonzero()[:, 0].max() == 4


def test_a_last_partial_frame_is_kept_and_no_codes_are_no_sound():
    tokenizer = tiny_codec()
    assert tokenizer.encode(noise(3)[:-100]).shape == (3, 4) and len(tokenizer.decode(torch.tensor([]))) == 0


def test_each_level_takes_away_some_error_and_no_entry_stays_dead():
    x, errors = torch.randn(512, 8), []
    for levels in 1, 2, 3:
        torch.manual_seed(0)
        quantizer = Quantizer(8, 8, 16, levels)
        for _ in range(30):
            quantized, codes, commitment = quantizer(x)
        errors.append(commitment.item())
        assert all(len(level.unique()) == 16 for level in codes.T)
        torch.testing.assert_close(quantizer.decode(codes), quantized)
    assert errors[0] > 1.3 * errors[1] > 1.3**2 * errors[2]


def test_a_codec_trains_logs_its_codebooks_and_loads(tmp_path):
    audio.write(tmp_path / "a.flac", tts.speak("One two three four five six.", "espeak:en-us"))
    write_rows(tmp_path / "a.jsonl", [{"audio": "a.flac", "text": "a"}])
    train_codec.main(tmp_path / "a.jsonl", tmp_path / "out", steps=20)
    first, *_, last = map(json.loads, (tmp_path / "out/metrics.jsonl").read_text().splitlines())
    assert last["reconstruction"] < first["reconstruction"] and last["distillation"] < 0.9 * first["distillation"]
    assert min(last["codebook_use"]) > 0.05
    tokenizer = codec.load(tmp_path / "out")
    rebuilt = tokenizer.decode(tokenizer.encode(audio.read(tmp_path / "a.flac", to_rate=RATE)))
    np.testing.assert_allclose(
        audio.read(tmp_path / "out/0-rebuilt.flac", to_rate=RATE), rebuilt.clip(-1, 1), atol=1e-3
    )
    with pytest.raises(InputError, match="new or empty"):
        train_codec.main(tmp_path / "a.jsonl", tmp_path / "out")
    with pytest.raises(InputError, match="not a codec"):
        codec.load("openai/whisper-tiny")
