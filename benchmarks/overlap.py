"""How much of the teacher's time does lookahead hide? (Apriel Voice, 7.2)

One student and one teacher run train.py's own loop under torchrun, on the CPU, with one core each. Stretches of steps
with lookahead take turns with stretches in which the student waits for each answer at once, so both meet the same
machine. `hidden` is the time that lookahead takes off a step, over the time that waiting for the teacher adds to it.
Every stretch gets the same batches, made beforehand, or the loader would work for free while the student waits.
The timeline goes to runs/overlap.png.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import teacher
import train
from benchmarks.timing import result
from data import Batch, Source, batches
from support.formats.config import ROOT
from support.training import metrics
from support.training.plan import RECIPES
from support.training.recipe import Recipe, read_recipe

STRETCH, STRETCHES = 6, 14
WIDTH = 512  # of the decoder: enough for arithmetic to set the time
COLOURS = "#9ecae1", "#fdae6b"  # the student's and the teacher's
TORCHRUN = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --nproc-per-node=2"
PICTURE = Path("runs/overlap.png")


def recipe(steps: int, width: int) -> Recipe:
    """toy.toml with a wider decoder, and with every example distilled."""
    toy = read_recipe(RECIPES / "toy.toml", steps)
    assert isinstance(toy.model.decoder, dict)
    toy.model.decoder |= {"hidden_size": width, "intermediate_size": 4 * width}
    sources = [Source("calls", "toy:calls", kl=1.0)]
    return replace(toy, sources=sources, pack_tokens=512, packs_per_step=1, save_every=toy.steps)


def looks_ahead(step: int) -> bool:
    return (step - 1) // STRETCH % 2 == 1


def rank(out: Path, steps: int, width: int) -> None:
    """One process under torchrun. Its spans of work go to a file: the n-th of each kind belongs to step n."""
    number, spans = int(os.environ["RANK"]), dict[str, list]()
    if sys.platform == "linux":
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, [cores[number % len(cores)]])

    def timed(name: str, function: Callable) -> Callable:
        def wrapper(*args: Any) -> Any:
            start, result = time.time(), function(*args)
            spans.setdefault(name, []).append((start, time.time()))
            return result

        return wrapper

    real_submit = teacher.Lookahead.submit

    def submit(self: teacher.Lookahead, batch: Batch) -> None:
        real_submit(self, batch)
        if not looks_ahead(len(spans.get("update", [])) + 1):
            self.drain()

    def same_batches(*args: Any) -> Iterator[Batch]:
        return cycle(list(islice(batches(*args), STRETCH)))

    teacher.Lookahead.submit = submit  # type: ignore[method-assign]
    train.batches = same_batches  # type: ignore[assignment]
    for owner, name in (teacher, "read"), (train.Student, "backward"), (train.Student, "update"):
        setattr(owner, name, timed(name, getattr(owner, name)))
    train.train(recipe(steps, width), out, teachers=1)
    (out / f"spans-{number}.json").write_text(json.dumps(spans))


def draw(spans: dict[str, list], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    for axes, first in zip(figure.subplots(2, 1, sharex=True), (2 * STRETCH + 2, 3 * STRETCH + 2)):
        zero = spans["read"][first][0]
        for step in range(first, first + STRETCH - 2):
            training = spans["backward"][step - 1][0], spans["update"][step - 1][1]
            bars = {f"train {step}": training, f"read {step + 1}": spans["read"][step]}
            for row, (label, (start, end)) in enumerate(bars.items()):
                bar = axes.barh(row, end - start, 0.7, start - zero, color=COLOURS[row], ec="white")
                axes.bar_label(bar, [label], label_type="center", fontsize=8)
        axes.set_yticks([0, 1], ["student", "teacher"])
        axes.set_title("with lookahead" if looks_ahead(first) else "without lookahead", loc="left")
        axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("seconds")
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=110)


def run() -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        env = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        script = ["--module", "benchmarks.overlap", folder, str(STRETCH * STRETCHES), str(WIDTH)]
        command = [sys.executable, *TORCHRUN.split(), *script]
        subprocess.run(command, cwd=ROOT, env=env, stdout=sys.stderr, check=True)
        lines = list(metrics.read(Path(folder)))
        spans = [json.loads(Path(folder, f"spans-{i}.json").read_bytes()) for i in (0, 1)]
    draw(spans[0] | spans[1], PICTURE)
    # Leave out each stretch's first step, which inherits the state of the stretch before it.
    lines = [line for line in lines if line["step"] % STRETCH != 1]

    def median(name: str, ahead: bool) -> float:
        return statistics.median(line[name] for line in lines if looks_ahead(line["step"]) == ahead)

    ours, serial = median("seconds", True), median("seconds", False)
    wait, teaching = median("teacher_wait", True), median("teacher_wait", False)
    case = "1 student + 1 teacher"
    row = result(case, "no lookahead", serial / ours, True, hidden=(serial - ours) / teaching)
    row |= {"teacher_ms": 1e3 * teaching, "wait_ms": 1e3 * wait, "step_ms": 1e3 * ours}
    floor = serial - teaching  # a teacher that takes no time
    return [row, result(case, "floor", floor / ours, False)]


if __name__ == "__main__":
    rank(Path(sys.argv[1]), steps=int(sys.argv[2]), width=int(sys.argv[3]))
