"""A checkpoint loads as `transformers` loads it, or is refused by name; and the Hub is asked for no more than that."""

import json
import shutil

import backbones
import pytest
import torch
import transformers
from fake_hub import hub as hub
from safetensors.torch import load_file, save_file

from generate import fuse
from model import assemble, load, save
from model import main as save_backbone
from support.formats import weights
from support.formats.config import InputError
from support.formats.released import Parts
from support.formats.tokenizer import byte_tokenizer
from support.layers.attention import KVCache

IDS = list(range(1, 20))
CPU = torch.device("cpu")


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "backbone").mkdir()
    byte_tokenizer().save(tmp_path / "backbone")
    return tmp_path / "backbone"


def edit(folder, change):
    tensors = {name: x.clone() for name, x in load_file(folder / weights.SINGLE).items()}
    save_file(change(tensors), folder / weights.SINGLE, {"format": "pt"})


@torch.no_grad()
def assert_loads_as_transformers(folder, prepare=lambda model: model):
    model, cache = prepare(load(folder, "fp32").cpu()), KVCache()
    ours = torch.cat([model.decoder.logits(model.extend([cache], [[token]])) for token in IDS])
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([IDS])).logits[0]
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    return model


@pytest.mark.parametrize("family", backbones.FAMILIES)
def test_fused_decoding_equals_transformers(family, folder):
    backbones.save(family, folder, 262)
    assert_loads_as_transformers(folder, fuse)


@pytest.mark.parametrize("family", ["qwen3", "gemma4"])
@pytest.mark.parametrize("head", ["own", "copy", "alone"])
def test_a_head_stored_under_a_tied_config(family, head, folder):
    def store_head(tensors):
        [name] = [name for name in tensors if name.endswith("embed_tokens.weight")]
        table = tensors.pop(name) if head == "alone" else tensors[name]
        return tensors | {"lm_head.weight": table + (head == "own") * torch.randn_like(table)}

    backbones.save(family, folder, 262)
    edit(folder, store_head)
    assert assert_loads_as_transformers(folder).decoder.config.tied == (head != "own")
    save_backbone(str(folder), folder.parent / "again")
    assert assert_loads_as_transformers(folder.parent / "again").decoder.config.tied == (head != "own")


def test_a_backbone_saved_without_its_head_and_with_rotary_frequencies_loads(folder):
    backbones.reference("qwen3", 262).model.save_pretrained(folder)
    edit(folder, lambda tensors: tensors | {"layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)})
    assert_loads_as_transformers(folder)


@pytest.mark.parametrize("shard_size", ["20KB", "1GB"])
def test_files_outside_the_index_are_ignored(folder, shard_size):
    model = backbones.reference("llama", 262)
    model.save_pretrained(folder, max_shard_size=shard_size)
    for name in "consolidated", "model.fp32-00001-of-00001", "old":
        save_file({name: 2 * x for name, x in model.state_dict().items()}, folder / f"{name}.safetensors")
    assert_loads_as_transformers(folder)


def test_a_missing_shard_or_a_tensor_in_two_files_is_refused(folder):
    backbones.reference("llama", 262).save_pretrained(folder, max_shard_size="20KB")
    shard = min(folder.glob("*.safetensors")).rename(folder / "moved.safetensors")
    with pytest.raises(InputError, match="model-00001-of.* is missing"):
        load(folder)
    (folder / weights.INDEX).unlink()
    shutil.copy(shard, folder / "old.safetensors")
    with pytest.raises(InputError, match="both in .*old.safetensors"):
        load(folder)


def test_an_adapter_beside_its_base_is_refused(folder):
    backbones.save("llama", folder, 262)
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA"}))
    with pytest.raises(InputError, match="holds an adapter"):
        load(folder)


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.0.self_attn.q_proj.bias",
        "model.layers.0.self_attn.q_norm.weight",
        "model.layers.2.input_layernorm.weight",
        "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight",
        "lm_head.bias",
    ],
)
def test_a_tensor_that_would_be_ignored_is_refused(folder, name):
    backbones.save("llama", folder, 262)
    edit(folder, lambda tensors: tensors | {name: torch.ones(48)})
    with pytest.raises(InputError, match=name):
        load(folder)


@pytest.mark.parametrize("kind", ["WhisperModel", "WhisperForConditionalGeneration", "WhisperForAudioClassification"])
def test_any_whisper_gives_its_encoder_even_to_a_decoder_that_came_with_another(kind, toy, tmp_path):
    sizes = dict(d_model=12, encoder_layers=1, decoder_layers=1, encoder_ffn_dim=8, decoder_ffn_dim=8)
    whisper = getattr(transformers, kind)(transformers.WhisperConfig(**sizes))
    whisper.save_pretrained(tmp_path / "whisper")
    save(toy, tmp_path / "saved")
    parts = Parts(encoder=str(tmp_path / "whisper"), decoder=str(tmp_path / "saved"), projector_width=10)
    ours = assemble(parts, 0).build(CPU, torch.float32).encoder
    torch.testing.assert_close(ours.state_dict(), getattr(whisper, "model", whisper).encoder.state_dict())


@pytest.mark.parametrize("shard_size", ["20KB", "1GB"])
def test_only_the_weights_that_are_read_are_fetched_and_only_once(hub, folder, shard_size):
    backbones.reference("llama", 262).save_pretrained(folder, max_shard_size=shard_size)
    needed = sorted(path.name for path in folder.iterdir())
    for name in "model.fp32-00001-of-00002.safetensors", "consolidated.safetensors", "pytorch_model.bin":
        (folder / name).write_text(name)
    commit = hub.publish(folder)
    assert [path.name for path in weights.fetch("lab/model", ["config.json"]).iterdir()] == ["config.json"]
    fetched = weights.fetch("lab/model")
    assert fetched.name == commit and sorted(path.name for path in fetched.iterdir()) == needed
    assert all(request.extensions["timeout"]["read"] for request in hub.requests)
    hub.requests.clear()
    assert weights.fetch("lab/model") == weights.fetch(f"lab/model@{commit}") == fetched
    assert not hub.requests


@pytest.mark.parametrize(
    "refusal, message",
    [("GatedRepo", "is gated: accept its terms"), ("RepoNotFound", "not a folder, nor on Hugging Face")],
)
def test_the_hubs_refusal_is_explained(hub, refusal, message):
    hub.refusal = refusal
    with pytest.raises(InputError, match=message):
        weights.fetch("lab/model")
