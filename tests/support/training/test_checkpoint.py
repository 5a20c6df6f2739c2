"""A run's folder: changed inputs, kills and full disks, more steps, and checkpoints that open as models."""

import json
import resource
import shutil
from contextlib import chdir, contextmanager
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import huggingface_hub
import pytest
import torch
from conftest import ROOT
from fake_hub import hub as hub
from runs import after, assert_identical, column, harming, run, tensors, toy, write_chats
from voices import toy_recipe

import eval
import generate
import train
from align import Alignment, align
from data import Source
from model import assemble, load, save
from support.formats.config import InputError
from support.formats.released import Parts
from support.training import checkpoint
from support.training.recipe import read_recipe
from voila.model import load as load_voila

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
    assert left == {"run.json", "metrics.jsonl", "model", "loss.png", "exposure.json", "checkpoint-2", "checkpoint-3"}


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


def names(out):
    return [path.name for path in checkpoint.saved(out)]


def flip_a_bit(folder):
    path = min(folder.glob("*.safetensors"))
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)


def test_a_checkpoint_that_does_not_read_back_costs_neither_older_one():
    recipe, folders = replace(RECIPE, steps=5, save_every=1), []

    def spoil_the_third(state, folder, cluster):
        folders.append(folder)
        if len(folders) == 3:
            flip_a_bit(folder)

    with after(checkpoint, "transfer", spoil_the_third), pytest.raises(InputError, match="did not read back"):
        run(recipe, Path("run"))
    assert names(Path("run")) == ["checkpoint-1", "checkpoint-2"] and len(set(folders)) == 3
    assert_identical(run(recipe, Path("run")), run(recipe, Path("whole")))
    assert names(Path("run")) == ["checkpoint-4", "checkpoint-5"]


def test_a_damaged_checkpoint_names_the_one_before_it():
    out = stop(RECIPE, stop(RECIPE))
    flip_a_bit(out / "checkpoint-2")
    with pytest.raises(InputError, match="checkpoint-2 is damaged.*remove it.*continues from run/checkpoint-1"):
        run(RECIPE, out)
    shutil.rmtree(out / "checkpoint-2")
    assert_identical(run(RECIPE, out), run(RECIPE, Path("whole")))


def test_a_checkpoint_is_written_in_small_files():
    with patch.object(checkpoint, "FILE_BYTES", 2**17):
        out = stop(RECIPE)
    sizes = [path.stat().st_size for path in out.glob("checkpoint-1/*.safetensors")]
    largest_tensor = max(tensor.nbytes for tensor in tensors(out / "checkpoint-1").values())
    assert len(sizes) > 5 and max(sizes) < 2**17 + largest_tensor + 4096  # with its header
    assert_identical(run(RECIPE, out), run(RECIPE, Path("whole")))


def test_a_bf16_export_is_the_rounded_model_and_its_checkpoint_stays_fp32():
    out, exact = run(replace(RECIPE, export_bf16=True), Path("run")), tensors(run(RECIPE, Path("fp32")) / "model")
    rounded = {name: tensor.bfloat16() for name, tensor in exact.items()}
    torch.testing.assert_close(tensors(out / "model"), rounded, rtol=0, atol=0)
    assert {tensor.dtype for tensor in tensors(out / "checkpoint-3").values()} == {torch.float32}


FLAT = replace(RECIPE, warmup=0.0, final_rate=1.0)  # whose rate does not depend on the number of steps


@pytest.mark.parametrize("begin", [stop, run])
def test_more_steps_continue_a_run_just_where_it_was(begin):
    out, longer = begin(FLAT, Path("run")), replace(FLAT, steps=6)
    timings = column(out, "seconds")
    assert_identical(run(longer, stop(longer, out)), run(longer, Path("whole")))
    assert column(out, "seconds")[: len(timings)] == timings
    assert (out / "exposure.json").read_text() == Path("whole/exposure.json").read_text()
    with pytest.raises(InputError, match="steps was 6, not 3.*--steps 6 or more"):
        run(FLAT, out)


def test_an_extended_run_keeps_each_earlier_model_and_takes_the_longer_schedule():
    out, models = Path("run"), {}
    for steps in 3, 5, 8:
        models[steps] = tensors(run(replace(RECIPE, steps=steps), out) / "model")
    for steps in 3, 5:
        torch.testing.assert_close(tensors(out / f"model-{steps}"), models[steps], rtol=0, atol=0)
    lengths = [3, 3, 3, 5, 5, 8, 8, 8]
    shares = [train.schedule(step, replace(RECIPE, steps=steps)) for step, steps in enumerate(lengths, 1)]
    assert column(out, "learning_rate") == pytest.approx([RECIPE.learning_rate * share for share in shares])


def test_a_refused_extension_leaves_the_model_where_it_is():
    out = run(RECIPE, Path("run"))
    with pytest.raises(InputError, match="learning_rate was"):
        run(replace(RECIPE, steps=6, learning_rate=1.0), out)
    write_model("teacher", seed=1)
    with pytest.raises(InputError, match="teacher has changed"):
        run(replace(RECIPE, steps=6), out)
    assert (out / "model").exists() and not (out / "model-3").exists()


def test_a_finished_run_with_no_checkpoint_continues_from_its_model(capsys):
    """At a rate of almost 0, the weights after the extension show what it began with."""
    recipe = toy(steps=3, keep_checkpoints=False)
    out, longer = run(recipe, Path("run")), replace(recipe, steps=5)
    assert not names(out)
    unbroken = run(longer, shutil.copytree(out, Path("unbroken")))
    with patch.object(train, "schedule", return_value=1e-9):
        still = run(longer, shutil.copytree(out, Path("still")))
    torch.testing.assert_close(tensors(still / "model"), tensors(out / "model"), rtol=0, atol=1e-6)
    assert_identical(run(longer, stop(longer, out)), unbroken)
    assert "continues from run/model-3, without the optimizer's moments" in capsys.readouterr().out
    tokens = [[row["tokens"] for row in sources.values()] for sources in column(out, "sources")]
    assert column(out, "step") == [1, 2, 3, 4, 5] and tokens[3] != tokens[0]  # the data did not start over


def test_the_laptop_recipes_keep_no_checkpoints_and_the_papers_export_bf16():
    for name in "quickstart-1", "quickstart-2", "barista-2", "an4-2":
        assert not read_recipe(ROOT / f"recipes/{name}.toml").keep_checkpoints
    assert all(read_recipe(ROOT / f"recipes/apriel-{stage}.toml").export_bf16 for stage in (1, 2))


def assert_opens_as_the_export(out, load=load):
    folder = checkpoint.saved(out)[-1].rename(Path("elsewhere").resolve())
    exported = load((out / "model").resolve(), "fp32")
    with chdir(out):
        ours = load(folder, "fp32")
    torch.testing.assert_close(ours.state_dict(), exported.state_dict(), rtol=0, atol=0)
    assert ours.config.get("tools") == exported.config.get("tools")


@pytest.mark.parametrize("parts", [Parts("parent"), toy().model, replace(toy().model, decoder="parent")])
@pytest.mark.parametrize("learns", ["projector", "decoder.layers"])
def test_a_checkpoint_opens_as_a_model_from_any_folder(parts, learns):
    Path("tools.json").write_text('[{"name": "ring"}]')
    recipe = toy(model=parts, train=[learns], steps=1, packs_per_step=1, muon=True, tools="tools.json")
    assert_opens_as_the_export(run(recipe, Path("run")))


def test_a_checkpoint_takes_its_frozen_encoder_from_the_hub(hub):
    from transformers import WhisperConfig, WhisperModel

    sizes = {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 8}
    WhisperModel(WhisperConfig(**toy().model.encoder | sizes)).save_pretrained("whisper")
    hub.publish(Path("whisper"))
    assert_opens_as_the_export(run(toy(model=replace(toy().model, encoder="lab/model"), steps=1), Path("run")))


def test_a_voila_checkpoint_opens_as_a_model(tmp_path):
    assert_opens_as_the_export(run(toy_recipe(tmp_path, steps=1), Path("run")), load_voila)


def test_the_commands_take_a_checkpoint_of_an_unfinished_run(capsys):
    folder = stop(replace(RECIPE, train=["projector"])) / "checkpoint-1"
    generate.main(str(folder), prompt="1 + 1?", max_tokens=3)
    assert capsys.readouterr().out
    Path("clips.jsonl").write_text(json.dumps({"audio": str(ROOT / "tests/digit.flac"), "text": "a"}))
    eval.main("asr", str(folder), Path("clips.jsonl"), json=Path("scores.json"), max_tokens=3)
    assert json.loads(Path("scores.json").read_text())["examples"] == 1

    write_model("parent", seed=1)
    with pytest.raises(InputError, match="frozen weights from .*parent, which has changed or gone"):
        load(folder)
    write_model("parent", seed=0)
    min(folder.glob("*.safetensors")).unlink()
    with pytest.raises(InputError, match="safetensors is missing"):
        load(folder)
