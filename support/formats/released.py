"""A model's folder, in the layout of the released Apriel Voice: its config, its tokenizer and its tensors' names.

Reading gives `Files`, with the tensors still on disk. model.py builds the modules.
"""

import json
import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from support.formats import inputs, weights
from support.formats.config import InputError
from support.formats.tokenizer import AUDIO, Tokenizer, byte_tokenizer, read_tokenizer
from support.layers.architecture import DecoderConfig

SMALL_ENCODER, SMALL_DECODER = "openai/whisper-base", "HuggingFaceTB/SmolLM2-135M-Instruct"
FORMAT_VERSION = 1
# What a config.json means by leaving a key out. The last three keys are ours.
DEFAULTS: dict = {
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
VLLM_KEYS = "architectures", "auto_map", "vocab_size", "num_projector_layers"  # each save writes its own
AUDIO_PARTS = "audio_tower.", "multi_modal_projector."
Files = tuple[dict, Tokenizer, dict[str, weights.Stored]]  # config, tokenizer, tensors


@dataclass
class Parts:
    """A recipe's [model]: the `path` of a saved model, or the parts of a new one."""

    path: str | None = None
    encoder: str | dict | None = None  # a name or a folder; or a config.json as a table, for random weights
    decoder: str | dict | None = None
    projector_width: int = 4096
    pad_short_clips: bool = False  # as the released model does: 3 s of silence before a clip of under 2 s
    trim_silence: bool = False
    stack_factor: int = 8  # encoder frames in an audio token
    fit_encoder_norm: bool = True  # see Encoder.fit_norm

    def __post_init__(self) -> None:
        if self.path and any(getattr(self, field.name) != field.default for field in fields(self)[1:]):
            raise InputError("model.path names a saved model, which brings its own settings: remove the others")
        if not (self.path or self.is_complete()):
            raise InputError("[model] needs either a path, or an encoder and a decoder, or [model.voila] and a decoder")
        if self.projector_width < 2 or self.projector_width % 2:
            raise InputError("model.projector_width must be even and positive: SwiGLU halves it")
        if self.stack_factor < 1:
            raise InputError(f"model.stack_factor must be 1 or more, not {self.stack_factor}")

    def is_complete(self) -> bool:
        return bool(self.encoder and self.decoder)


def check_teacher(student: Any, teacher: Any) -> None:
    """A KL compares two models token by token."""
    ours, theirs = (
        (model.tokenizer.controls, model.decoder.config.vocab_size, model.decoder.config.softcap)
        for model in (student, teacher)
    )
    if ours != theirs:
        raise InputError("the teacher must have the student's vocabulary and logit softcap")


def decoder_prefix(config: dict) -> str:
    nested = "text_config" in config["text_config"]  # a multimodal checkpoint holds its text part one level down
    return "language_model.model." + "language_model." * nested


def name_of(model: Any, name: str) -> str:
    """A tensor's name in our modules -> in the folder. Under `language_model.`, the backbone keeps its own names."""
    prefixes = {
        "encoder.": "audio_tower.",
        "projector.": "multi_modal_projector.",
        "vision.": "language_model.model.",
        "decoder.lm_head.": "language_model.lm_head.",
        "decoder.": decoder_prefix(model.config),
        "": "",
    }
    ours = next(prefix for prefix in prefixes if name.startswith(prefix))
    return prefixes[ours] + name.removeprefix(ours)


def named_tensors(model: Any) -> Iterator[tuple[str, Tensor]]:
    state = model.state_dict(keep_vars=True)
    kept = {id(tensor) for tensor in state.values()}
    for name, buffer in model.named_buffers():
        if id(buffer) not in kept:  # a model is built on the meta device, so this one would hold stray memory
            raise InputError(f"the buffer {name} must be persistent, or it is neither initialised nor saved")
    return ((name_of(model, name), tensor.detach()) for name, tensor in state.items())


def check_all_used(model: Any, tensors: Iterable[str]) -> None:
    """A tensor with no place in the model, such as a bias or one more layer, means that it would answer wrongly."""
    # Old checkpoints store what Rope computes, and Gemma's own encoder of sound gives way to ours.
    spare = [r"\.rotary_emb\.inv_freq$", r"\.(audio_tower|embed_audio)\."]
    if not model.sees:
        spare.append(r"\.(vision_tower|embed_vision)\.")
    if not model.hears:
        spare += [f"^{part}" for part in AUDIO_PARTS]
    for name in sorted(set(tensors) - dict(named_tensors(model)).keys()):
        if not re.search("|".join(spare), name):
            raise InputError(f"the checkpoint has a tensor {name}, but its config.json gives that no place")


def model_type(name: str | Path) -> str | None:
    return weights.read_config(weights.fetch(name, ["config.json"])).get("model_type")


def open_encoder(folder: Path, prefix: str = "") -> dict[str, weights.Stored]:
    """A Whisper's encoder. A bare WhisperModel names it `encoder`, and one with a head `model.encoder`."""
    tensors = {name.removeprefix("model."): x for name, x in weights.open_tensors(folder).items()}
    return {prefix + name.removeprefix("encoder."): x for name, x in tensors.items() if name.startswith("encoder.")}


def open_backbone(folder: Path) -> dict[str, weights.Stored]:
    tensors = weights.open_tensors(folder)
    is_bare = not any(name.startswith("model.") for name in tensors)  # such as a LlamaModel, which has no head
    return {"language_model." + "model." * is_bare + name: x for name, x in tensors.items()}


def with_encoder(files: Files, name: str) -> Files:
    config, tokenizer, tensors = files
    folder = weights.fetch(name)
    config = config | {"audio_config": weights.read_config(folder)}
    return config, tokenizer, open_encoder(folder, "audio_tower.") | tensors


def settle_head(files: Files) -> Files:
    """A config may say that the head is tied, and the checkpoint store one anyway. Do as `transformers` does."""
    config, _, tensors = files
    head_name, table_name = "language_model.lm_head.weight", decoder_prefix(config) + "embed_tokens.weight"
    if head_name not in tensors or not DecoderConfig.from_hf(config["text_config"]).tied:
        return files
    tensors.setdefault(table_name, tensors[head_name])  # a tied pair may be stored under either name
    if tensors[table_name][:].equal(tensors[head_name][:]):
        del tensors[head_name]
        return files
    backbone = config["text_config"]
    backbone["tie_word_embeddings"] = backbone.get("text_config", backbone)["tie_word_embeddings"] = False
    return files


def read(name: str | Path, kind: str = DEFAULTS["model_type"]) -> Files:
    """A saved model or a run's checkpoint whose model_type is `kind`, or a bare text backbone."""
    folder = weights.fetch(name)
    config = weights.read_config(folder)
    if config.get("model_type") != kind:
        if "format_version" in config:
            raise InputError(f"{name} is a {config['model_type']} model, and this needs one of type {kind}")
        return settle_head((DEFAULTS | {"text_config": config}, read_tokenizer(folder), open_backbone(folder)))
    config = DEFAULTS | {key: value for key, value in config.items() if key not in VLLM_KEYS}
    if config["format_version"] > FORMAT_VERSION:
        raise InputError(f"{name} has format version {config['format_version']}: it needs a newer nanovoice")
    if config["projector_act"] != "swiglu":
        raise InputError(f"{name}: projector_act {config['projector_act']!r} is not implemented")
    if contents := config.pop("checkpoint", None):
        return config, read_tokenizer(folder), read_checkpoint(folder, config, **contents)
    # The layout lets a folder leave out its frozen parts, and name their repositories instead.
    text_id, audio_id = config.pop("text_model_id", None), config.pop("audio_model_id", None)
    tensors = weights.open_tensors(folder)
    if text_id:
        backbone_config, _, backbone = read(text_id)
        config["text_config"], tensors = backbone_config["text_config"], backbone | tensors
    files = settle_head((config, read_tokenizer(folder), tensors))
    return with_encoder(files, audio_id) if audio_id else files


def read_checkpoint(folder: Path, config: dict, parts: dict, files: list[str]) -> dict[str, weights.Stored]:
    """A checkpoint holds what its run has learnt. That is laid over the parts that the run began with."""
    for file in files:
        if not (folder / file).exists():  # or the untrained weights would show through
            raise InputError(f"{folder / file} is missing")
    tensors: dict[str, weights.Stored] = {}
    for key, part in parts.items():
        name = part["name"]
        if (os.path.isabs(name) and not os.path.exists(name)) or inputs.model_digest(name) != part["digest"]:
            cure = "restore it, or give its new place in the checkpoint's config.json"
            raise InputError(f"{folder} takes its frozen weights from {name}, which has changed or gone; {cure}")
        if key == "path":
            tensors |= read(name, config["model_type"])[2]
        elif key == "decoder":
            tensors |= {name: x for name, x in read(name)[2].items() if not name.startswith(AUDIO_PARTS)}
        else:
            tensors |= open_encoder(weights.fetch(name), "audio_tower.")
    if (folder / "frozen").exists():
        tensors |= weights.open_tensors(folder / "frozen")
    for name, tensor in weights.open_tensors(folder).items():
        if not name.endswith((".exp_avg", ".exp_avg_sq", ".momentum_buffer")):  # the optimizers' moments
            tensors[name_of(SimpleNamespace(config=config), name)] = tensor
    return tensors


def read_parts(parts: Parts) -> Files:
    """A new model, with the tensors of those parts that are pretrained."""
    files: Files = DEFAULTS | {"text_config": parts.decoder}, byte_tokenizer(), {}
    if isinstance(parts.decoder, str):
        config, tokenizer, tensors = read(parts.decoder)
        # If that is a saved model, its encoder and its projector must not take the new ones' places.
        files = config, tokenizer, {name: x for name, x in tensors.items() if not name.startswith(AUDIO_PARTS)}
    if isinstance(parts.encoder, str):
        files = with_encoder(files, parts.encoder)
    config, tokenizer, _ = files
    if isinstance(parts.encoder, dict):
        config["audio_config"] = parts.encoder
    config |= {key: getattr(parts, key) for key in ("stack_factor", "pad_short_clips", "trim_silence")}
    config |= {"hidden_size": parts.projector_width, "audio_token_index": tokenizer.controls[AUDIO]}
    return files


@contextmanager
def new_folder(folder: Path) -> Iterator[Path]:
    """Yield a scratch folder that becomes `folder` in one step, so that a kill never leaves half a model."""
    if folder.exists():
        raise InputError(f"{folder} exists already")
    scratch = folder.with_name(f".partial-{folder.name}")
    shutil.rmtree(scratch, ignore_errors=True)
    try:
        scratch.mkdir(parents=True)
        yield scratch
        for path in filter(Path.is_file, scratch.rglob("*")):
            with path.open("rb") as file:
                os.fsync(file)  # a run's last checkpoint is removed next
    except OSError as error:
        shutil.rmtree(scratch, ignore_errors=True)
        raise OSError(f"could not write {folder}: {error}") from None
    scratch.rename(folder)


def list_audio_token(folder: Path) -> None:
    """If tokenizer_config.json lists the added tokens, `transformers` ignores any other that tokenizer.json has."""
    path = folder / "tokenizer_config.json"
    if path.exists() and "added_tokens_decoder" in (settings := json.loads(path.read_bytes())):
        index = read_tokenizer(folder).controls[AUDIO]
        settings["added_tokens_decoder"].setdefault(str(index), {"content": AUDIO, "special": True})
        path.write_text(json.dumps(settings, indent=1))


def write_for_vllm(folder: Path, config: dict) -> dict:
    """Write the processor that vLLM asks the folder for, and return what it needs in config.json."""
    code, encoder = Path(__file__).with_name("for_vllm.py"), config["audio_config"]
    shutil.copyfile(code, folder / code.name)
    list_audio_token(folder)
    if not (folder / "tokenizer.json").exists():
        print("vLLM will not load this model: a decoder from scratch has no tokenizer.json", file=sys.stderr)
    classes = {"AutoConfig": "for_vllm.SpeechConfig", "AutoProcessor": "for_vllm.SpeechProcessor"}
    processor = {key: config[key] for key in ("trim_silence", "pad_short_clips", "stack_factor")}
    processor |= {"audio_context_size": 2 * encoder.get("max_source_positions", 1500)}
    processor |= {"processor_class": "SpeechProcessor", "auto_map": classes}
    spectrogram = {"feature_extractor_type": "WhisperFeatureExtractor", "feature_size": encoder["num_mel_bins"]}
    (folder / "processor_config.json").write_text(json.dumps(processor, indent=1))
    (folder / "preprocessor_config.json").write_text(json.dumps(spectrogram, indent=1))

    # UltravoxModel comes first: vLLM 0.36 lacks the other, and takes an unknown "...Model" for an embedding model.
    # AprielVoiceModel pads short clips itself, which is right only if we pad too, or trim that silence off again.
    may_pad = config["pad_short_clips"] or config["trim_silence"]
    return {
        "architectures": ["UltravoxModel", "AprielVoiceModel"] if may_pad else ["UltravoxModel"],
        "auto_map": classes,
        "vocab_size": DecoderConfig.from_hf(config["text_config"]).vocab_size,
        "num_projector_layers": 0,  # Ultravox's name for a projector with no transformer in it
    }


def write(folder: Path, config: dict, tensors: Iterable[tuple[str, Tensor]], tools: list[dict] | None) -> None:
    if config["model_type"] == DEFAULTS["model_type"] and not config.get("audio_config"):
        # A bare backbone goes out as transformers would have saved it.
        config, tensors = config["text_config"], ((name.removeprefix("language_model."), x) for name, x in tensors)
    elif config["model_type"] == DEFAULTS["model_type"]:
        config = config | write_for_vllm(folder, config)
    weights.write(tensors, folder)
    (folder / "config.json").write_text(json.dumps(config | ({"tools": tools} if tools else {}), indent=1))
