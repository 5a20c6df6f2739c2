"""`train.py --dry-run`: will this recipe fit these machines, and how long will it take?

The plan needs only configs. The model is built on the meta device, so the parameters are counted exactly.
Activations, host memory and time are estimates: the formulas below are all there is to them.

Shapes: T tokens of a pack, D decoder width, V vocabulary.
"""

import json
import math
import operator
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import combinations, islice, product
from pathlib import Path

import torch
from torch import Tensor, nn

from losses import GPU_CHUNK_ROWS
from model import Blueprint, SpeechModel
from support.formats import weights
from support.formats.audio import RATE
from support.formats.config import ROOT, InputError, build, read_table
from support.formats.released import DEFAULTS, Parts
from support.formats.tokenizer import byte_tokenizer
from support.layers.architecture import DecoderConfig
from support.training import checkpoint, metrics, parallel, startup
from support.training.recipe import Recipe
from support.training.startup import GIB

RECIPES = ROOT / "recipes"
OVERHEAD = 4 * GIB  # CUDA, NCCL's buffers, and gaps in the allocator
PROCESS = 6 * GIB  # of the host: torch, CUDA's libraries, the compiler, the corpora's indexes and the loader's workers
BATCHES_HELD = 4  # the one in use, the teacher's, and those that the loader has ready
NVLINK, LINK_USE = 450e9, 0.5  # bytes a second into an H100, and the share of a link's rate that we count on
# Without the data, we take the paper's stage two: the share of tokens that bear loss, and tokens in an example.
SUPERVISED, CONTEXT = 0.15, 1000


@dataclass
class Machines:
    nodes: int = 1
    gpus: int = 1  # of each node
    gpu_gib: float = 80
    mfu: float = 0.1
    host_gib: float = 1024
    network_gbps: float = 3200  # of each node: eight InfiniBand cards

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not value > 0:
                raise InputError(f"--{name.replace('_', '-')} must be positive")
        if self.mfu > 1:
            raise InputError("--mfu must be a fraction such as 0.2")


def part_config(part: str | dict | None) -> dict:
    """A part's config.json. The sizes of those that our recipes name are on file, so they need no network."""
    if not isinstance(part, str):
        return part or {}
    known = json.loads((RECIPES / "sizes.json").read_bytes())
    return known.get(part) or weights.read_config(weights.fetch(part, ["config.json"]))


def earlier_recipe(parts: Parts) -> Path | None:
    """Stage two can be planned before stage one has run: recipes/NAME.toml says what runs/NAME/model will be."""
    if not parts.path or Path(parts.path).exists():
        return None
    earlier = RECIPES / f"{Path(parts.path).parent.name}.toml"
    return earlier if earlier.exists() else None


def model_config(parts: Parts) -> dict:
    if not parts.path:
        sizes = {"text_config": part_config(parts.decoder), "audio_config": part_config(parts.encoder)}
        return DEFAULTS | sizes | {"hidden_size": parts.projector_width, "stack_factor": parts.stack_factor}
    if earlier := earlier_recipe(parts):
        return model_config(build(Parts, read_table(earlier)["model"]))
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


def slice_values(parameter: Tensor, students: int) -> int:
    """FSDP deals out whole rows, and pads the slices to one size. Of 128 experts, each of 48 students holds 3."""
    return math.ceil(len(parameter) / students) * parameter.numel() // len(parameter)


def sharded(module: nn.Module) -> list[Tensor]:
    return [parameter for name, parameter in module.named_parameters() if not parallel.stays_whole(name)]


def gathered_values(parameters: list[Tensor], students: int) -> int:
    return students * sum(slice_values(parameter, students) for parameter in parameters)


def slice_bytes(parameters: list[Tensor], students: int) -> int:
    return sum(slice_values(parameter, students) * parameter.element_size() for parameter in parameters)


def trained(student: SpeechModel) -> list[Tensor]:
    return [parameter for parameter in student.parameters() if parameter.requires_grad]


def student_memory(student: SpeechModel, recipe: Recipe, size: int, students: int) -> dict[str, float]:
    config, T = student.decoder.config, recipe.pack_tokens
    whole = [p for name, p in student.named_parameters() if parallel.stays_whole(name)]
    parameters = sharded(student)
    layers = [gathered_values(sharded(layer), students) for layer in student.decoder.layers]
    layer, rest = max(layers), gathered_values(parameters, students) - sum(layers)
    if students > 1:
        # Gathered: the embeddings, and three layers on their way. Of each, one whole gradient, and its fp32 copy.
        working = size * (rest + 3 * layer) + (size + 4) * (rest + layer) * recipe.trains_decoder
    else:
        working = sum(size * p.numel() for p in parameters if p.element_size() != size)
    kept = config.hidden_size if recipe.activation_checkpointing else layer_values(config)
    logits = min(GPU_CHUNK_ROWS, T) * config.vocab_size * (1 + recipe.distils)
    head = student.decoder.head
    return {
        "weights": sum(p.nbytes for p in whole) + slice_bytes(parameters, students),
        "gradients and AdamW": 3 * slice_bytes(trained(student), students),
        "working copies": working,
        "activations": size * T * (len(config.layers) * kept + 2 * layer_values(config)),
        "loss": size * logits + 4 * head.numel() * head.requires_grad,
        "frame cache": recipe.frame_cache_gib * 2**30 * (recipe.caches_frames and student.hears),
    }


def forward_seconds(model: SpeechModel, T: int, machines: Machines) -> float:
    flops = metrics.forward_flops(model.decoder.config, T, SUPERVISED * T, min(T, CONTEXT))
    return flops / (machines.mfu * metrics.H100_FLOPS)


class Plan:
    """A recipe on some machines. `model` is the student on the meta device, and `teacher` its teacher."""

    def __init__(
        self, recipe: Recipe, machines: Machines, teachers: int, model: SpeechModel, teacher: SpeechModel
    ) -> None:
        self.recipe, self.machines, self.teachers = recipe, machines, teachers
        self.student, self.teacher = model, teacher
        self.size = dtype_of(recipe).itemsize
        self.teacher_of = parallel.assign(machines.nodes * machines.gpus, machines.gpus, teachers)
        self.students = len(self.teacher_of)
        self.packs = math.ceil(recipe.packs_per_step / self.students)  # of the busiest student

    def host_memory(self) -> dict[str, float]:
        """Of one node."""
        students = self.machines.gpus - self.teachers
        state = 3 * slice_bytes(trained(self.student), self.students)
        # At worst a pack is all sound: 50 frames a second, and 4 bytes a sample.
        pack = self.recipe.pack_tokens * self.student.config["stack_factor"] / 50 * RATE * 4
        return {
            "processes": self.machines.gpus * PROCESS,
            "sound on its way": students * BATCHES_HELD * self.packs * pack,
            "writing a checkpoint": students * 2 * min(state, checkpoint.FILE_BYTES),  # a file's tensors, and its bytes
            "writing the model": 2 * min(weights.SHARD_BYTES, sum(p.nbytes for p in self.student.parameters())),
        }

    def memory(self) -> dict[str, dict[str, float]]:
        """Bytes by role and purpose."""
        recipe, size = self.recipe, self.size
        roles = {"student": student_memory(self.student, recipe, size, self.students)}
        if self.teachers:
            roles["student"]["teacher's head"] = size * self.teacher.decoder.head.numel()
            roles["teacher"] = teacher_memory(self.teacher, recipe, size)
        elif recipe.distils and not recipe.teaches_itself:
            roles["student"]["teacher"] = teacher_memory(self.teacher, recipe, size)["weights"]
        return {role: memory | {"overhead": OVERHEAD} for role, memory in roles.items()} | {"host": self.host_memory()}

    def limit_gib(self, role: str) -> float:
        return self.machines.host_gib if role == "host" else self.machines.gpu_gib

    def too_large(self) -> list[str]:
        return [role for role, memory in self.memory().items() if sum(memory.values()) > self.limit_gib(role) * GIB]

    def traffic(self) -> float:
        """The bytes that FSDP moves in a step. It gathers frozen layers too."""
        gathered = partial(gathered_values, students=self.students)
        forward = gathered(sharded(self.student))
        backward = gathered(sharded(self.student.decoder.layers))  # the rest stays gathered
        forwards = 2 if self.recipe.distils and self.recipe.teaches_itself and not self.teachers else 1
        gradients = 4 * gathered(trained(self.student))  # summed in fp32
        return self.packs * (self.size * (forwards * forward + backward) + gradients)

    def communication_seconds(self) -> float:
        """Each GPU takes in all but its own share over NVLink, and each node all but its own over the network."""
        within = (1 - 1 / self.students) / NVLINK
        between = (1 - 1 / self.machines.nodes) / (self.machines.network_gbps * 1e9 / 8)
        return self.traffic() * max(within, between) / LINK_USE

    def teaching_seconds(self) -> float:
        recipe = self.recipe
        distilled = sum(s.weight for s in recipe.sources if s.kl) / sum(s.weight for s in recipe.sources)
        unit = recipe.pack_tokens if recipe.teaches_itself and not self.teachers else recipe.teacher_tokens
        padded = math.ceil(distilled * recipe.pack_tokens / unit) * unit
        # The busiest teacher sets the pace.
        served = max(Counter(self.teacher_of.values()).values()) if self.teachers else 1
        return served * self.packs * forward_seconds(self.teacher, padded, self.machines) if padded else 0

    def print_memory(self) -> None:
        machines, teachers = self.machines, self.teachers
        total = sum(parameter.numel() for parameter in self.student.parameters())
        print(f"{total:,} parameters, of which {sum(p.numel() for p in trained(self.student)):,} learn")
        print(f"{machines.nodes} node(s) of {teachers} teacher(s) + {machines.gpus - teachers} student(s)")
        for role, memory in self.memory().items():
            print(f"\neach {role}: {sum(memory.values()) / GIB:.1f} of {self.limit_gib(role):g} GiB")
            print("\n".join(f"{size / GIB:8.1f}  {purpose}" for purpose, size in memory.items()))
        print(f"\nthe run's folder: up to {startup.disk_bytes(self.recipe, self.student) / GIB:.1f} GiB")

    def print_time(self) -> None:
        recipe, machines = self.recipe, self.machines
        training = self.packs * metrics.passes(recipe) * forward_seconds(self.student, recipe.pack_tokens, machines)
        teaching, communication = self.teaching_seconds(), self.communication_seconds()
        computing = max(training, teaching) if self.teachers else training + teaching
        step = max(computing, communication)  # FSDP fetches the next layer while this one runs
        tokens = recipe.pack_tokens * recipe.packs_per_step
        print(f"\na step: {tokens:,} tokens in {step:.2f} s (training {training:.2f} s, teaching {teaching:.2f} s)")
        if self.students > 1:
            verdict = "which sets the pace" if communication > computing else "beside the computing"
            print(f"communication: {self.traffic() / GIB:.1f} GiB a step in {communication:.2f} s, {verdict}")
        if idle := self.packs * self.students - recipe.packs_per_step:
            print(f"{idle} student(s) sit out a pack in each step: packs_per_step is not a multiple of {self.students}")
        print(f"the run: {recipe.steps * tokens:,} tokens in about {recipe.steps * step / 3600:.1f} hours")
        print(f"The times assume {machines.mfu:.0%} of an H100's peak; give --mfu the figure from a short run's log.")


def dtype_of(recipe: Recipe) -> torch.dtype:
    return torch.float32 if recipe.precision == "fp32" else torch.bfloat16


def alternatives(plan: Plan) -> list[list[dict]]:
    """The ways to save memory that keep the tokens in a step. Each is a list of changes, the mildest first."""
    recipe, machines = plan.recipe, plan.machines
    packs = [
        {"pack_tokens": recipe.pack_tokens // n, "packs_per_step": recipe.packs_per_step * n}
        for n in (2, 4, 8, 16)
        if recipe.pack_tokens // n >= CONTEXT  # an example must still fit
    ]
    return [
        [] if recipe.activation_checkpointing else [{"activation_checkpointing": True}],
        [{"precision": "bf16"}] if recipe.precision == "fp32" else [],
        packs,
        [{"--teachers": n} for n in range(machines.gpus // 2 + 1) if recipe.distils and n != plan.teachers],
        [{"--gpus": n} for n in (2, 4, 8) if n > machines.gpus],
        [{"--nodes": machines.nodes * n} for n in (2, 4, 8, 16)],
    ]


def cures(plan: Plan) -> list[dict]:
    """Settings that fit, found by trying: single changes first, and only if none will do, two at once, and so on."""
    students = {dtype_of(plan.recipe): plan.student}
    students.setdefault(torch.bfloat16, plan.recipe.set_trainable(on_meta(plan.student.config), torch.bfloat16))

    def fits(changes: dict) -> bool:
        recipe = replace(plan.recipe, **{key: value for key, value in changes.items() if not key.startswith("--")})
        machines = replace(plan.machines, **{key[2:]: changes[key] for key in ("--nodes", "--gpus") if key in changes})
        teachers = changes.get("--teachers", plan.teachers)
        return not Plan(recipe, machines, teachers, students[dtype_of(recipe)], plan.teacher).too_large()

    ways = [way for way in alternatives(plan) if way]
    for count in range(1, len(ways) + 1):
        found: list[dict] = []
        for chosen in combinations(ways, count):
            tries = (reduce(operator.or_, changes) for changes in product(*chosen))
            found += islice(filter(fits, tries), 1)
        if found:
            return found
    return []


def check_fit(plan: Plan) -> None:
    if not (roles := plan.too_large()):
        return
    lines = [f"a {roles[0]} needs more than {plan.limit_gib(roles[0]):g} GiB. Each of these lines would fit:"]
    for changes in cures(plan):
        spelt = (f"{k} {v}" if k.startswith("--") else f"{k} = {json.dumps(v)}" for k, v in changes.items())
        lines.append(", ".join(spelt))
    needs = {role: math.ceil(sum(memory.values()) / GIB) for role, memory in plan.memory().items() if role in roles}
    sizes = {"--host-gib": needs.pop("host", 0), "--gpu-gib": max(needs.values(), default=0)}
    lines.append(", ".join(f"{flag} {size}" for flag, size in sizes.items() if size))
    raise InputError("\n  ".join(lines))


def check_ready(plan: Plan, out: Path | None) -> None:
    recipe = plan.recipe
    problems = startup.problems(recipe, plan.student, several=len(plan.teacher_of) > 1, out=out)
    if earlier := earlier_recipe(recipe.model):
        problems.append(f"{recipe.model.path} not found; {earlier.name} makes it")
    if not problems:
        return print("\nThe driver, the extras and the data are in order on this machine" + ", as is --out" * bool(out))
    report = "\n  ".join(["this machine could not start the run:", *problems])
    # A cluster's run is often planned on a laptop, which has none of its corpora.
    if out or any(s.path.startswith("toy:") or Path(s.path).exists() for s in recipe.sources):
        raise InputError(report)
    print(f"\nThat is only the plan, because {report}")


def dry_run(recipe: Recipe, machines: Machines, teachers: int, out: Path | None = None) -> None:
    """Print the plan, and raise InputError if it cannot work."""
    if type(recipe) is not Recipe:
        raise InputError("a dry run has formulas only for Apriel Voice; time a few steps with --steps")
    recipe.check_teachers(teachers)
    student = recipe.set_trainable(on_meta(model_config(recipe.model)), dtype_of(recipe))
    teacher_config = model_config(Parts(recipe.teacher)) if recipe.teacher else student.config
    plan = Plan(recipe, machines, teachers, student, on_meta(teacher_config | {"audio_config": None}))
    plan.print_memory()
    check_fit(plan)
    plan.print_time()
    check_ready(plan, out)
