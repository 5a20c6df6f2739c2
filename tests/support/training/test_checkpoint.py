"""Work is never resumed on other inputs without a word, and the end of a run survives a kill and a full disk."""

import json
import resource
import shutil
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import huggingface_hub
import pytest
import torch
from conftest import ROOT
from fake_hub import hub as hub
from runs import assert_identical, column, harming, run, toy, write_chats

import train
from align import Alignment, align
from data import Source
from model import assemble, save
from support.formats.config import InputError
from support.formats.released import Parts
from support.training import checkpoint
from support.training.recipe import read_recipe

SOURCE = Source("sums", "sums.jsonl", kl=1.0)
RECIPE = toy(model=Parts("parent"), teacher="teacher", sources=[SOURCE], steps=3, packs_per_step=1, save_every=2)


@pytest.fixture(autouse=True)
def with_inputs_on_the_cpu(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.chdir(tmp_path)
    write_chats(Path("sums.jsonl"), 40)
    for name in "parent", "teacher":
        write_model(name, seed=0)


def write_model(name, seed):
    """Every seed gives the same config.json, and files of the same sizes."""
    shutil.rmtree(name, ignore_errors=True)
    save(assemble(toy().model, seed).build(torch.device("cpu"), torch.float32), Path(name))
    return Path(name)


def stop(recipe, out=Path("run")):
    with harming(out, "step", 1, "stop"), pytest.raises(InputError, match="told to stop"):
        run(recipe, out)
    return out


@pytest.mark.parametrize("name", ["parent", "teacher"])
@pytest.mark.parametrize("begin", [stop, run])
def test_other_weights_are_refused_until_the_old_ones_are_back(begin, name):
    out = begin(RECIPE, Path("run"))
    write_model(name, seed=1)
    for _ in range(2):
        with pytest.raises(InputError, match=f"{name} has changed since run"):
            run(RECIPE, out)
    write_model(name, seed=0)
    assert_identical(run(RECIPE, out), run(RECIPE, Path("whole")))


def test_inputs_may_move_and_those_of_a_finished_run_may_go(capsys):
    whole, out = run(RECIPE, Path("whole")), stop(RECIPE)
    Path("parent").rename("moved")
    Path("sums.jsonl").rename("moved.jsonl")
    moved = replace(RECIPE, model=Parts("moved"), sources=[replace(SOURCE, path="moved.jsonl")])
    assert_identical(run(moved, out), whole)
    run(RECIPE, whole)
    printed = capsys.readouterr()
    assert "finished already" in printed.out and "changed" not in printed.err
    write_chats(Path("moved.jsonl"), 41)
    with pytest.raises(InputError, match="different run .sources.0..path was sums.jsonl"):
        run(moved, whole)


def test_a_row_may_be_removed_but_a_corpus_not_swapped(capsys):
    out = stop(RECIPE)
    write_chats(Path("sums.jsonl"), 3)
    with pytest.raises(InputError, match="sums.jsonl .40 rows, now 3. has changed .* too much for a correction"):
        run(RECIPE, out)
    write_chats(Path("sums.jsonl"), 39)
    run(RECIPE, out)
    [note] = json.loads((out / "run.json").read_text())["corrections"]
    assert "sums.jsonl (40 rows, now 39) has changed since run" in note and note in capsys.readouterr().err


def test_a_run_keeps_to_its_revision_of_a_hub_model(hub):
    first, recipe = hub.publish(Path("parent")), replace(RECIPE, model=Parts("lab/model"))
    for name in "kept", "pinned":
        stop(recipe, Path(name))
    hub.publish(write_model("newer", seed=1))
    whole = run(RECIPE, Path("whole"))
    assert_identical(run(recipe, Path("kept")), whole)
    huggingface_hub.hf_hub_download("lab/model", "config.json")  # the cache moves on
    with pytest.raises(InputError, match=f"which was lab/model@{first}. has changed"):
        run(recipe, Path("pinned"))
    assert_identical(run(replace(recipe, model=Parts(f"lab/model@{first}")), Path("pinned")), whole)


def test_a_run_of_the_first_release_notices_what_it_recorded(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/released/v1", tmp_path / "v1"))
    recipe, config = read_recipe(Path("stage2.toml")), Path("model/config.json").read_text()
    Path("model/config.json").write_text(config + " ")
    with pytest.raises(InputError, match="model has changed since stopped"):
        run(recipe, Path("stopped"))
    Path("model/config.json").write_text(config)
    write_chats(Path("chats.jsonl"), 4)
    run(recipe, Path("stopped"))
    assert capsys.readouterr().err.count("has changed") == 1


def test_an_aligned_model_is_stale_once_its_clip_or_its_decoder_changes(capsys):
    clip = Path(shutil.copy(ROOT / "tests/digit.flac", "a.flac"))
    Path("clips.jsonl").write_text(json.dumps({"audio": "a.flac", "text": "a"}))
    recipe = Alignment(replace(toy().model, decoder="parent"), [Source("a", "clips.jsonl")], clips=2, steps=1)
    for _ in range(2):
        align(recipe, Path("aligned"))
    assert capsys.readouterr().out.count("finished already") == 1
    write_model("parent", seed=1)
    with pytest.raises(InputError, match="parent has changed since aligned"):
        align(recipe, Path("aligned"))
    clip.write_bytes(clip.read_bytes()[::-1])
    with pytest.raises(InputError, match="clips.jsonl has changed since aligned"):
        align(recipe, Path("aligned"))


@pytest.mark.parametrize("place", ["support.training.checkpoint.finish", "support.training.metrics.report"])
def test_a_kill_just_after_the_export_still_gets_its_report(place):
    with patch(place, side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        run(RECIPE, Path("run"))
    train.train(RECIPE, Path("run"))
    left = {path.name for path in Path("run").glob("[!.]*")}
    assert left == {"run.json", "metrics.jsonl", "model", "loss.png", "exposure.json"}


@contextmanager
def no_room_in(name):
    """While this function of checkpoint.py runs, writing a large file really fails."""
    original, limits = getattr(checkpoint, name), resource.getrlimit(resource.RLIMIT_FSIZE)

    def limited(*args):
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
        try:
            return original(*args)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with patch.object(checkpoint, name, limited):
        yield


@pytest.mark.parametrize("place, kept", [("save", 1), ("save_model", 3)])
def test_a_full_disk_is_a_clear_error_and_the_run_continues_from_its_last_checkpoint(place, kept):
    out = stop(RECIPE)
    with no_room_in(place), pytest.raises(InputError, match=f"could not write run.*\n.*from run/checkpoint-{kept}"):
        run(RECIPE, out)
    assert not list(out.glob(".partial-*"))
    timings = column(out, "seconds")[:kept]
    assert_identical(run(RECIPE, out), run(RECIPE, Path("whole")))
    assert column(out, "seconds")[:kept] == timings  # those steps were not taken again


def test_with_no_room_for_the_last_checkpoint_the_model_is_still_written():
    with no_room_in("save"):
        run(replace(RECIPE, save_every=100), Path("run"))
    assert_identical(Path("run"), run(RECIPE, Path("whole")))
