"""Tasks -> predictions -> a table (Apriel Voice, 8).

    row -> questions.py -> respondents.py -> scoring.py -> predictions.py -> intervals.py
           what to ask     the reply         its marks     saved             the scores, and how sure they are

The paper gives one number for each benchmark. Here each comes with an interval, and two runs with a paired test.
"""

import hashlib
import json as jsonlib
import sys
from collections.abc import Iterable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Literal

import numpy as np
from tqdm import tqdm

import predictions
from exam import Exam, Task, ask_and_mark, examine
from model import SpeechModel
from support.formats.config import InputError, cli, located
from support.formats.conversation import Conversation
from support.formats.corpora import open_corpus
from support.scoring import calls, intervals, retention
from support.scoring.questions import Item, pose, read_answers, read_rows
from support.scoring.respondents import is_address, local

BATCH_SIZE = 64
SHORT_TOKENS, LONG_TOKENS, THOUGHT_TOKENS = 256, 1280, 4096


def marks(
    task: str,
    model: SpeechModel,
    conversations: Iterable[Conversation],
    backbone: SpeechModel | None = None,
) -> dict[str, np.ndarray]:
    """In memory, for scripts: each score's (rows, counts) table, as intervals.py takes it. A bad row is an error."""
    examiner = (
        partial(retention.examine, model, backbone, SHORT_TOKENS)
        if backbone
        else partial(ask_and_mark, task, partial(local, model, SHORT_TOKENS, False))
    )
    items, records = (pose(task, conversation, {}) for conversation in conversations), []
    while batch := list(islice(items, BATCH_SIZE)):
        for record in examine(task, examiner, batch):
            if record["error"]:
                raise InputError(record["error"])
            records.append(record)
    if not records:
        raise InputError("there are no examples to score")
    return intervals.tables(records)


def evaluate(
    task: str,
    model: SpeechModel,
    conversations: Iterable[Conversation],
    backbone: SpeechModel | None = None,
) -> dict[str, float]:
    """The scores alone."""
    tables = marks(task, model, conversations, backbone)
    scores = {name: intervals.score(name, table.sum(0)) for name, table in tables.items()}
    return {"examples": max(map(len, tables.values()))} | scores


def summarise(records: list[dict], path: Path) -> dict:
    """The report, after naming the rows that failed."""
    errors = [record["error"] for record in records if record["error"]]
    if len(errors) == len(records):
        raise InputError(f"no row could be scored. The first: {errors[0]}")
    if errors:
        print(
            f"{len(errors)} of {len(records)} rows failed, and count as wrong:",
            *errors[:5],
            sep="\n  ",
            file=sys.stderr,
        )
    return intervals.report(records) | {"failed": len(errors), "predictions": str(path)}


def differences(ours: list[dict], theirs: list[dict]) -> dict[str, dict]:
    predictions.check_paired(ours, theirs)
    a, b = intervals.tables(ours), intervals.tables(theirs)
    if not a.keys() & b.keys():
        raise InputError("the runs have no score in common; are they of the same task?")
    return {name: intervals.compare(name, a[name], b[name]) for name in a if name in b}


def show_worst(records: list[dict], count: int) -> None:
    """By the task's first score."""
    name, table = next(iter(intervals.tables(records).items()))
    scores = [intervals.score(name, row) for row in table]
    faults = [score if name in intervals.LOWER_IS_BETTER else 1 - score for score in scores]
    for i in sorted(
        (i for i, fault in enumerate(faults) if fault > 1e-6), key=lambda i: -faults[i]
    )[:count]:
        print(f"{records[i]['where']}: {name} {scores[i]:.3f}")
        for field in ("asked", "wanted", "got", "error"):
            if records[i][field] is not None:
                print(f"  {field:7}{records[i][field]!r:.200}")


def show(report: dict) -> None:
    def line(name: str, value: float, interval: list[float], p: float | None = None) -> None:
        test = "" if p is None else f"  p = {p:.4f}"
        print(f"  {name:20}{value:7.3f}  [{interval[0]:.3f}, {interval[1]:.3f}]{test}")

    for title, part in (("Scores", report), ("In the text view", report.get("text_view"))):
        if part:
            print(
                f"\n{title}, on {part['examples']} rows, with 95% intervals ({part['predictions']})"
            )
            for name, interval in part["intervals"].items():
                line(name, part[name], interval)
    for key, title in (
        ("speech_gap", "The audio view minus the text view"),
        ("against", "This run minus the other"),
    ):
        if key in report:
            print(f"\n{title}")
            for name, figure in report[key].items():
                line(name, **figure)


def main(
    task: Task,
    model: str,
    data: Path,
    /,
    json: Path | None = None,
    view: Literal["audio", "text", "both"] = "audio",
    against: Path | None = None,
    thinking: bool = False,
    max_tokens: int | None = None,
    limit: int | None = None,
    worst: int = 3,
    cascade: str = "",
    language: str = "en",
    answers: Path | None = None,
    judge: str = "",
    backbone: str = "",
    voice: str = calls.VOICE,
    same_server: bool = False,
) -> None:
    """Score a model on a corpus. Scores are fractions. The same command again resumes.

    Args:
        task: What to score; docs/evaluation.md describes each.
        model: A saved model's folder, a Hugging Face name, or MODEL@URL of an OpenAI-compatible server.
        data: A corpus, in any format that data.py reads; or home:tasks, the quickstart's tasks for `calls`.
        json: Where the scores go, with the predictions beside them. The default is in runs/eval.
        view: Whether the model hears the clips, reads their transcripts, or does each in turn.
        against: Another run's .predictions.jsonl, for a paired comparison.
        thinking: Let a model that can think do so first.
        max_tokens: The longest reply: 256, or 1280 for reasoning, instructions and judged; 4096 more with thinking.
        limit: Score only the first rows.
        worst: How many of the worst rows to print.
        cascade: A Whisper model that writes the clips down, for MODEL to read.
        language: The clips' language, for the cascade.
        answers: BFCL's possible_answer folder, if it is not beside the data.
        judge: For `judged`: MODEL@URL of the LLM that grades.
        backbone: For `retention`: the model to compare with.
        voice: For `calls`: who speaks the turns that are text.
        same_server: The server still has the same model, so its saved predictions may be used again.
    """
    if max_tokens is None:
        max_tokens = (
            LONG_TOKENS if task in ("reasoning", "instructions", "judged") else SHORT_TOKENS
        )
        max_tokens += THOUGHT_TOKENS * thinking
    if max_tokens < 1 or worst < 0 or (limit is not None and limit < 1):
        raise InputError("--max-tokens and --limit must be 1 or more, and --worst 0 or more")
    if view != "audio" and (task in ("calls", "retention") or cascade and view == "text"):
        raise InputError(
            "calls and cascades always listen, and retention always reads: leave out --view"
        )
    exam = Exam(task, model, max_tokens, thinking, cascade, language, judge, backbone, voice)
    name = hashlib.sha256(repr((exam, data, view, limit)).encode()).hexdigest()[:8]
    json = json or Path(f"runs/eval/{task}-{name}.json")
    part = f".first-{limit}" if limit else ""  # a glance must not replace a whole run's predictions
    if json.is_dir() or json.resolve() == data.resolve():
        raise InputError(
            f"--json {json} is a folder or the data itself; name a file for the scores"
        )
    corpus = calls.home_tasks() if str(data) == "home:tasks" else open_corpus(data, "test")

    def rows() -> Iterable[Conversation | Item]:
        return islice(corpus if isinstance(corpus, list) else read_rows(corpus), limit)

    if task == "tools" and not any(isinstance(row, Conversation) and row.tools for row in rows()):
        raise InputError(
            f'no readable row of {data} offers "tools"; `data.py {data}` says what it holds'
        )
    key = read_answers(answers, data) if task == "tools" else {}
    theirs = predictions.read(against) if against else []
    json.parent.mkdir(parents=True, exist_ok=True)
    fingerprint, examiner = exam.fingerprint(), partial(examine, task, exam.examiner())

    def run(text_view: bool, suffix: str) -> tuple[list[dict], dict]:
        bar = tqdm(rows(), task, min(len(corpus), limit or len(corpus)), leave=False, disable=None)
        items, path = (
            (pose(task, row, key, text_view) for row in bar),
            json.with_suffix(part + suffix),
        )
        resume = same_server or not is_address(
            model
        )  # an address does not say which weights are behind it
        records = predictions.complete(
            path, fingerprint, examiner, items, 1 if task == "calls" else BATCH_SIZE, resume
        )
        return records, summarise(records, path)

    records, report = run(view == "text", ".predictions.jsonl")
    if view == "both":
        as_read, report["text_view"] = run(True, ".text.predictions.jsonl")
        report["speech_gap"] = differences(records, as_read)
    if against:
        with located(str(against)):
            report["against"] = differences(records, theirs)
    json.write_text(jsonlib.dumps(report, indent=1))
    show_worst(records, worst)
    show(report)


if __name__ == "__main__":
    cli(main)
