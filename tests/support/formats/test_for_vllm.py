"""A saved folder gives vLLM what it asks for, with our own spectrograms and token counts."""

import json
from dataclasses import replace

import backbones
import numpy as np
import pytest
import tokenizers
import torch
import transformers
from runs import toy

from model import assemble, open_model, save
from support.formats import audio
from support.formats.audio import RATE, Clip
from support.formats.tokenizer import AUDIO

# Less than a window; either side of a new token, of 2 s, and of a second chunk.
LENGTHS = [100, 2719, 2720, 2 * RATE - 1, 2 * RATE, 30 * RATE + 159, 30 * RATE + 160]


def saved(folder, monkeypatch, **settings):
    """A backbone whose tokenizer_config.json lists its added tokens, as SmolLM2's and Qwen's do."""
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(folder / "modules"))
    monkeypatch.syspath_prepend(folder / "modules")
    backbones.save("qwen3", backbone := folder / "backbone")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, "?"))
    words.add_special_tokens(["<end>"])
    words.save(str(backbone / "tokenizer.json"))
    listed = {"added_tokens_decoder": {"1": {"content": "<end>", "special": True}}, "eos_token": "<end>"}
    (backbone / "tokenizer_config.json").write_text(json.dumps(listed | {"tokenizer_class": "TokenizersBackend"}))
    parts = replace(toy().model, decoder=str(backbone), **settings)
    model = assemble(parts, 0).build(torch.device("cpu"), torch.float32)
    save(model, folder / "model")
    return model, folder / "model"


@pytest.mark.parametrize("trim, pad, stack", [(False, False, 8), (True, False, 8), (False, True, 8), (True, True, 3)])
def test_the_folders_processor_hears_a_clip_as_we_do(tmp_path, monkeypatch, trim, pad, stack):
    model, folder = saved(tmp_path, monkeypatch, trim_silence=trim, pad_short_clips=pad, stack_factor=stack)
    processor = transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=True)
    pads_first = "AprielVoiceModel" in json.loads((folder / "config.json").read_text())["architectures"]
    assert pads_first == (trim or pad)
    for length in LENGTHS:
        waveform = np.random.default_rng(0).normal(0, 0.1, length).astype(np.float32)
        waveform[: length // 5] = 0
        mel = audio.log_mel(model.waveform(Clip(waveform)), 80)
        padded = np.pad(waveform, (3 * RATE * (pads_first and length < 2 * RATE), 0))  # as AprielVoiceModel does
        for given in waveform, padded:
            output = processor(text=AUDIO, audios=[given], sampling_rate=RATE, include_audio_num_chunks=True)
            assert output["input_ids"].tolist() == [[model.config["audio_token_index"]]]
            assert output["audio_token_len"].sum() == len(model.slots(Clip(waveform)))
            assert output["audio_num_chunks"].tolist() == [len(output["audio_lens"])]
            columns = torch.cat([chunk.T[:n] for chunk, n in zip(output["audio_values"], output["audio_lens"])])
            if given is waveform or length >= audio.WINDOW:  # once padded, a clip under 25 ms is not filled up to that
                torch.testing.assert_close(columns, mel, atol=1e-3, rtol=0)


def test_the_folders_config_has_what_vllm_reads_and_opens_as_before(tmp_path, monkeypatch):
    model, folder = saved(tmp_path, monkeypatch)
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=True)
    assert (config.architectures[0], config.num_projector_layers, config.vocab_size) == ("UltravoxModel", 0, 101)
    assert (config.audio_config.hidden_size, config.text_config.hidden_size, config.hidden_size) == (32, 48, 64)
    assert config.wrapped_model_config.model_type == "qwen3"
    assert open_model(folder).config == model.config
