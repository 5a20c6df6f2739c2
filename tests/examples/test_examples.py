"""Every example runs from its first command to its report, at a tiny size, on the real models."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import ROOT

pytestmark = pytest.mark.slow


def nanovoice(folder, *arguments, check=True):
    command = [sys.executable, ROOT / "__main__.py", *arguments]
    return subprocess.run(command, cwd=folder, check=check, stderr=None if check else subprocess.PIPE, text=True)


def make(folder, target, *variables):
    """Run the Makefile's own commands in `folder`, where recipes of two steps hide the real ones."""
    (folder / "recipes").mkdir()
    for recipe in ROOT.glob(f"recipes/{target}-*.toml"):
        text = re.sub(r"(?m)^steps = \d+", "steps = 2", recipe.read_text())
        (folder / "recipes" / recipe.name).write_text(re.sub(r"(?m)^clips = \d+", "clips = 8", text))
    dry_run = ["make", "--dry-run", "--silent", "--assume-old=.venv/core", target, *variables]
    smaller = {"barista": ["--count", "12"], "declines": ["--count", "4"], "eval": ["--max-tokens", "4"]}
    for line in subprocess.check_output(dry_run, cwd=ROOT, text=True).splitlines():
        program, script, *arguments = shlex.split(line)
        name = arguments.pop(0).removeprefix("examples.") if script == "-m" else Path(script).stem
        arguments += smaller.get(name, [])
        if script == "-m":
            nanovoice(folder, name, *arguments)
        elif program != "echo":
            subprocess.run([sys.executable, ROOT / script, *arguments], cwd=folder, check=True)
        for test in ("test", "labels") if name == "barista" else ():
            path = folder / f"runs/barista/{test}.jsonl"
            path.write_text("".join(path.read_text().splitlines(keepends=True)[:2]))
    return read_report(folder / "runs" / target)


def read_report(out):
    assert (out / "model/config.json").exists()
    return json.loads((out / "report.json").read_bytes())


@pytest.fixture
def digits(tmp_path):
    """A manifest of twelve speakers, who all happen to have made the same recording."""
    rows = [{"audio_filepath": str(ROOT / "tests/digit.flac"), "text": "seven", "speaker": f"s{i}"} for i in range(12)]
    (tmp_path / "digits.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return tmp_path / "digits.jsonl"


def test_the_quickstart_and_the_ablation_that_starts_from_it(tmp_path):
    nanovoice(tmp_path, "quickstart", "--scale", "0.005")
    assert len(read_report(tmp_path / "runs/quickstart")["tool_accuracy"]) == 4
    assert "begun with --scale 0.005" in nanovoice(tmp_path, "quickstart", check=False).stderr
    nanovoice(tmp_path, "ablation", "--scale", "0.005", "--steps", "1", "--seeds", "1")
    assert list(read_report(tmp_path / "runs/ablation")) == ["ce", "ce-replay", "kl", "mixture"]


def test_the_listener_and_a_barista_that_starts_from_it(tmp_path, digits):
    nanovoice(tmp_path, "listener", "--scale", "0.002", "--data", digits, "--dev", digits)
    report = read_report(tmp_path / "runs/listener")
    assert len(report["quiz"]["accuracy"]) == 4 and {"wer", "wer_by_hours"} <= report.keys()
    other = digits.with_name("other.jsonl")
    other.write_text(digits.read_text().replace("seven", "eight"))
    assert "other --data" in nanovoice(tmp_path, "listener", "--scale", "0.002", "--data", other, check=False).stderr

    report = make(tmp_path, "barista", "FROM=listener", f"OTHER={digits}")
    assert (report["examples"], report["failed"]) == (2, 0)
    assert list(json.loads((tmp_path / "runs/barista/false-calls.json").read_bytes())) == [str(digits)]


def test_the_barista(tmp_path):
    report = make(tmp_path, "barista")
    assert (report["examples"], report["failed"]) == (2, 0)


def test_an4(tmp_path, digits):
    report = make(tmp_path, "an4", f"DATA={digits}")
    assert (report["examples"], report["failed"]) == (10, 0)


def test_voila(tmp_path, digits):
    nanovoice(tmp_path, "voila_quickstart", "--scale", "0.001", "--data", digits)
    tasks = {"asr", "tts", "unseen_voices", "answers", "answers_to_piper", "personas", "turns", str(digits)}
    assert read_report(tmp_path / "runs/voila").keys() == tasks


@pytest.mark.parametrize("command", ["quickstart", "ablation", "voila_quickstart"])
def test_bad_human_speech_is_refused_before_any_work(tmp_path, command):
    (tmp_path / "bad.jsonl").write_text('{"audio_filepath": "gone.wav", "text": "hello"}\n')
    assert "gone.wav not found" in nanovoice(tmp_path, command, "--data", "bad.jsonl", check=False).stderr
    assert not (tmp_path / "runs").exists()
