"""Everything that a training run can be told. A recipe is this dataclass, written as TOML."""

import difflib
import math
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import torch

from config import InputError, located, read_toml
from conversation import expect, parse_tool
from data import Source
from model import SpeechModel
from parts import Parts

TRAINABLE = "projector", "decoder", "audio_transformer", "voice_projector"  # the last two are Voila's


@dataclass
class Recipe:
    model: Parts
    sources: list[Source]
    steps: int
    learning_rate: float
    # Prefixes of the parameters that learn: ["projector"] is stage one, ["projector", "decoder"] stage two.
    train: list[str] = field(default_factory=lambda: ["projector"])
    projector_learning_rate: float | None = None  # if it differs from the decoder's
    muon: bool = False  # for the matrices in a decoder's layers: from scratch, it learns far more from few examples
    code_noise: float = 0.0  # for Voila: the share of its own past codes that it reads wrong, as it will in use
    warmup: float = 0.2  # of the steps
    final_rate: float = 0.1  # of the peak
    clip_norm: float = 1.0
    pack_tokens: int = 1024
    packs_per_step: int = 1  # over all students; a student with several accumulates their gradients
    seed: int = 42
    teacher: str | None = None  # by default, the backbone that the run starts from
    tools: str | None = None  # a JSON list, saved with the model as what generate.py and the page offer it

    # These change how the work is done, and not what is learnt, so they may differ when a run resumes.
    precision: str = "auto"
    activation_checkpointing: bool = False
    save_every: int = 100
    tensorboard: bool = False

    def __post_init__(self) -> None:
        positive = "steps learning_rate projector_learning_rate clip_norm pack_tokens packs_per_step save_every"
        for name in positive.split():
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise InputError(f"{name} must be positive, not {value}")
        if not (0 <= self.warmup <= 1 and 0 <= self.final_rate <= 1 and 0 <= self.code_noise <= 1 and self.seed >= 0):
            raise InputError("warmup, final_rate and code_noise are fractions from 0 to 1, and seed is not negative")
        if self.precision not in ("auto", "bf16", "fp32"):
            raise InputError(f'precision must be "auto", "bf16" or "fp32", not {self.precision!r}')
        if not self.sources or len({source.name for source in self.sources}) < len(self.sources):
            raise InputError("a recipe needs at least one [[sources]], each with its own name")
        if not self.train or not all(prefix.split(".")[0] in TRAINABLE for prefix in self.train):
            raise InputError(f"train must list {', '.join(TRAINABLE)} or parts of them, not {self.train}")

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
    def teacher_tokens(self) -> int:
        """A GPU pads text views to a multiple of this. They hold only the distilled part of a pack."""
        return math.ceil(self.pack_tokens / 2)

    def check_teachers(self, teachers: int) -> None:
        if teachers and not self.distils:
            raise InputError("no source has a kl coefficient, so teachers would have nothing to do: drop --teachers")

    def thaw(self, model: SpeechModel, dtype: torch.dtype) -> SpeechModel:
        """Freeze the model in `dtype`, but for what `train` names."""
        parameters = dict(model.to(dtype).requires_grad_(False).named_parameters())
        for prefix in self.train:
            if not (names := [name for name in parameters if f"{name}.".startswith(f"{prefix}.")]):
                guesses = difflib.get_close_matches(prefix, dict(model.named_modules()), n=1) or ["decoder"]
                raise InputError(f"train: the model has no parameters under {prefix}; did you mean {guesses[0]}?")
            for name in names:
                parameters[name].requires_grad_(True)
        for part in {prefix.split(".")[0] for prefix in self.train}:
            model.get_submodule(part).float()  # small updates would round away in bf16
        return model

    def identity(self) -> dict:
        """What must be the same for a run to be the same run."""
        free = ("precision", "activation_checkpointing", "save_every", "tensorboard")
        return {name: value for name, value in asdict(self).items() if name not in free}


def read_recipe(path: Path, steps: int | None = None) -> Recipe:
    recipe = read_toml(Recipe, path)
    return recipe if steps is None else replace(recipe, steps=steps)


def read_tools(path: Path) -> list[dict]:
    with located(str(path)):
        return [parse_tool(tool) for tool in expect(path.read_text("utf-8-sig"), list, "the tools", encoded=True)]
