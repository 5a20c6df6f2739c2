"""Where a model comes from and where it goes: pretrained parts, saved folders, and the released layout.

A `Blueprint` is a model that has not been built yet: its config, its tokenizer, and its tensors, still on
disk and under the released Apriel Voice names. The modules are first made without memory, on the meta
device, so that training can shard them before any weight is read.
"""

if __name__ == "__main__":
    import flags

    flags.check("store")

import ctypes
import functools
import json
import platform
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

import weights
from config import InputError, cli
from model import SpeechModel
from tokenizer import Tokenizer, read_tokenizer
from voila import VOILA, VoilaModel

SMALL_ENCODER, SMALL_DECODER = "openai/whisper-base", "HuggingFaceTB/SmolLM2-135M-Instruct"
FORMAT_VERSION = 1
# What a config.json means by leaving a key out. The last three keys are ours.
RELEASED: dict = {
    "model_type": "aprielvoice",
    "hidden_size": 4096,
    "stack_factor": 8,
    "norm_init": 0.4,
    "projector_act": "swiglu",
    "projector_ln_mid": False,
    "pad_short_clips": True,
    "trim_silence": False,
    "format_version": FORMAT_VERSION,
}


@dataclass
class Blueprint:
    config: dict
    tokenizer: Tokenizer
    tensors: dict[str, weights.Stored]
    voices: Path = Path("voices")  # Voila's library

    def skeleton(self) -> SpeechModel:
        with torch.device("meta"):
            if self.config["model_type"] == VOILA:
                return VoilaModel(self.config, self.tokenizer, self.voices)
            return SpeechModel(self.config, self.tokenizer)

    def fill(self, model: SpeechModel, device: torch.device) -> SpeechModel:
        weights.fill(released_names(model.to_empty(device=device)), self.tensors)
        return model

    def build(self, device: torch.device, dtype: torch.dtype) -> SpeechModel:
        """The frozen model, whole, on one device."""
        return self.fill(self.skeleton().to(dtype).requires_grad_(False), device).eval()

    def backbone(self) -> "Blueprint":
        return Blueprint(self.config | {"audio_config": None}, self.tokenizer, self.tensors)


def released_names(model: SpeechModel) -> Iterator[tuple[str, Tensor]]:
    """The model's tensors, named as in the released layout. Inside `language_model.` the backbone keeps its own."""
    nested = "text_config" in model.config["text_config"]  # a multimodal checkpoint holds its text part one level down
    prefixes = {
        "encoder.": "audio_tower.",
        "projector.": "multi_modal_projector.",
        "vision.": "language_model.model.",
        "decoder.lm_head.": "language_model.lm_head.",
        "decoder.": "language_model.model." + "language_model." * nested,
        "": "",
    }
    for name, tensor in model.state_dict().items():
        ours = next(prefix for prefix in prefixes if name.startswith(prefix))
        yield prefixes[ours] + name.removeprefix(ours), tensor


def open_part(folder: Path, theirs: str, ours: str) -> dict[str, weights.Stored]:
    tensors = weights.open_tensors(folder)
    return {ours + name.removeprefix(theirs): tensor for name, tensor in tensors.items() if name.startswith(theirs)}


def with_encoder(blueprint: Blueprint, name: str) -> Blueprint:
    folder = weights.fetch(name)
    config = blueprint.config | {"audio_config": weights.read_config(folder)}
    return Blueprint(
        config, blueprint.tokenizer, open_part(folder, "model.encoder.", "audio_tower.") | blueprint.tensors
    )


def open_model(name: str | Path) -> Blueprint:
    """A saved model or a bare text backbone, by folder or by Hugging Face name."""
    folder = weights.fetch(name)
    config = weights.read_config(folder)
    if config.get("model_type") not in (RELEASED["model_type"], VOILA):
        return Blueprint(
            RELEASED | {"text_config": config}, read_tokenizer(folder), open_part(folder, "", "language_model.")
        )
    config = RELEASED | config
    if config["format_version"] > FORMAT_VERSION:
        raise InputError(f"{name} has format version {config['format_version']}: it needs a newer nanovoice")
    if config["projector_act"] != "swiglu":
        raise InputError(f"{name}: projector_act {config['projector_act']!r} is not implemented")
    if config.get("codec") == "./codec":
        config["codec"] = str(folder / "codec")
    # The layout lets a folder leave out its frozen parts, and name their repositories instead.
    text_id, audio_id = config.pop("text_model_id", None), config.pop("audio_model_id", None)
    blueprint = Blueprint(config, read_tokenizer(folder), weights.open_tensors(folder), folder / "voices")
    if text_id:
        backbone = open_model(text_id)
        config["text_config"], blueprint.tensors = backbone.config["text_config"], backbone.tensors | blueprint.tensors
    return with_encoder(blueprint, audio_id) if audio_id else blueprint


def is_voila(name: str | Path) -> bool:
    return weights.read_config(weights.fetch(name, ["config.json"])).get("model_type") == VOILA


@functools.cache
def keep_freed_memory() -> None:
    """glibc would hand each step's tensors back to the system, and fresh pages cost more than most of their uses."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # constants of malloc.h
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)


def hardware(precision: str = "auto") -> tuple[torch.device, torch.dtype]:
    """A GPU if there is one, and bf16 wherever the hardware multiplies it natively."""
    cuda = torch.cuda.is_available()
    if not cuda:
        keep_freed_memory()
    torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN plans anew for each length, and ours never stay the same
    native = torch.cuda.is_bf16_supported(False) if cuda else torch.cpu._is_avx512_bf16_supported()
    bf16 = precision == "bf16" or (precision == "auto" and native)
    return torch.device("cuda" if cuda else "cpu"), torch.bfloat16 if bf16 else torch.float32


def load(name: str | Path, precision: str = "auto") -> SpeechModel:
    return open_model(name).build(*hardware(precision))


def save(model: SpeechModel, folder: Path | None, tools: list[dict] | None = None) -> None:
    """Write a new folder, all or nothing. If the model is sharded every rank calls this, and one names a folder."""
    if folder is None:
        return weights.write(released_names(model), None)
    if folder.exists():
        raise InputError(f"{folder} exists already")
    scratch = folder.with_name(f".partial-{folder.name}")
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(parents=True)
    config, tensors = model.config, released_names(model)
    if isinstance(model, VoilaModel):
        shutil.copytree(model.library.folder, scratch / "voices")
        if Path(config["codec"]).is_dir():  # one that was trained here travels with the model
            shutil.copytree(config["codec"], scratch / "codec", ignore=shutil.ignore_patterns("*.flac", "*.jsonl"))
            config = config | {"codec": "./codec"}
    elif not model.hears:  # a bare backbone goes out as transformers would have saved it
        config, tensors = config["text_config"], ((name.removeprefix("language_model."), t) for name, t in tensors)
    weights.write(tensors, scratch)
    model.tokenizer.save(scratch)
    (scratch / "config.json").write_text(json.dumps(config | ({"tools": tools} if tools else {}), indent=1))
    scratch.rename(folder)


def main(model: str, out: Path, /) -> None:
    """Write a saved model's trained backbone, without its ears, as a folder that transformers loads."""
    if is_voila(model):
        raise InputError(f"{model} is a Voila model, whose backbone has codes in its vocabulary and cannot stand alone")
    save(open_model(model).backbone().build(torch.device("cpu"), torch.float32), out)


if __name__ == "__main__":
    cli(main)
