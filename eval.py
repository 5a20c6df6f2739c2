"""Ask a model, mark its replies, and report each score with an interval (Apriel Voice, 8).

A row's *marks* are counts that add up over rows, and the last count is the row's size:

    wanted            got              wer marks
    set a timer       set the timer    [1, 3]       1 wrong word of 3
    stop              stop             [0, 1]
                                sum    [1, 4]   ->  the corpus's word error rate is 0.25

So every score is a function of one sum. The paper gives that number alone. To see how far it can be
trusted (ours), draw the rows again at random and add up again: the bootstrap (Efron, 1979).

Shapes: N rows, K counts, R runs on the same rows (such as seeds), B draws.
"""

import json as jsonlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Literal

import numpy as np
from tqdm import tqdm

from model import SpeechModel, load
from support.formats.config import InputError, cli, located, replacing
from support.formats.conversation import Conversation
from support.formats.tool_calls import Reply
from support.scoring import backends, bfcl, calls, display, predictions, retention, scoring
from support.scoring.questions import Item, Task, TestSet, make_item

BATCH_SIZE = 64
SHORT_TOKENS, LONG_TOKENS, THOUGHT_TOKENS = 256, 1280, 4096
DRAWS = 2000


# Ask and mark.


def mark(task: str, item: Item, replies: list[Reply], judge: str) -> scoring.Marks:
    """Compare a row's replies with its reference. Only `tools` has more than one reply a row."""
    wanted, text = item.wanted, replies[0].content
    match task:
        case "asr":
            return scoring.recognition(wanted, text)
        case "translation":
            return scoring.translation(wanted, text)
        case "reasoning":
            return scoring.reasoning(wanted, text)
        case "instructions":
            return scoring.instructions(wanted, text)
        case "judged":
            return scoring.judged(item.asked, wanted, text, judge)
    if "bfcl" in wanted:  # BFCL's rows come with rules of their own
        right = bfcl.is_right(replies[0].calls, wanted["bfcl"], item.questions[0].tools)
        return {"accuracy": [right, 1]}
    return scoring.tool_calls(wanted, replies)


def ask_and_mark(task: str, ask: backends.Ask, items: list[Item], judge: str = "") -> None:
    """Give each item its marks, or its error. All their questions are asked as one batch."""
    readable = [item for item in items if not item.error]
    answers = iter(ask([question for item in readable for question in item.questions]))
    for item in readable:
        with item.recording_errors():
            replies = item.receive([next(answers) for _ in item.questions])
            with located(item.where):
                item.marks = mark(task, item, replies, judge)
    for item in items:
        if item.error and item.questions:  # mark an empty reply, to learn the failed row's size
            with suppress(InputError):
                item.marks = mark(task, item, [Reply("", [])] * len(item.questions), judge)


# Add up.


def tables(records: list[dict]) -> dict[str, np.ndarray]:
    """The rows' marks, as one (N, K) table for each score.

    A row that failed counts as wrong: dropping it would reward a model for failing.
    A reply that was cut off cannot pass either, since it might have gone on to say anything.
    """
    failed = np.array([bool(record["error"]) for record in records])  # (N,)
    cut = np.array([bool(record.get("cut")) for record in records])  # (N,)
    found = {}
    for name in dict.fromkeys(name for record in records for name in record["marks"]):
        known = [record["marks"][name] for record in records if name in record["marks"]]
        unknown = np.mean(known, axis=0)  # (K,): a row that could not be read gets the mean size
        if name in scoring.MEASUREMENTS:  # such as latency, where nothing is right or wrong
            unknown = np.zeros_like(unknown)
        table = np.array([record["marks"].get(name, unknown) for record in records], float)
        if name in scoring.ERROR_RATES:
            table[failed, 0] = table[failed, 1]  # every word is an error
        elif name in scoring.PARTIAL_CREDIT:
            table[failed, :-1] = 0  # nothing is right
        elif name not in scoring.MEASUREMENTS:
            table[failed | cut, :-1] = 0
        found[name] = table
    # BLEU takes one tokeniser for a whole corpus. Each row was counted both ways.
    by_character = found.pop("bleu_by_character", None)
    if by_character is not None and scoring.is_unspaced([r["wanted"] or "" for r in records]):
        found["bleu"] = by_character
    return found


def score(name: str, sums: np.ndarray) -> float:
    """(K,) -> the score. For most, that is the first count over the last."""
    if name == "bleu":
        return scoring.bleu(sums)
    mean = float(sums[0] / (sums[-1] or 1))
    if name == "responsiveness":
        return float(np.interp(mean, [calls.FAST_S, calls.SLOW_S], [1, 0]))
    return mean


def marks(
    task: str, model: SpeechModel, rows: Iterable[Conversation], backbone: SpeechModel | None = None
) -> dict[str, np.ndarray]:
    """The plain version, for a model in memory. Nothing is saved, and a bad row is an error.

    Only the task `retention` takes a `backbone`: it compares the two models' predictions.
    """
    items = (make_item(task, row, {}) for row in rows)
    records = []
    while batch := list(islice(items, BATCH_SIZE)):
        if backbone:
            retention.mark(model, backbone, SHORT_TOKENS, batch)
        else:
            ask_and_mark(task, partial(backends.local, model, SHORT_TOKENS, False), batch)
        for item in batch:
            if item.error:
                raise InputError(item.error)
            records.append(item.record())
    if not records:
        raise InputError("there are no examples to score")
    display.problems(records)
    return tables(records)


def evaluate(
    task: str, model: SpeechModel, rows: Iterable[Conversation], backbone: SpeechModel | None = None
) -> dict[str, float]:
    """The scores alone."""
    found = marks(task, model, rows, backbone)
    scores = {name: score(name, table.sum(0)) for name, table in found.items()}
    return {"examples": max(len(table) for table in found.values())} | scores


# How sure is a score, and do two runs differ?


def bootstrap(name: str, runs: np.ndarray) -> np.ndarray:
    """(R, N, K) -> (1 + B,): the score, then its value on each draw with replacement.

    The seed is fixed, so two results of one shape are paired, and may be subtracted draw by draw.
    """
    R, N, _ = runs.shape
    rng = np.random.default_rng(0)
    scores = [score(name, runs.sum((0, 1)))]
    for _ in range(DRAWS):
        table = runs[rng.integers(R, size=R)].sum(0)  # (N, K)
        sums = table[rng.integers(N, size=N)].sum(0)  # (K,)
        scores.append(score(name, sums))
    return np.array(scores)


def estimate(scores: np.ndarray) -> dict:
    """(1 + B,) -> the value, and the interval that holds 95% of the draws."""
    interval = np.quantile(scores[1:], [0.025, 0.975])
    return {"value": float(scores[0]), "interval": interval.tolist()}


def report(records: list[dict]) -> dict:
    """The scores as plain numbers, with their intervals under a key of their own."""
    found: dict = {"examples": len(records), "intervals": {}}
    for name, table in tables(records).items():
        figure = estimate(bootstrap(name, table[None]))
        found[name] = figure["value"]
        found["intervals"][name] = figure["interval"]
    return found


def compare(name: str, ours: np.ndarray, theirs: np.ndarray) -> dict:
    """Two (N, K) tables -> ours minus theirs, and p: how often chance gives as large a gap.

    If the runs were equally good, it would not matter which of them gave which reply. So swap their
    marks on a random half of the rows, and look at the gap again (a paired permutation test).
    """
    gaps = bootstrap(name, ours[None]) - bootstrap(name, theirs[None])  # (1 + B,)
    rng = np.random.default_rng(0)
    as_large = 1  # the real gap counts as one, so p is never 0
    for _ in range(DRAWS):
        swap = rng.random((len(ours), 1)) < 0.5  # (N, 1)
        a = score(name, np.where(swap, theirs, ours).sum(0))
        b = score(name, np.where(swap, ours, theirs).sum(0))
        as_large += bool(abs(a - b) >= abs(gaps[0]) - 1e-12)  # a tie must survive rounding
    return estimate(gaps) | {"p": as_large / (1 + DRAWS)}


def differences(ours: list[dict], theirs: list[dict]) -> dict[str, dict]:
    predictions.check_paired(ours, theirs)
    a, b = tables(ours), tables(theirs)
    if not a.keys() & b.keys():
        raise InputError("the runs have no score in common; are they of the same task?")
    return {name: compare(name, a[name], b[name]) for name in a if name in b}


# The command: the same, for any backend, with each row saved as soon as it is marked.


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
        model: A saved model, a Hugging Face name, or MODEL@URL of an OpenAI-compatible server.
        data: A corpus that data.py reads; or home:tasks, the quickstart's tasks for `calls`.
        json: Where the scores go, with the predictions beside them. The default is in runs/eval.
        view: Whether the model hears the clips, reads their transcripts, or does each in turn.
        against: Another run's .predictions.jsonl, for a paired comparison.
        thinking: Let a model that can think do so first.
        max_tokens: 256, or 1280 for reasoning, instructions and judged; 4096 more with thinking.
        limit: Score only the first rows.
        worst: How many of the worst rows to print.
        cascade: A Whisper model that transcribes the clips, for MODEL to read.
        language: The clips' language, for the cascade.
        answers: BFCL's possible_answer folder, if it is not beside the data.
        judge: For `judged`: MODEL@URL of the LLM that grades.
        backbone: For `retention`: the model to compare with.
        voice: For `calls`: who speaks the turns that are text.
        same_server: The server still has the same model, so its saved predictions may be reused.
    """
    if max_tokens is None:
        is_long = task in ("reasoning", "instructions", "judged")
        max_tokens = (LONG_TOKENS if is_long else SHORT_TOKENS) + THOUGHT_TOKENS * thinking
    if max_tokens < 1 or worst < 0 or (limit is not None and limit < 1):
        raise InputError("--max-tokens and --limit must be 1 or more, and --worst 0 or more")
    run = backends.Run(task, model, max_tokens, thinking, cascade, language, judge, backbone, voice)
    run.check(view)
    test_set = TestSet(task, data, answers, limit)
    if json:
        predictions.check_replaceable(json, test_set.size, view == "both")
    json = json or predictions.default_path(run, data, view, limit)
    theirs = predictions.read(against) if against else []

    mark_batch: Callable[[list[Item]], None]
    if task == "retention":
        mark_batch = partial(retention.mark, load(model), load(backbone), max_tokens)
    elif task == "calls":
        mark_batch = partial(calls.mark, run, backends.open_model(model))
    elif backends.is_voila(model):
        from voila.eval import make_ask

        mark_batch = partial(ask_and_mark, task, make_ask(run), judge=judge)
    else:
        mark_batch = partial(ask_and_mark, task, backends.make_ask(run), judge=judge)
    fingerprint = predictions.fingerprint(run)
    batch_size = 1 if task == "calls" else BATCH_SIZE  # calls run in real time: save after each
    resume = same_server or not backends.is_address(model)  # a server's weights cannot be hashed

    def score_view(text_view: bool, suffix: str) -> tuple[list[dict], dict]:
        # A run on the first rows must not replace a whole run's predictions.
        path = json.with_suffix(f".first-{limit}{suffix}" if limit else suffix)
        items = tqdm(test_set.items(text_view), task, test_set.size, leave=False, disable=None)
        records = predictions.complete(path, fingerprint, mark_batch, items, batch_size, resume)
        return records, display.problems(records) | report(records) | {"predictions": str(path)}

    records, scores = score_view(view == "text", ".predictions.jsonl")
    if view == "both":
        text_records, scores["text_view"] = score_view(True, ".text.predictions.jsonl")
        scores["speech_gap"] = differences(records, text_records)
    if against:
        with located(str(against)):
            scores["against"] = differences(records, theirs)
    with replacing(json) as scratch:
        scratch.write_text(jsonlib.dumps(scores, indent=1))

    name, table = next(iter(tables(records).items()))  # the task's first score ranks the rows
    display.worst_rows(records, name, [score(name, row) for row in table], worst)
    display.scores(scores)


if __name__ == "__main__":
    cli(main)
