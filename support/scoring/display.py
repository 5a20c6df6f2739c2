"""What eval.py prints: the rows that failed or were cut off, the worst rows, and the scores."""

import sys

from support.formats.config import InputError
from support.scoring.scoring import LOWER_IS_BETTER

GAPS = {"speech_gap": "The audio view minus the text view", "against": "This run minus the other"}


def problems(records: list[dict]) -> dict[str, int]:
    """Name the first rows that failed or were cut off, and count them all."""
    errors = [record["error"] for record in records if record["error"]]
    if len(errors) == len(records):
        raise InputError(f"no row could be scored. The first: {errors[0]}")
    if errors:
        title = f"{len(errors)} of {len(records)} rows failed, and count as wrong:"
        print(title, *errors[:5], sep="\n  ", file=sys.stderr)
    if cut := [record["where"] for record in records if record.get("cut")]:
        title = f"{len(cut)} of {len(records)} rows were cut off, and cannot pass; see --max-tokens:"
        print(title, *cut[:5], sep="\n  ", file=sys.stderr)
    return {"failed": len(errors), "cut": len(cut)}


def worst_rows(records: list[dict], name: str, values: list[float], count: int) -> None:
    faults = [value if name in LOWER_IS_BETTER else 1 - value for value in values]
    imperfect = [i for i, fault in enumerate(faults) if fault > 1e-6]
    for i in sorted(imperfect, key=lambda i: -faults[i])[:count]:
        print(f"{records[i]['where']}: {name} {values[i]:.3f}")
        for field in ("asked", "wanted", "got", "error"):
            if records[i][field] is not None:
                print(f"  {field:7}{records[i][field]!r:.200}")


def line(name: str, value: float, interval: list[float], p: float | None = None) -> None:
    test = "" if p is None else f"  p = {p:.4f}"
    print(f"  {name:20}{value:7.3f}  [{interval[0]:.3f}, {interval[1]:.3f}]{test}")


def scores(report: dict, title: str = "Scores") -> None:
    print(f"\n{title}, on {report['examples']} rows, with 95% intervals ({report['predictions']})")
    for name, interval in report["intervals"].items():
        line(name, report[name], interval)
    if "text_view" in report:
        scores(report["text_view"], "In the text view")
    for key in filter(report.get, GAPS):
        print(f"\n{GAPS[key]}")
        for name, figure in report[key].items():
            line(name, **figure)
