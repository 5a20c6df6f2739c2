"""Everything that a training run can be told. A recipe is this dataclass, written as TOML."""

import difflib
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

import torch

from data import Mixture, Source, make_example
from model import Blueprint, SpeechModel, assemble, open_model
from support.formats import released
from support.formats.audio import MAX_SECONDS
from support.formats.chat import Chat
from support.formats.config import InputError, build, located, read_table
from support.formats.conversation import expect, parse_tool
from support.formats.released import Parts
from support.training.overrides import overridden

# These change how the work is done, and not what is learnt, so they may differ when a run resumes.
FREE: tuple[str, ...] = "precision", "activation_checkpointing", "save_every", "tensorboard"
FREE += "loader_workers", "frame_cache_gib", "max_bad_rows"
FREE += "keep_checkpoints", "export_bf16", "validation", "validate_every"


@dataclass
class HeldOut:
    """One of a recipe's [[validation]] sources."""

    name: str
    path: str
    rows: int = 128  # at most

    def __post_init__(self) -> None:
        if self.rows < 1:
            raise InputError(f"validation {self.name}: rows must be positive, not {self.rows}")


@dataclass
class Recipe:
    TRAINABLE = ["projector", "decoder"]

    model: Parts
    sources: list[Source]
    steps: int
    learning_rate: float
    # Prefixes of the parameters that learn: ["projector"] is stage one, ["projector", "decoder"] stage two.
    # They may have wildcards, as in "decoder.layers.*.self_attn".
    train: list[str] = field(default_factory=lambda: ["projector"])
    projector_learning_rate: float | None = None  # if it differs from the decoder's
    muon: bool = False  # for the matrices in a decoder's layers: from scratch, it learns far more from few examples
    loss: str = "fused"  # or "plain", for losses.plain_mixture_loss, which is the one to edit
    warmup: float = 0.2  # of the steps
    final_rate: float = 0.1  # of the peak
    clip_norm: float = 1.0
    pack_tokens: int = 1024
    packs_per_step: int = 1  # over all students; a student with several accumulates their gradients
    seed: int = 42
    teacher: str | None = None  # by default, the backbone that the run starts from
    tools: str | None = None  # a JSON list, saved with the model as what generate.py and the page offer it
    precision: str = "auto"
    activation_checkpointing: bool = False
    save_every: int = 100
    keep_checkpoints: bool = True  # once the run is finished, so that it can be extended just where it was
    export_bf16: bool = False  # or else what was trained is saved in fp32
    validation: list[HeldOut] = field(default_factory=list)
    validate_every: int = 100
    tensorboard: bool = False
    loader_workers: int | None = None  # for each student. By default 0 on a CPU, and up to 8 beside a GPU.
    frame_cache_gib: float = 2.0  # on each student's device, for the encoder's frames of clips that are not augmented
    max_bad_rows: int = 100  # that the run skips

    def __post_init__(self) -> None:
        positive = "steps learning_rate projector_learning_rate clip_norm pack_tokens packs_per_step save_every"
        for name in *positive.split(), "validate_every":
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise InputError(f"{name} must be positive, not {value}")
        for name in "loader_workers", "frame_cache_gib", "max_bad_rows":
            if (value := getattr(self, name)) is not None and not 0 <= value < math.inf:
                raise InputError(f"{name} must be 0 or more, not {value}")
        if not (0 <= self.warmup <= 1 and 0 <= self.final_rate <= 1 and self.seed >= 0):
            raise InputError("warmup and final_rate are fractions from 0 to 1, and seed is not negative")
        if self.loss not in ("fused", "plain"):
            raise InputError(f'loss must be "fused" or "plain", not {self.loss!r}')
        if self.precision not in ("auto", "bf16", "fp32"):
            raise InputError(f'precision must be "auto", "bf16" or "fp32", not {self.precision!r}')
        if not self.sources or len({source.name for source in self.sources}) < len(self.sources):
            raise InputError("a recipe needs at least one [[sources]], each with its own name")
        if len({held_out.name for held_out in self.validation}) < len(self.validation):
            raise InputError("each [[validation]] needs its own name")
        if not self.train or not all(prefix.split(".")[0] in self.TRAINABLE for prefix in self.train):
            raise InputError(f"train must list {', '.join(self.TRAINABLE)} or parts of them, not {self.train}")

    @property
    def distils(self) -> bool:
        return any(source.kl for source in self.sources)

    @property
    def trains_decoder(self) -> bool:
        return any(prefix.startswith("decoder") for prefix in self.train)

    @property
    def teaches_itself(self) -> bool:
        """While the decoder is frozen it is the teacher, and needs no copy."""
        return not (self.trains_decoder or self.teacher)

    @property
    def caches_frames(self) -> bool:
        return self.frame_cache_gib > 0 and not all(source.augment for source in self.sources)

    @property
    def teacher_tokens(self) -> int:
        """A GPU pads text views to a multiple of this. They hold only the distilled part of a pack."""
        return math.ceil(self.pack_tokens / 2)

    def check_teachers(self, teachers: int) -> None:
        if teachers and not self.distils:
            raise InputError("no source has a kl coefficient, so teachers would have nothing to do: drop --teachers")

    def blueprint(self) -> Blueprint:
        return assemble(self.model, self.seed)

    def teacher_blueprint(self, student: Blueprint) -> Blueprint:
        if not (self.teacher and self.distils):
            return student.backbone()
        teacher = open_model(self.teacher).backbone()
        with located(self.teacher):
            released.check_teacher(student.on_meta(), teacher.on_meta())
        return teacher

    def mixture(self, model: SpeechModel) -> Mixture:
        make = partial(make_example, Chat(model), pack_tokens=self.pack_tokens)
        # The encoder makes 50 frames a second. The extra minute is for silence that trimming may take off.
        seconds = min(self.pack_tokens * model.config["stack_factor"] / 50 + 60, MAX_SECONDS)
        sizes = self.pack_tokens, self.packs_per_step
        return Mixture(
            self.sources,
            make,
            self.seed,
            *sizes,
            max_seconds=seconds,
            cache_frames=self.caches_frames,
            max_bad_rows=self.max_bad_rows,
        )

    def read_tools(self) -> list[dict] | None:
        if not self.tools:
            return None
        with located(self.tools):
            listed = expect(Path(self.tools).read_text("utf-8-sig"), list, "the tools", encoded=True)
            return [parse_tool(tool) for tool in listed]

    def set_trainable(self, model: SpeechModel, dtype: torch.dtype) -> SpeechModel:
        """Freeze the model in `dtype`, but for what `train` names."""
        parameters = dict(model.to(dtype).requires_grad_(False).named_parameters())
        for prefix in self.train:
            if not (names := [name for name in parameters if fnmatchcase(f"{name}.", f"{prefix}.*")]):
                guesses = difflib.get_close_matches(prefix, dict(model.named_modules()), n=1) or ["decoder"]
                raise InputError(f"train: the model has no parameters under {prefix}; did you mean {guesses[0]}?")
            for name in names:
                parameters[name].requires_grad_(True)
        for part in {prefix.split(".")[0] for prefix in self.train}:
            model.get_submodule(part).float()  # small updates would round away in bf16
        return model

    def identity(self) -> dict:
        """What must be the same for a run to be the same run."""
        return {name: value for name, value in asdict(self).items() if name not in FREE}


def read_recipe(
    path: Path, steps: int | None = None, kind: type[Recipe] = Recipe, overrides: Sequence[str] = ()
) -> Recipe:
    table = overridden(read_table(path), overrides)
    with located(f"{path}, with --set" if overrides else str(path)):
        recipe = build(kind, table)
    return recipe if steps is None else replace(recipe, steps=steps)


def model_type(path: Path, overrides: Sequence[str] = ()) -> str | None:
    """The type of the model that a recipe file trains, which decides what keys the file may have."""
    match overridden(read_table(path), overrides):
        case {"model": {"voila": _}}:
            return "voila"
        case {"model": {"path": str(saved)}} as table:
            with suppress(InputError):  # a missing model is reported when it is opened
                return released.model_type(saved)
            return "voila" if "audio_transformer" in str(table.get("train")) else None
    return None
