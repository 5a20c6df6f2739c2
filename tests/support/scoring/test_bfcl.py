"""Our verdict on a call is BFCL's. For the comparison with its own checker: pip install --no-deps bfcl-eval."""

import copy
import importlib
import json
import random
import sys
from collections import Counter
from pathlib import Path
from unittest.mock import MagicMock

import pytest

from support.formats.config import InputError
from support.formats.corpora import open_corpus
from support.scoring import bfcl
from support.scoring.questions import make_item, read_answers, read_rows

FIELDS = {
    "base": {"type": "integer"},
    "height": {"type": "number"},
    "unit": {"type": "string"},
    "sides": {"type": "array", "items": {"type": "integer"}},
    "style": {"type": "object"},
}
TOOLS = [{"function": {"name": "geo_area", "parameters": {"properties": FIELDS, "required": ["base"]}}}]
ALLOWED = {
    "base": [10],
    "height": [5.0],
    "unit": ["sq. m", ""],
    "sides": [[3, 4], ""],
    "style": [{"colour": ["red"], "width": [1, ""]}, ""],
}


def call(name="geo_area", **arguments):
    given = {"base": 10, "height": 5.0} | arguments
    return {"name": name, "arguments": {key: value for key, value in given.items() if value is not None}}


@pytest.mark.parametrize(
    "made", [call(), call(height=5), call(unit="SQ_M"), call(sides=[3, 4]), call(style={"colour": "Red"})], ids=str
)
def test_what_the_rules_allow(made):
    assert bfcl.is_right([made], [{"geo.area": ALLOWED}], TOOLS)


@pytest.mark.parametrize(
    "made",
    [
        [],
        [call(), call()],
        [call("area")],
        [call(base=999, height="banana")],
        [call(base=10.0)],
        [call(base="10")],
        [call(height=5.001)],
        [call(height=None)],
        [call(depth=1)],
        [call(unit="sq. ft")],
        [call(sides=[4, 3])],
        [call(sides=["3", "4"])],
        [call(style={"width": 1})],
        [call(style={"colour": "red", "dash": 1})],
    ],
    ids=str,
)
def test_what_the_rules_refuse(made):
    assert not bfcl.is_right(made, [{"geo.area": ALLOWED}], TOOLS)


def test_parallel_calls_match_in_any_order_and_once_each():
    due = [{"geo.area": ALLOWED}, {"geo.area": ALLOWED | {"base": [2]}}]
    assert bfcl.is_right([call(base=2), call()], due, TOOLS) and not bfcl.is_right([call(), call()], due, TOOLS)


def test_irrelevance_wants_no_call_and_relevance_any():
    assert [bfcl.is_right(made, due, TOOLS) for due in ([], None) for made in ([], [call()])] == [1, 0, 0, 1]


def test_a_malformed_answer_is_refused_by_its_line(tmp_path):
    (path := tmp_path / "key.json").write_text('\n{"id": "simple_0", "ground_truth": [{"f": {"x": 1}}]}\n')
    with pytest.raises(InputError, match="key.json, line 2: the values allowed for x must be a list"):
        read_answers(path, tmp_path)


def picked(allowed, rng):
    """Arguments that the answer allows."""

    def value(option):
        if isinstance(option, dict) and all(isinstance(options, list) for options in option.values()):
            return picked(option, rng)
        return [*map(value, option)] if isinstance(option, list) else option

    chosen = {key: rng.choice(options or [""]) for key, options in allowed.items()}
    return {key: value(option) for key, option in chosen.items() if option != ""}


def right_calls(item, rng):
    due = (pair for answer in item.wanted["bfcl"] for pair in answer.items())
    return [{"name": bfcl.undotted(name), "arguments": picked(allowed, rng)} for name, allowed in due]


def items_of(path):
    answers = read_answers(None, path)
    return [make_item("tools", row, answers) for row in read_rows(open_corpus(path))]


def test_the_leaderboards_own_files_are_read_with_their_answers(shared):
    items, rng = items_of(shared / "formats/bfcl"), random.Random(0)
    assert len(items) == 120 and not any(item.error for item in items)
    assert not any('"type": "dict"' in json.dumps(item.questions[0].tools) for item in items)
    made = [(right_calls(item, rng), item.wanted["bfcl"], item.questions[0].tools) for item in items]
    assert sum(bfcl.is_right(*case) for case in made) >= 117  # a few answers let a required argument be left out
    assert sum(bfcl.is_right([], *case[1:]) for case in made) == 20


def spoiled(value, rng):
    """A near miss, which may or may not still be right."""
    if isinstance(value, dict | list) and value and rng.random() < 0.8:
        place, value = rng.choice(list(value) if isinstance(value, dict) else range(len(value))), copy.copy(value)
        if rng.random() < 0.2:
            del value[place]
        else:
            value[place] = spoiled(value[place], rng)
        return value
    near = [str(value), str(value).upper(), f"{value}.", f"{value}s", [value], None, True, "", 1, [], {}]
    if isinstance(value, int | float):
        near += 3 * [float(value), int(value), value + 1]
    return rng.choice(near + ([value[::-1]] if isinstance(value, list) else []))


@pytest.mark.parametrize("category", ["simple_python", "multiple", "parallel", "parallel_multiple", "live_simple"])
def test_our_verdicts_equal_the_official_checkers(category, monkeypatch):
    package = pytest.importorskip("bfcl_eval")
    for heavy in (
        "constants.model_config",
        *(f"eval_checker.ast_eval.type_convertor.{n}_type_converter" for n in ("java", "js")),
    ):
        monkeypatch.setitem(sys.modules, f"bfcl_eval.{heavy}", MagicMock())  # every vendor's SDK, and parsers
    official = importlib.import_module("bfcl_eval.eval_checker.ast_eval.ast_checker")
    rng, verdicts = random.Random(0), Counter()
    for item in items_of(Path(package.__file__).parent / f"data/BFCL_v4_{category}.json"):
        asked, due = item.questions[0], item.wanted["bfcl"]
        for attempt in range(20):
            made = right_calls(item, rng)
            rng.shuffle(made)
            if attempt > 2 and isinstance(arguments := spoiled(made[0]["arguments"], rng), dict):
                made[0]["arguments"] = arguments
            theirs = [{call["name"]: call["arguments"]} for call in made]
            try:
                valid = official.ast_checker(
                    asked.row["tools"], theirs, due, official.Language.PYTHON, category, "any"
                )["valid"]
            except (AttributeError, TypeError):  # it crashes on some values of the wrong shape
                valid = False
            assert bfcl.is_right(made, due, asked.tools) == valid, (item.where, made, due)
            verdicts[valid] += 1
    print(category, verdicts)
    assert min(verdicts[True], verdicts[False]) > 500
