"""Every speed figure beside its peer: `python bench.py loss` runs benchmarks/loss.py.

A benchmark's `run()` returns rows with `case`, `peer`, `speedup` (the peer's time over ours),
`headline` (whether a target is stated for the row) and any columns of its own. A limit that
nothing can beat has the peer "floor".
"""

import importlib
import json as jsonlib
from pathlib import Path
from typing import Any

import torch

from support.formats.config import ROOT, InputError, cli, replacing


def table(rows: list[dict[str, Any]]) -> str:
    """Markdown, with every column that any row has."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, *([cell(row.get(column)) for column in columns] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def cell(value: object) -> str:
    if value is None or isinstance(value, bool):
        return "yes" if value else ""
    return f"{value:.2f}" if isinstance(value, float) else str(value)


def draw(rows: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1 + 0.22 * len(rows)), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="the peer's time over ours")
    for case in dict.fromkeys(row["case"] for row in rows):
        bars = {i: row["speedup"] for i, row in enumerate(rows) if row["case"] == case}
        drawn = axes.barh(
            list(bars), [speedup - 1 for speedup in bars.values()], left=1, label=case
        )
        axes.bar_label(drawn, [cell(speedup) for speedup in bars.values()], padding=3, fontsize=8)
    axes.set_yticks(range(len(rows)), [row["peer"] for row in rows])
    axes.invert_yaxis()
    axes.margins(0.12, 0.01)
    figure.legend(loc="outside upper center", frameon=False)
    figure.savefig(path, dpi=80)


def main(
    names: list[str],
    /,
    json: Path | None = None,
    plot: Path | None = None,
    data: Path | None = None,
) -> None:
    """Time our code beside its peers, on the GPU if there is one.

    Args:
        names: The benchmarks to run: NAME for each benchmarks/NAME.py, such as loss.
        json: Also write the rows to this file.
        plot: Also draw the headline rows in this picture.
        data: For transcribe: a corpus of your own to time as well.
    """
    known = sorted({path.stem for path in ROOT.glob("benchmarks/*.py")} - {"__init__", "timing"})
    if not names or not set(names) <= set(known):
        raise InputError(f"name one or more of these benchmarks: {', '.join(known)}")
    for path in filter(None, (json, plot)):
        path.parent.mkdir(parents=True, exist_ok=True)
    rows = []
    for name in names:
        rows += importlib.import_module(f"benchmarks.{name}").run(*[data] * (name == "transcribe"))
    gpu = f", {torch.cuda.get_device_name()}" if torch.cuda.is_available() else ""
    print(f"torch {torch.__version__}, {torch.get_num_threads()} CPU threads{gpu}\n\n{table(rows)}")
    if json:
        with replacing(json) as scratch:
            scratch.write_text(jsonlib.dumps(rows, indent=1))
    if plot:
        draw([row for row in rows if row["headline"]], plot)


if __name__ == "__main__":
    cli(main)
