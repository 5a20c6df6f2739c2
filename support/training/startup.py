"""What would stop a run minutes or hours in, found before any weight is loaded: driver, extras, data and disk.

A real run stops at the first problem. A dry run lists them all.
"""

import math
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch

import losses
from data import Mixture, Source
from model import SpeechModel
from support.formats.audio import MAX_SECONDS
from support.formats.config import InputError, located
from support.layers import hardware
from support.training.checkpoint import KEPT
from support.training.recipe import Recipe
from support.training.validation import DevSource

GIB = 2**30
TRIED_ROWS = 16


def check_gpu(recipe: Recipe, several: bool) -> None:
    """A job of `several` processes, or one that asks for bf16, is meant for GPUs. Any other only gets a warning."""
    if (reason := hardware.unusable_gpu()) and (several or recipe.precision == "bf16"):
        raise InputError(reason)
    if not torch.cuda.is_available():
        return
    if not losses.triton:  # the loss alone would take its slow path, and say nothing
        raise InputError("training on a GPU needs Triton, for the loss and for attention: pip install triton")
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        raise InputError("Triton needs a C compiler, and there is none: install gcc, or name one in CC")


def check_extras(recipe: Recipe) -> None:
    if recipe.tensorboard and not find_spec("tensorboard"):
        raise InputError("the recipe asks for TensorBoard, which is not installed: pip install tensorboard")


def check_rows(source: Source, read: Callable[[int], object]) -> None:
    """One bad row is the loader's business. If all that are tried are bad, the source itself is wrong."""
    errors = []
    for attempt in range(TRIED_ROWS):
        try:
            read(attempt)
            return
        except InputError as error:
            errors.append(error)
    raise InputError(f"{errors[0]}\n(no row of source {source.name} was usable, in {TRIED_ROWS} tries)")


def check_source(source: Source) -> None:
    """For a dry run, which has no tokenizer: rows parse, their clips decode, and a teacher would have text to read."""
    corpus = source.open()

    def read(attempt: int) -> None:
        conversation = corpus[attempt * len(corpus) // TRIED_ROWS]
        with located(conversation.where):
            conversation.read_clips(MAX_SECONDS, "too long")
            if source.kl and any(part.get("text") is None for part in conversation.parts("audio")):
                raise InputError("a clip has no text, which a source with kl needs")

    check_rows(source, read)


def checkpoint_bytes(model: SpeechModel) -> int:
    """What learns, and AdamW's two moments of it."""
    return 3 * sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad)


def disk_bytes(recipe: Recipe, model: SpeechModel) -> int:
    """The most that a run's folder holds: the kept checkpoints, and beside them the next one or the result."""
    saves = math.ceil(recipe.steps / recipe.save_every)
    result = sum(2 * p.numel() if recipe.export_bf16 else p.nbytes for p in model.parameters())
    while_training = min(saves, KEPT + 1) * checkpoint_bytes(model)
    at_the_end = min(saves, KEPT) * checkpoint_bytes(model) + result
    return max(while_training, at_the_end)


def check_disk(out: Path, needed: int) -> None:
    folder = next(path for path in (out, *out.absolute().parents) if path.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise InputError(f"{folder} is not a folder that can be written to; choose another --out")
    written = sum(path.stat().st_size for path in out.glob("checkpoint-*/*"))  # by a run that is resumed
    disk = shutil.disk_usage(folder)
    if disk.total and disk.free + written < needed:  # some network file systems report no size
        raise InputError(
            f"the checkpoints and the model need {(needed - written) / GIB:.3g} GiB more in {out}, "
            f"and {disk.free / GIB:.3g} GiB is free; make room, or choose another --out"
        )


def check_machine(recipe: Recipe) -> None:
    """Every rank calls this before it meets the others, since one node's driver may differ from the next's."""
    check_gpu(recipe, several="RANK" in os.environ)
    check_extras(recipe)


def check_run(recipe: Recipe, mixture: Mixture, model: SpeechModel, dtype: torch.dtype, out: Path) -> None:
    """`model` is on the meta device."""
    for number, source in enumerate(recipe.sources):
        check_rows(source, partial(mixture.example, number))
    check_disk(out, disk_bytes(recipe, recipe.set_trainable(model, dtype)))


def problems(recipe: Recipe, model: SpeechModel, several: bool, out: Path | None) -> list[str]:
    """For a dry run: all that keeps this machine from starting the run."""
    checks: list[Callable] = [partial(check_gpu, recipe, several), partial(check_extras, recipe), recipe.read_tools]
    checks += [partial(check_source, source) for source in recipe.sources]
    checks += [partial(check_source, DevSource(held_out.name, held_out.path)) for held_out in recipe.validation]
    if out:
        checks.append(partial(check_disk, out, disk_bytes(recipe, model)))
    found = []
    for check in checks:
        try:
            check()
        except InputError as error:
            found.append(str(error))
    return found


def fit_encoder_norm(model: SpeechModel, mixture: Mixture) -> None:
    """Fit it to at most 64 of the sources' first clips."""
    waveforms = []
    for source in range(len(mixture.sources)):
        for draw in range(32):
            with suppress(InputError):  # whoever reads this bad row next will report it
                parts = mixture.conversation(source, draw).parts("audio")
                waveforms += [model.waveform(part["clip"]) for part in parts]
    if waveforms:
        model.encoder.fit_norm(waveforms[:: len(waveforms) // 64 + 1])
