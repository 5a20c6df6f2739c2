"""The ablation that the paper leaves out: what do replay and the teacher each add to stage two (Apriel Voice, 6.2)?

Every run starts from the quickstart's stage-one model and takes the same number of full packs. Only the sources'
coefficients differ. Each is scored on what it gained, spoken tool calls, and on how far it drifted on text.
"""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np

from eval import bootstrap, estimate, marks
from examples import quickstart
from examples.steps import ONLY_SYNTHETIC, check_human_speech, recipe_for
from model import load
from support.formats import inputs
from support.formats.config import InputError, cli, difference, replacing
from support.formats.corpora import open_corpus
from support.formats.released import SMALL_DECODER
from support.training.recipe import FREE, Recipe
from train import train

# (ce, kl) for the speech sources, and for text replay if there is any. The mixture is the quickstart's own recipe.
ARMS = {"ce": ((1, 0), None), "ce-replay": ((1, 0), (2, 0)), "kl": ((0, 1), (0, 2)), "mixture": None}
TITLES = {"ce": "CE only", "ce-replay": "CE, CE replay", "kl": "FKL only", "mixture": "CE, FKL replay"}
CELL = "{value:.2f} [{interval[0]:.2f}, {interval[1]:.2f}]"


def variant(recipe: Recipe, arm: str) -> Recipe:
    if not (coefficients := ARMS[arm]):
        return recipe
    speech, replay = coefficients
    pairs = ((source, replay if source.name == "replay" else speech) for source in recipe.sources)
    sources = [replace(source, ce=pair[0], kl=pair[1]) for source, pair in pairs if pair]
    return replace(recipe, sources=sources)


def measure(recipe: Recipe, out: Path, data: Path, human: tuple[Path, ...], keep: Path | None) -> dict:
    """One run's marks, row by row. They are saved. Its model is deleted, or else moved to `keep`."""
    path, settings = out.with_suffix(".json"), recipe.identity() | {"human": [*map(str, human)]}
    record = inputs.record(recipe)
    for corpus in data / "unseen.jsonl", data / "test.jsonl", *human:
        digest = inputs.corpus_digest(open_corpus(corpus, "test"))
        record[f"scored on {corpus}"] = {"name": str(corpus), "digest": digest}
    if not path.exists():
        train(recipe, out)
        model = load(out / "model")
        tables = marks("retention", model, open_corpus(data / "unseen.jsonl"), load(SMALL_DECODER))
        tables["accuracy"] = marks("tools", model, open_corpus(data / "test.jsonl"))["accuracy"]
        if human:
            rows = (row for corpus in human for row in open_corpus(corpus, "test"))
            tables["exact"] = marks("asr", model, rows)["exact"]
        lists = {name: table.tolist() for name, table in tables.items()}
        with replacing(path) as scratch:
            scratch.write_text(json.dumps({"settings": settings, "inputs": record, "marks": lists}))
    saved = json.loads(path.read_bytes())
    then = saved.get("inputs", {})
    changed = difference(saved["settings"], recipe, free=[*FREE, *inputs.unchanged(then, record)])
    if changed or saved["settings"]["human"] != settings["human"]:
        raise InputError(f"{path} was made with other settings or other --data; choose another --out")
    inputs.check_finished(out.parent, then, record)
    if keep and not keep.exists():
        (out / "model").rename(keep)
    shutil.rmtree(out / "model", ignore_errors=True)
    return saved["marks"]


def summarise(runs: dict[str, list[dict]]) -> dict[str, dict]:
    """Intervals over both seeds and rows. All arms get the same draws, so each is paired with CE only."""
    draws: dict[str, dict] = {arm: {} for arm in runs}
    report = {}
    for arm, seeds in runs.items():  # CE only is the first
        scores = draws[arm]
        for name in seeds[0]:
            scores[name] = bootstrap(name, np.array([seed[name] for seed in seeds]))
        scores["accuracy_over_ce"] = scores["accuracy"] - draws["ce"]["accuracy"]
        scores["kl_over_ce"] = scores["kl"] / draws["ce"]["kl"]
        report[arm] = {name: estimate(x) for name, x in scores.items()}
    return report


def table(report: dict[str, dict]) -> str:
    columns = {
        "accuracy": "Spoken tool calls",
        "accuracy_over_ce": "Minus CE only's",
        "exact": "Human speech, exact",
        "kl": "Text KL",
        "kl_over_ce": "Over CE only's",
        "agreement": "Text agreement",
    }
    names = [name for name in columns if name in report["ce"]]
    lines = [["Stage two", *map(columns.__getitem__, names)], ["---"] * (1 + len(names))]
    for arm, scores in report.items():
        lines.append([TITLES[arm], *(CELL.format(**scores[name]) for name in names)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def plot(report: dict[str, dict], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    labels = {"kl": "KL(backbone || model) on text, nats a token", "agreement": "agreement with the backbone on text"}
    for axes, (name, label) in zip(figure.subplots(1, 2), labels.items()):
        for arm, scores in report.items():
            x, y = scores[name], scores["accuracy"]
            bars = [np.abs(np.subtract(s["interval"], s["value"]))[:, None] for s in (y, x)]
            axes.errorbar(x["value"], y["value"], *bars, fmt="o", label=TITLES[arm])
        axes.locator_params(nbins=5)
        axes.set(xlabel=label, ylabel="spoken tool calls exactly right")
    axes.legend(frameon=False, loc="center left")
    figure.savefig(path, dpi=100)


def main(
    out: Path = Path("runs/ablation"),
    start: Path = quickstart.OUT,
    steps: int = 40,
    seeds: int = 3,
    data: tuple[Path, ...] = (),
    scale: float = 1.0,
) -> None:
    """Run the quickstart's stage two in four ways, and compare them. The same command again continues.

    Args:
        out: The folder for report.json, ablation.png, and the first seed's model of the mixture.
        start: The quickstart's folder. Its data and its stage one are made if they are missing.
        steps: The length of each run.
        seeds: How many runs of each kind.
        data: Corpora of human speech to score recognition on as well.
        scale: The --scale of that quickstart.
    """
    if seeds < 1:
        raise InputError("--seeds must be 1 or more")
    recipe = replace(recipe_for(Recipe, "quickstart-2.toml", start), steps=steps)
    check_human_speech(data)
    quickstart.prepare(start, scale)
    runs: dict[str, list[dict]] = {arm: [] for arm in ARMS}
    for seed in range(seeds):
        for arm in ARMS:
            keep = out / "model" if (arm, seed) == ("mixture", 0) else None
            settings = replace(variant(recipe, arm), seed=seed)
            runs[arm].append(measure(settings, out / f"{arm}-{seed}", start / "data", data, keep))
    report = summarise(runs)
    (out / "report.json").write_text(json.dumps(report, indent=1))
    plot(report, out / "ablation.png")
    print(f"\n{seeds} seed(s) of {steps} steps, with 95% intervals:\n\n{table(report)}")
    if not data:
        print(ONLY_SYNTHETIC)


if __name__ == "__main__":
    cli(main)
