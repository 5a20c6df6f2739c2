"""What a run reports: a line of metrics.jsonl for each step, a progress bar, a plot, and the exposure table.

Exposure (Apriel Voice, 4.4) is what the model was shown, repeats included, rather than what the corpora hold.
"""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from data import Pack
from model import SpeechModel
from support.formats.config import replacing
from support.layers.architecture import DecoderConfig
from support.layers.hardware import matmul_flops, native_dtype, now
from support.training.parallel import Cluster
from support.training.recipe import Recipe

# What is added up for each source. `tokens` counts each example as if alone, `packed` only what it added to a pack.
COLUMNS = ["examples", "tokens", "packed", "loss_tokens", "audio_seconds", "ce", "kl"]
H100_FLOPS = 989e12  # dense bf16, from the data sheets
PEAK_FLOPS = {"H100 80GB HBM3": H100_FLOPS, "H200": H100_FLOPS, "A100": 312e12}


def tally(pack: Pack, ce: Tensor, kl: Tensor) -> Tensor:
    """(sources, COLUMNS)"""
    terms = torch.stack([ce, kl], 1).cpu().double()
    return torch.cat([pack.counts, terms.new_zeros(len(pack.counts), 2).index_add(0, pack.sources, terms)], 1)


def forward_flops(config: DecoderConfig, tokens: float, loss_tokens: float, context: float) -> float:
    """The decoder on all the tokens, and the head on those that bear loss."""
    return tokens * config.flops_per_token(context) + loss_tokens * 2 * config.hidden_size * config.vocab_size


def passes(recipe: Recipe) -> int:
    """A step's worth in forward passes: going backward costs two, or one if the weights need no gradient.

    As usual for MFU, recomputing does not count. Nor do the teacher and the encoder.
    """
    return 3 if recipe.trains_decoder else 2


def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """The data sheet's figure for a GPU that we know; otherwise a large matmul's rate, so call it while idle."""
    name = torch.cuda.get_device_name() if device.type == "cuda" else ""
    if dtype == torch.bfloat16 and (known := [flops for model, flops in PEAK_FLOPS.items() if model in name]):
        return known[0]
    return matmul_flops(device, native_dtype(device) if dtype == torch.bfloat16 else dtype)  # not emulated bf16


def read(out: Path) -> Iterator[dict]:
    with (out / "metrics.jsonl").open() as file:
        yield from map(json.loads, file)


class Log:
    """Every student adds to it, and the first one writes it."""

    def __init__(self, out: Path, recipe: Recipe, model: SpeechModel, cluster: Cluster, start: int) -> None:
        self.path, self.recipe, self.config, self.cluster = out / "metrics.jsonl", recipe, model.decoder.config, cluster
        self.board = None
        self.scores: dict[str, dict] = {}  # on the validation sources, after the step that is logged next
        self.bar = tqdm(
            desc=out.name, total=recipe.steps, initial=start, mininterval=1, smoothing=0.05, disable=cluster.rank > 0
        )
        if cluster.rank == 0:
            self.path.touch()
            with replacing(self.path) as scratch:  # the steps after the checkpoint will be taken again
                scratch.write_text("".join(self.path.read_text().splitlines(keepends=True)[:start]))
            if recipe.tensorboard:
                self.board = open_board(out / "tensorboard", start)
            self.peak = cluster.students * peak_flops(cluster.device, cluster.dtype)
        self.clock = now()

    def validate(self, score: Callable[[], dict[str, dict]]) -> None:
        """Call `score`, and leave its time out of the step's."""
        start = now()
        self.scores = score()
        self.clock += now() - start

    def step(self, step: int, table: Tensor, waited: float, **figures: float) -> None:
        """`table` and `waited` are this student's; the other figures are the whole step's."""
        recipe, cluster = self.recipe, self.cluster
        table, waited = cluster.sum(table), float(cluster.sum(waited)) / cluster.students
        scores, self.scores = self.scores, {}
        if cluster.rank:
            return
        seconds, self.clock = now() - self.clock, now()
        sources = {}
        for source, values in zip(recipe.sources, table.tolist()):
            row = dict(zip(COLUMNS, values))
            sums = {"ce": row.pop("ce"), "kl": row.pop("kl")}
            if row["examples"]:
                sources[source.name] = row | {k: v / row["loss_tokens"] for k, v in sums.items() if getattr(source, k)}
        total = dict(zip(COLUMNS, table.sum(0).tolist()))
        flops = forward_flops(self.config, total["packed"], total["loss_tokens"], total["tokens"] / total["examples"])
        figures |= {
            "seconds": seconds,
            "teacher_wait": waited,
            "tokens_per_second": total["packed"] / seconds,
            "mfu": passes(recipe) * flops / seconds / self.peak,
            "fill": total["packed"] / (recipe.pack_tokens * recipe.packs_per_step),
        }
        line = {"step": step, **figures, "sources": sources} | ({"validation": scores} if scores else {})
        with self.path.open("a") as file:
            print(json.dumps(line), file=file)
        if self.board:
            losses = {f"{k}/{name}": row[k] for name, row in sources.items() for k in ("ce", "kl") if k in row}
            losses |= {f"validation_{k}/{name}": row[k] for name, row in scores.items() for k in row}
            for name, value in (figures | losses).items():
                self.board.add_scalar(name, value, step)
        shown = "loss {loss:.3f}, {tokens_per_second:,.0f} tokens/s, MFU {mfu:.0%}, teacher wait {teacher_wait:.2f} s"
        self.bar.set_postfix_str(shown.format(**figures), refresh=False)
        self.bar.update()
        if scores:
            self.show(step, scores)

    def show(self, step: int, scores: dict[str, dict]) -> None:
        """Print the validation scores, and draw the plot so far."""
        start = now()
        for name, row in scores.items():
            figures = ", ".join(f"{kind.upper()} {value:.3f}" for kind, value in row.items())
            self.bar.write(f"step {step}, validation on {name}: {figures}")
        plot(list(read(self.path.parent)), self.path.with_name("loss.png"))
        self.clock += now() - start

    def close(self) -> None:
        self.bar.close()
        if self.board:
            self.board.close()


def open_board(folder: Path, start: int) -> Any:
    from torch.utils.tensorboard import SummaryWriter

    return SummaryWriter(str(folder), purge_step=start + 1)


def report(out: Path) -> None:
    """At the end of a run: write loss.png and exposure.json, and print the exposure."""
    lines = list(read(out))
    plot(lines, out / "loss.png")
    totals = exposure(lines)
    (out / "exposure.json").write_text(json.dumps(totals, indent=1))
    print(f"{'source':<16}{'examples':>12}{'tokens':>16}{'with loss':>15}{'audio hours':>13}{'fill':>8}")
    for name, row in totals.items():
        columns = "{examples:>12,}{tokens:>16,}{loss_tokens:>15,}{audio_hours:>13.2f}{fill:>8.1%}"
        print(f"{name:<16}" + columns.format(**row))


def exposure(lines: list[dict]) -> dict[str, dict]:
    """Totals by source. A source's `fill` is the share of the packs' room that it took."""
    room = sum(sum(row["packed"] for row in line["sources"].values()) / line["fill"] for line in lines)
    totals = {}
    for name in [*dict.fromkeys(name for line in lines for name in line["sources"]), "(all)"]:
        rows = [row for line in lines for source, row in line["sources"].items() if name in (source, "(all)")]
        total = {column: sum(row[column] for row in rows) for column in COLUMNS[:5]}
        totals[name] = {column: round(total[column]) for column in ("examples", "tokens", "loss_tokens")}
        totals[name] |= {"audio_hours": total["audio_seconds"] / 3600, "fill": total["packed"] / room}
    return totals


def curves(lines: list[dict], group: str, kind: str) -> dict[str, np.ndarray]:
    """The (step, value) points of each of a group's sources. The group is "sources" or "validation"."""
    points: dict[str, list] = {}
    for line in lines:
        for name, row in ({"all": line} if kind == "loss" else line.get(group, {})).items():
            if kind in row:
                points.setdefault(name, []).append((line["step"], row[kind]))
    return {name: np.array(pairs) for name, pairs in points.items()}


def plot(lines: list[dict], path: Path) -> None:
    from matplotlib.figure import Figure

    titles = {"loss": "loss", "ce": "CE by source", "kl": "KL by source"}
    if curves(lines, "validation", "wer"):
        titles["wer"] = "WER"
    figure = Figure(figsize=(4 * len(titles), 3.4), layout="constrained")
    for axes, (kind, title) in zip(figure.subplots(1, len(titles)), titles.items()):
        for name, points in curves(lines, "sources", kind).items():
            means = [stretch.mean(0) for stretch in np.array_split(points, min(len(points), 60))]
            axes.plot(*np.transpose(means), label=name)
        if kind != "loss":
            for name, points in curves(lines, "validation", kind).items():
                axes.plot(*points.T, "o--", markersize=3, label=f"{name} (validation)")
        axes.set(title=title, xlabel="step", ylabel="errors per word" if kind == "wer" else "nats per token")
        if axes.lines and kind != "loss":
            axes.legend(frameon=False)
    with replacing(path) as scratch:  # someone may be watching it
        figure.savefig(scratch, dpi=100)
