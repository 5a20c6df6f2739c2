"""The encoder equals Whisper's, clips land where their slots are, and a saved model is the same model."""

import json

import backbones
import numpy as np
import plainly
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

from model import assemble, load, save
from model import main as save_backbone
from projector import Projector
from support.formats import audio, weights
from support.formats.audio import RATE, Clip
from support.formats.config import InputError
from support.formats.released import Parts
from support.formats.tokenizer import byte_tokenizer

CPU = torch.device("cpu")
WHISPER = "openai/whisper-tiny"
TINY_ENCODER = dict(
    model_type="whisper", num_mel_bins=80, d_model=16, encoder_layers=1, encoder_attention_heads=2, encoder_ffn_dim=24
)


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops.append(op)
        return op(*args, **kwargs or {})


def sound(seconds, seed=0):
    time = np.arange(round(seconds * RATE)) / RATE
    chirp = np.sin(2 * np.pi * (200 + 300 * np.sin(3 * time)) * time)
    return (0.3 * chirp + 0.02 * np.random.default_rng(seed).standard_normal(len(time))).astype(np.float32)


@pytest.mark.parametrize("bands", [80, 128])
def test_log_mel_equals_whispers(bands):
    waveform = sound(1.234)
    theirs = transformers.WhisperFeatureExtractor(bands)(waveform, sampling_rate=RATE, padding="longest")
    ours = audio.log_mel(torch.from_numpy(waveform), bands)
    np.testing.assert_allclose(ours.T, theirs.input_features[0], atol=1e-4)


@pytest.mark.parametrize("seconds", [30, 2.34])
@torch.no_grad()
def test_encoder_equals_whispers_on_the_real_weights(toy, seconds):
    parts = Parts(encoder=WHISPER, decoder=toy.config["text_config"])
    ours = assemble(parts, 0).build(CPU, torch.float32).encoder
    theirs = transformers.WhisperModel.from_pretrained(WHISPER, dtype=torch.float32).encoder
    waveform = torch.from_numpy(sound(seconds))
    frames = theirs.config.max_source_positions = round(seconds * 50)  # theirs runs only at its full length
    theirs.embed_positions = torch.nn.Embedding.from_pretrained(theirs.embed_positions.weight[:frames])
    expected = theirs(audio.log_mel(waveform, 80).T[None]).last_hidden_state[0]
    torch.testing.assert_close(ours([waveform])[0], expected, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("ln_mid, count", [(True, 47_722_496), (False, 47_723_264)])
def test_the_papers_projector_has_47_7_million_parameters(ln_mid, count):
    with torch.device("meta"):
        assert sum(p.numel() for p in Projector(1280, 4096, 2816, 8, ln_mid).parameters()) == count


@pytest.mark.parametrize("seconds, tokens", [(0.001, 1), (0.16, 1), (0.17, 2), (8, 50), (30.005, 188), (61, 383)])
def test_a_clip_fills_exactly_its_slots(toy, seconds, tokens):
    clip = Clip(sound(seconds))
    assert len(toy.slots(clip)) == len(plainly.hear(toy, [clip])) == tokens


def test_a_clip_gives_the_same_tokens_alone_and_in_a_batch(toy):
    clips = [Clip(sound(seconds, i) * 10**-i) for i, seconds in enumerate([0.7, 31, 0.05, 2.2, 0.65])]
    torch.testing.assert_close(plainly.hear(toy, clips), torch.cat([plainly.hear(toy, [clip]) for clip in clips]))


def test_the_encoder_runs_no_more_operations_for_more_clips(toy):
    def operations(repeats):
        waveforms = [torch.from_numpy(sound(seconds)) for seconds in (0.1, 0.11, 0.5)] * repeats
        with Operations() as seen:
            toy.projector(toy.encoder(waveforms))
        return [op for op in seen.ops if not op.is_view]

    assert operations(2) == operations(20)


def test_clips_take_their_places_among_the_words(toy):
    a, b = Clip(sound(0.5)), Clip(sound(0.3, 1))
    words = toy.decoder.embed(torch.tensor([5, 6, 7]))[:, None]
    expected = torch.cat(
        [words[0], plainly.hear(toy, [a]), words[1], plainly.hear(toy, [b]), plainly.hear(toy, [a]), words[2]]
    )
    torch.testing.assert_close(toy.embed(toy.inputs([5, *toy.slots(a), 6, *toy.slots(b), *toy.slots(a), 7])), expected)


def test_short_clips_get_the_released_models_lead_in(toy):
    toy.config["pad_short_clips"] = True
    assert [len(toy.waveform(Clip(sound(seconds)))) / RATE for seconds in (1.5, 2)] == [4.5, 2]


def test_trimming_undoes_silence_and_volume():
    waveform = sound(0.9)
    np.testing.assert_allclose(audio.trim(np.pad(waveform, (32_001, 777)) / 10), audio.trim(waveform), atol=1e-6)
    assert np.isfinite(audio.trim(np.zeros(5, np.float32))).all()


def test_fitting_the_norm_makes_every_channel_alike(toy):
    waveforms = [torch.from_numpy(sound(1, seed)) for seed in range(3)]
    toy.encoder.fit_norm(waveforms)
    std, mean = torch.std_mean(torch.cat(toy.encoder(waveforms)), 0)
    assert mean.abs().max() < 1e-3 and (std - 1).abs().max() < 1e-3


def with_backbone(family, folder):
    theirs = backbones.save(family, folder, vocab_size=262)
    byte_tokenizer().save(folder)
    parts = Parts(encoder=TINY_ENCODER, decoder=str(folder), projector_width=10)
    return assemble(parts, 0).build(CPU, torch.float32), theirs


@pytest.mark.parametrize("family", backbones.FAMILIES)
def test_a_saved_model_has_the_released_layout_and_loads_back(family, tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "SHARD_BYTES", 100_000)
    model, theirs = with_backbone(family, tmp_path / "backbone")
    save(model, tmp_path / "model")
    files = json.loads((tmp_path / "model/model.safetensors.index.json").read_text())["weight_map"]
    assert len(set(files.values())) > 1
    assert {name.split(".")[0] for name in files} == {"audio_tower", "multi_modal_projector", "language_model"}
    original = weights.open_tensors(tmp_path / "backbone")
    assert {name for name in files if name.startswith("language")} == {f"language_model.{name}" for name in original}
    torch.testing.assert_close(load(tmp_path / "model", "fp32").cpu().state_dict(), model.state_dict())

    save_backbone(str(tmp_path / "model"), tmp_path / "text")
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "text")
    torch.testing.assert_close(again.state_dict(), theirs.state_dict())


def test_a_released_folder_may_hold_the_projector_alone(tmp_path):
    backbones.save("llama", tmp_path / "llama")
    byte_tokenizer().save(tmp_path / "llama")
    projector = Projector(384, 12, 48, 8, ln_mid=True)
    save_file({f"multi_modal_projector.{k}": v for k, v in projector.state_dict().items()}, tmp_path / "m.safetensors")
    byte_tokenizer().save(tmp_path)
    config = dict(model_type="aprielvoice", hidden_size=12, projector_ln_mid=True)
    config |= dict(audio_model_id=WHISPER, text_model_id=str(tmp_path / "llama"))
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = load(tmp_path, "fp32").cpu()
    torch.testing.assert_close(model.projector.state_dict(), projector.state_dict())
    assert plainly.hear(model, [Clip(sound(1))]).shape == (25, 48)


def test_a_damaged_model_is_refused_by_name(toy, tmp_path):
    save(toy, tmp_path / "model")
    config, file = tmp_path / "model/config.json", tmp_path / "model/model-00001.safetensors"
    with pytest.raises(InputError, match="exists already"):
        save(toy, tmp_path / "model")
    save_file({k: v.clone() for k, v in load_file(file).items() if "linear_2" not in k}, file)
    with pytest.raises(InputError, match="no tensor multi_modal_projector.linear_2"):
        load(tmp_path / "model")
    file.write_bytes(file.read_bytes()[:1000])
    with pytest.raises(InputError, match="model-00001.safetensors is damaged"):
        load(tmp_path / "model")
    config.write_text(json.dumps(toy.config | {"format_version": 99}))
    with pytest.raises(InputError, match="newer nanovoice"):
        load(tmp_path / "model")


def test_any_module_added_to_the_projector_gets_its_initial_weights(toy, monkeypatch):
    class Deeper(Projector):
        def __init__(self, *sizes):
            super().__init__(*sizes)
            self.extra = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.LayerNorm(64))
            self.gain = torch.nn.Parameter(torch.full((64,), 0.25))
            self.register_buffer("offset", torch.full((64,), 3.0), persistent=persistent)

    monkeypatch.setattr("model.Projector", Deeper)
    parts, persistent = Parts(encoder=TINY_ENCODER, decoder=toy.config["text_config"], projector_width=10), True
    projector = assemble(parts, 0).build(CPU, torch.float32).projector
    linear, norm = projector.extra
    assert 0.1 < linear.bias.abs().max() <= 64**-0.5 and 0.1 < linear.weight.abs().max() <= 64**-0.5
    assert [x.unique().item() for x in (norm.weight, projector.gain, projector.offset)] == [1, 0.25, 3]
    persistent = False
    with pytest.raises(InputError, match="projector.offset must be persistent"):
        assemble(parts, 0)
