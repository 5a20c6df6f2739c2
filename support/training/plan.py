"""`train.py --dry-run`: will this recipe fit these machines, and how long will it take?

It reads configs, and no weights or data. The model is built on the meta device, so the parameters are counted
exactly. Activations and time are estimates: the formulas below are all there is to them.

Shapes: T tokens of a pack, D decoder width, V vocabulary.
"""

import json
import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import torch

from losses import GPU_CHUNK_ROWS
from model import Blueprint, SpeechModel
from support.formats import weights
from support.formats.config import ROOT, InputError
from support.formats.released import DEFAULTS, Parts
from support.formats.tokenizer import byte_tokenizer
from support.layers.architecture import DecoderConfig
from support.training import metrics, parallel
from support.training.recipe import Recipe, read_recipe

RECIPES = ROOT / "recipes"
GIB = 2**30
OVERHEAD = 4 * GIB  # CUDA, NCCL's buffers, and gaps in the allocator
# Without the data, we take the paper's stage two: the share of tokens that bear loss, and tokens in an example.
SUPERVISED, CONTEXT = 0.15, 1000


@dataclass
class Machines:
    nodes: int = 1
    gpus: int = 1  # of each node
    gpu_gib: float = 80
    mfu: float = 0.1

    def __post_init__(self) -> None:
        if not (self.nodes > 0 and self.gpus > 0 and self.gpu_gib > 0 and 0 < self.mfu <= 1):
            raise InputError("--nodes, --gpus and --gpu-gib must be positive, and --mfu a fraction such as 0.2")


def part_config(part: str | dict | None) -> dict:
    """A part's config.json. The sizes of those that our recipes name are on file, so they need no network."""
    if not isinstance(part, str):
        return part or {}
    known = json.loads((RECIPES / "sizes.json").read_bytes())
    return known.get(part) or weights.read_config(weights.fetch(part, ["config.json"]))


def model_config(parts: Parts) -> dict:
    if not parts.path:
        sizes = {"text_config": part_config(parts.decoder), "audio_config": part_config(parts.encoder)}
        return DEFAULTS | sizes | {"hidden_size": parts.projector_width, "stack_factor": parts.stack_factor}
    # Stage two can be planned before stage one has run: recipes/NAME.toml says what runs/NAME/model will be.
    earlier = RECIPES / f"{Path(parts.path).parent.name}.toml"
    if not Path(parts.path).exists() and earlier.exists():
        return model_config(read_recipe(earlier).model)
    config = part_config(parts.path)
    if config.get("model_type") != DEFAULTS["model_type"]:
        return DEFAULTS | {"text_config": config}
    named = {f"{key}_config": part_config(name) for key in ("text", "audio") if (name := config.get(f"{key}_model_id"))}
    return DEFAULTS | config | named


def on_meta(config: dict) -> SpeechModel:
    return Blueprint(config, byte_tokenizer(), {}).on_meta()


def layer_values(config: DecoderConfig) -> int:
    """About how many values a layer keeps of each token, for the backward pass."""
    attention = 3 * config.heads * max(layer.head_dim for layer in config.layers)
    experts = config.top_k * (config.hidden_size + 3 * config.expert_size)
    return 6 * config.hidden_size + attention + 3 * config.intermediate_size + experts


def teacher_memory(teacher: SpeechModel, recipe: Recipe, size: int) -> dict[str, float]:
    """Bytes by purpose. `size` is the bytes of one value."""
    return {
        "weights": size * sum(parameter.numel() for parameter in teacher.parameters()),
        "activations": size * recipe.pack_tokens * layer_values(teacher.decoder.config),
    }


def student_memory(student: SpeechModel, recipe: Recipe, size: int, students: int) -> dict[str, float]:
    config, T = student.decoder.config, recipe.pack_tokens
    whole = [p for name, p in student.named_parameters() if parallel.stays_whole(name)]
    sharded = [p for name, p in student.named_parameters() if not parallel.stays_whole(name)]
    layer = max(sum(p.numel() for p in layer.parameters()) for layer in student.decoder.layers)
    rest = sum(p.numel() for p in sharded) - sum(p.numel() for p in student.decoder.layers.parameters())
    if students > 1:
        # Gathered: the embeddings, and three layers on their way. Of each, one whole gradient, and its fp32 copy.
        working = size * (rest + 3 * layer) + (size + 4) * (rest + layer) * recipe.trains_decoder
    else:
        working = sum(size * p.numel() for p in sharded if p.element_size() != size)
    kept = config.hidden_size if recipe.activation_checkpointing else layer_values(config)
    logits = min(GPU_CHUNK_ROWS, T) * config.vocab_size * (1 + recipe.distils)
    head = student.decoder.head
    return {
        "weights": sum(p.nbytes for p in whole) + sum(p.nbytes for p in sharded) / students,
        "gradients and AdamW": 3 * sum(p.nbytes for p in sharded if p.requires_grad) / students,
        "working copies": working,
        "activations": size * T * (len(config.layers) * kept + 2 * layer_values(config)),
        "loss": size * logits + 4 * head.numel() * head.requires_grad,
        "frame cache": recipe.frame_cache_gib * 2**30 * (recipe.caches_frames and student.hears),
    }


def forward_seconds(model: SpeechModel, T: int, machines: Machines) -> float:
    flops = metrics.forward_flops(model.decoder.config, T, SUPERVISED * T, min(T, CONTEXT))
    return flops / (machines.mfu * metrics.H100_FLOPS)


def dry_run(recipe: Recipe, machines: Machines, teachers: int) -> None:
    """Print the plan, and raise InputError if it cannot work."""
    if type(recipe) is not Recipe:
        raise InputError("a dry run has formulas only for Apriel Voice; time a few steps with --steps")
    recipe.check_teachers(teachers)
    teacher_of = parallel.assign(machines.nodes * machines.gpus, machines.gpus, teachers)
    students, dtype = len(teacher_of), torch.float32 if recipe.precision == "fp32" else torch.bfloat16
    student = recipe.set_trainable(on_meta(model_config(recipe.model)), dtype)
    teacher_config = model_config(Parts(recipe.teacher)) if recipe.teacher else student.config
    teacher = on_meta(teacher_config | {"audio_config": None})

    roles = {"student": student_memory(student, recipe, dtype.itemsize, students)}
    if teachers:
        roles["student"]["teacher's head"] = dtype.itemsize * teacher.decoder.head.numel()
        roles["teacher"] = teacher_memory(teacher, recipe, dtype.itemsize)
    elif recipe.distils and not recipe.teaches_itself:
        roles["student"]["teacher"] = teacher_memory(teacher, recipe, dtype.itemsize)["weights"]
    counts = [parameter.numel() for parameter in student.parameters()]
    trained = sum(parameter.numel() for parameter in student.parameters() if parameter.requires_grad)
    print(f"{sum(counts):,} parameters, of which {trained:,} learn")
    print(f"{machines.nodes} node(s) of {teachers} teacher(s) + {machines.gpus - teachers} student(s)")
    for role, memory in roles.items():
        memory["overhead"] = OVERHEAD
        print(f"\neach {role}: {sum(memory.values()) / GIB:.1f} of {machines.gpu_gib:g} GiB")
        print("\n".join(f"{size / GIB:8.1f}  {purpose}" for purpose, size in memory.items()))
    for role, memory in roles.items():
        if sum(memory.values()) > machines.gpu_gib * GIB:
            cures = "more students, --teachers, smaller pack_tokens or activation_checkpointing"
            cure = f"try {cures}" if role == "student" else "each holds the whole backbone, so it needs a larger GPU"
            raise InputError(f"a {role} needs more than {machines.gpu_gib:g} GiB: {cure}")

    print_time(recipe, machines, student, teacher, teacher_of)


def print_time(
    recipe: Recipe, machines: Machines, student: SpeechModel, teacher: SpeechModel, teacher_of: dict
) -> None:
    students, ahead = len(teacher_of), None not in teacher_of.values()
    packs = math.ceil(recipe.packs_per_step / students)
    distilled = sum(source.weight for source in recipe.sources if source.kl) / sum(s.weight for s in recipe.sources)
    training = packs * metrics.passes(recipe) * forward_seconds(student, recipe.pack_tokens, machines)
    unit = recipe.pack_tokens if recipe.teaches_itself and not ahead else recipe.teacher_tokens
    padded = math.ceil(distilled * recipe.pack_tokens / unit) * unit
    teaching = packs * forward_seconds(teacher, padded, machines) if padded else 0
    if ahead:  # the busiest teacher sets the pace
        teaching *= max(Counter(teacher_of.values()).values())
    step = max(training, teaching) if ahead else training + teaching
    tokens = recipe.pack_tokens * recipe.packs_per_step
    print(f"\na step: {tokens:,} tokens in {step:.2f} s (training {training:.2f} s, teaching {teaching:.2f} s)")
    if idle := packs * students - recipe.packs_per_step:
        print(f"{idle} student(s) sit out a pack in each step: packs_per_step is not a multiple of {students}")
    print(f"the run: {recipe.steps * tokens:,} tokens in about {recipe.steps * step / 3600:.1f} hours")
    print(f"The times assume {machines.mfu:.0%} of an H100's peak; give --mfu the figure from a short run's log.")
