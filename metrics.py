"""What a run reports: a line of metrics.jsonl for each step, a progress bar, a plot, and the exposure table.

Exposure (Apriel Voice, 4.4) is what the model was shown, repeats included, rather than what the corpora hold.
"""

import json
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from config import replacing
from data import Pack
from model import SpeechModel
from recipe import Recipe

# What is added up for each source. `tokens` counts each example as if alone, `packed` only what it added to a pack.
COLUMNS = ["examples", "tokens", "packed", "loss_tokens", "audio_seconds", "ce", "kl"]
PEAK_FLOPS = {"H100 80GB HBM3": 989e12, "H200": 989e12, "A100": 312e12}  # dense bf16, from the data sheets


def tally(pack: Pack, ce: Tensor, kl: Tensor, sources: int) -> Tensor:
    """(sources, COLUMNS)"""
    table = torch.zeros(sources, len(COLUMNS), dtype=torch.float64)
    for example, cost in zip(pack.examples, pack.costs):
        table[example.source, :5] += torch.tensor([1, len(example.tree), cost, len(example.targets), example.seconds])
    table = table.to(ce.device)
    table[:, 5:].index_add_(0, torch.tensor(pack.sources, device=ce.device).long(), torch.stack([ce, kl], 1).double())
    return table


def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """The data sheet's figure for a GPU that we know; otherwise the rate of a large matmul, measured now."""
    name = torch.cuda.get_device_name() if device.type == "cuda" else ""
    if dtype == torch.bfloat16 and (known := [flops for model, flops in PEAK_FLOPS.items() if model in name]):
        return known[0]
    x, seconds = torch.randn(*[4096 if name else 768] * 2, device=device, dtype=dtype), []
    for _ in range(4):
        start = time.perf_counter()
        (x @ x)[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return 2 * len(x) ** 3 / min(seconds)


def read(out: Path) -> Iterator[dict]:
    with (out / "metrics.jsonl").open() as file:
        yield from map(json.loads, file)


class Log:
    """Kept by the first student alone."""

    def __init__(self, out: Path, recipe: Recipe, model: SpeechModel, start: int, peak: float) -> None:
        self.out, self.recipe, self.config, self.peak = out, recipe, model.decoder.config, peak
        path = out / "metrics.jsonl"
        path.touch()
        with replacing(path) as scratch:  # the steps after the checkpoint will be taken again
            scratch.write_text("".join(path.read_text().splitlines(keepends=True)[:start]))
        self.bar = tqdm(desc=out.name, total=recipe.steps, initial=start, unit="step", mininterval=1, smoothing=0.05)
        self.board = None
        if recipe.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self.board = SummaryWriter(str(out / "tensorboard"), purge_step=start + 1)
        self.clock = time.perf_counter()

    def step(self, step: int, table: Tensor, **figures: float) -> None:
        seconds, self.clock = time.perf_counter() - self.clock, time.perf_counter()
        sources = {}
        for source, values in zip(self.recipe.sources, table.tolist()):
            row = dict(zip(COLUMNS, values))
            sums = {"ce": row.pop("ce"), "kl": row.pop("kl")}
            if row["examples"]:
                sources[source.name] = row | {k: v / row["loss_tokens"] for k, v in sums.items() if getattr(source, k)}
        total = dict(zip(COLUMNS, table.sum(0).tolist()))
        # A backward pass costs twice the forward, or once if the weights need no gradient. Teachers are not counted.
        forward = total["packed"] * self.config.flops_per_token(int(total["tokens"] / total["examples"]))
        forward += total["loss_tokens"] * 2 * self.config.hidden_size * self.config.vocab_size
        figures |= {
            "seconds": seconds,
            "tokens_per_second": total["packed"] / seconds,
            "mfu": forward * (3 if self.recipe.trains_decoder else 2) / seconds / self.peak,
            "fill": total["packed"] / (self.recipe.pack_tokens * self.recipe.packs_per_step),
        }
        with (self.out / "metrics.jsonl").open("a") as file:
            print(json.dumps({"step": step, **figures, "sources": sources}), file=file)
        if self.board:
            losses = {f"{k}/{name}": row[k] for name, row in sources.items() for k in ("ce", "kl") if k in row}
            for name, value in (figures | losses).items():
                self.board.add_scalar(name, value, step)
        shown = "loss {loss:.3f}, {tokens_per_second:,.0f} tokens/s, MFU {mfu:.0%}, teacher {teacher_wait:.2f} s"
        self.bar.set_postfix_str(shown.format(**figures), refresh=False)
        self.bar.update()

    def close(self) -> None:
        self.bar.close()
        if self.board:
            self.board.close()
        lines = list(read(self.out))
        plot(lines, self.out / "loss.png")
        report = exposure(lines)
        (self.out / "exposure.json").write_text(json.dumps(report, indent=1))
        print(f"{'source':<16}{'examples':>12}{'tokens':>14}{'with loss':>14}{'audio hours':>13}{'fill':>8}")
        for name, row in report.items():
            print(f"{name:<16}" + "{examples:>12,}{tokens:>14,}{loss_tokens:>14,}".format(**row), end="")
            print(f"{row['audio_hours']:>13.2f}{row['fill']:>8.1%}")


def exposure(lines: list[dict]) -> dict[str, dict]:
    """Totals by source. A source's `fill` is the share of the packs' room that it took."""
    room = sum(sum(row["packed"] for row in line["sources"].values()) / line["fill"] for line in lines)
    report = {}
    for name in [*dict.fromkeys(name for line in lines for name in line["sources"]), "(all)"]:
        rows = [row for line in lines for source, row in line["sources"].items() if name in (source, "(all)")]
        total = {column: sum(row[column] for row in rows) for column in COLUMNS[:5]}
        report[name] = {column: round(total[column]) for column in ("examples", "tokens", "loss_tokens")}
        report[name] |= {"audio_hours": total["audio_seconds"] / 3600, "fill": total["packed"] / room}
    return report


def plot(lines: list[dict], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 3.4), layout="constrained")
    for axes, kind in zip(figure.subplots(1, 3), ("loss", "ce", "kl")):
        curves: dict[str, list] = {}
        for line in lines:
            for name, row in ({"all": line} if kind == "loss" else line["sources"]).items():
                if kind in row:
                    curves.setdefault(name, []).append((line["step"], row[kind]))
        for name, points in curves.items():
            means = [stretch.mean(0) for stretch in np.array_split(np.array(points), min(len(points), 60))]
            axes.plot(*np.transpose(means), label=name)
        axes.set(title=kind if kind == "loss" else f"{kind.upper()} by source", xlabel="step", ylabel="nats per token")
        if curves and kind != "loss":
            axes.legend(frameon=False)
    figure.savefig(path, dpi=100)
