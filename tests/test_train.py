"""The training loop in one process, and the dry run."""

import json
import re
import shutil
import signal
from dataclasses import replace
from unittest.mock import patch

import plainly
import psutil
import pytest
import torch
import torch.nn.functional as F
from runs import (
    ROOT,
    after,
    assert_identical,
    column,
    harming,
    job,
    launch,
    run,
    spoil_later,
    tensors,
    toy,
    write_chats,
)

import train
from data import DataShard, Source
from model import Blueprint, Encoder, assemble, load
from support.formats.config import InputError
from support.formats.released import Parts
from support.formats.toy import beeps
from support.layers.hardware import hardware
from support.training import checkpoint, parallel, plan
from support.training.muon import Muon
from support.training.recipe import read_recipe
from train import schedule

SHORT = toy(steps=8, packs_per_step=2, save_every=2)


@pytest.fixture(scope="module", autouse=True)
def on_the_cpu():
    with pytest.MonkeyPatch.context() as patcher:
        patcher.setenv("CUDA_VISIBLE_DEVICES", "")
        patcher.setattr(torch.cuda, "is_available", lambda: False)
        yield


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """An uninterrupted run."""
    out = tmp_path_factory.mktemp("whole")
    train.train(SHORT, out)
    return out


def stopped(recipe, out, steps):
    with harming(out, "step", steps, "stop"), pytest.raises(InputError, match="told to stop"):
        run(recipe, out)
    return checkpoint.saved(out)[-1]


def changed(out, recipe):
    """The tensors that differ from those that the run began with."""
    before, now = assemble(recipe.model, recipe.seed).tensors, tensors(out / "model")
    return {name for name in now if not torch.equal(now[name], before[name][...].to(now[name].dtype))}


def test_the_loss_falls_and_the_run_reports_itself(whole):
    assert column(whole, "step") == list(range(1, 9))
    first, *_, last = (sources["transcripts"]["ce"] for sources in column(whole, "sources"))
    assert last < first - 0.5
    assert min(column(whole, "tokens_per_second") + column(whole, "mfu")) > 0
    assert all(wait < seconds for wait, seconds in zip(column(whole, "teacher_wait"), column(whole, "seconds")))
    seen = sum(row["loss_tokens"] for sources in column(whole, "sources") for row in sources.values())
    assert json.loads((whole / "exposure.json").read_bytes())["(all)"]["loss_tokens"] == seen
    assert (whole / "loss.png").exists()
    assert [path.name for path in checkpoint.saved(whole)] == ["checkpoint-6", "checkpoint-8"]


def test_the_schedule_warms_up_and_decays_to_a_tenth():
    shares = [schedule(step, toy(steps=100)) for step in (1, 10, 20, 60, 100)]
    assert shares == pytest.approx([0.05, 0.5, 1, 0.55, 0.1])


def test_a_step_is_the_mean_over_all_its_supervised_tokens(whole, tmp_path):
    """The oracle takes each turn alone, unpacked, and divides once. Averaging by pack would give another loss."""
    recipe = toy(model=Parts(str(whole / "model")), steps=1, packs_per_step=4, clip_norm=0.01)
    student, frozen = (load(whole / "model", "fp32") for _ in range(2))
    parameters = [*student.decoder.requires_grad_().parameters(), *student.projector.requires_grad_().parameters()]

    def log_softmax(model, turn):
        hidden = plainly.hidden(model, turn.tokens)[[i - 1 for i in turn.supervised]]
        return (hidden @ model.decoder.head.T).log_softmax(-1)

    def example_loss(example):
        source, total = recipe.sources[example.source], 0
        for i, turn in enumerate(example.audio_view):
            log_q = log_softmax(student, turn)
            total += source.ce * F.nll_loss(log_q, torch.tensor(turn.targets), reduction="sum")
            if source.kl:
                log_p = log_softmax(frozen, example.text_view[i])
                total += source.kl * F.kl_div(log_q, log_p, reduction="sum", log_target=True)
        return total

    packs = [DataShard(recipe.mixture(student), number).next_examples() for number in range(4)]
    sums = torch.stack([sum(map(example_loss, pack)) for pack in packs])
    counts = torch.tensor([sum(len(example.targets) for example in pack) for pack in packs])
    loss = sums.sum() / counts.sum()
    assert abs((sums / counts).mean() - loss) > 1e-3
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(parameters, recipe.clip_norm)

    ours = []

    def keep_gradients(student):
        ours.extend(p.grad for p in student.model.parameters() if p.requires_grad)

    with after(train.Student, "clip_gradient", keep_gradients):
        run(recipe, tmp_path)
    assert column(tmp_path) + column(tmp_path, "grad_norm") == pytest.approx([loss.item(), norm.item()], rel=1e-5)
    torch.testing.assert_close(ours, [p.grad for p in parameters], rtol=1e-3, atol=1e-8)


def test_stage_two_changes_all_but_the_encoder(whole):
    frozen = tensors(whole / "model").keys() - changed(whole, SHORT)
    fitted = "audio_tower.layer_norm."
    assert frozen == {n for n in tensors(whole / "model") if n.startswith("audio_tower.") and not n.startswith(fitted)}


def test_in_stage_one_the_frozen_decoder_is_its_own_teacher(whole, tmp_path):
    recipe = replace(SHORT, model=Parts(str(whole / "model")), train=["projector"], steps=3)
    with patch.object(Blueprint, "build", side_effect=AssertionError("a second decoder was built")):
        run(recipe, tmp_path / "shared")
    copied = run(replace(recipe, teacher=str(whole / "model")), tmp_path / "copied")
    assert_identical(tmp_path / "shared", copied)
    assert {name.split(".")[0] for name in changed(copied, recipe)} == {"multi_modal_projector"}


def test_a_prefix_trains_only_what_is_under_it(whole, tmp_path):
    recipe = replace(SHORT, model=Parts(str(whole / "model")), train=["decoder.layers.1.mlp"], steps=1)
    names = {f"language_model.model.layers.1.mlp.{name}_proj.weight" for name in ("gate", "up", "down")}
    assert changed(run(recipe, tmp_path), recipe) == names


def test_a_wildcard_trains_the_same_part_of_every_layer(whole, tmp_path):
    recipe = replace(SHORT, model=Parts(str(whole / "model")), train=["decoder.layers.*.mlp.up_proj"], steps=1)
    names = {f"language_model.model.layers.{layer}.mlp.up_proj.weight" for layer in (0, 1)}
    assert changed(run(recipe, tmp_path), recipe) == names


def test_stopping_twice_and_switching_activation_checkpointing_changes_nothing(whole, tmp_path):
    out = tmp_path / "run"
    assert stopped(SHORT, out, 3).name == "checkpoint-3"
    assert stopped(replace(SHORT, activation_checkpointing=True), out, 2).name == "checkpoint-5"
    assert_identical(run(SHORT, out), whole)


def test_resuming_after_kill_9_in_a_step_and_in_a_save_changes_nothing(whole, tmp_path):
    out, threads = tmp_path / "run", torch.get_num_threads()
    assert launch(tmp_path, [job(SHORT, out, harm=(0, "step", 4, "kill"))], threads=threads)[0] == [-signal.SIGKILL]
    assert column(out, "step") == [1, 2, 3]
    # Its first transfer reads step 2, its second writes step 4, and its third step 6.
    assert launch(tmp_path, [job(SHORT, out, harm=(0, "save", 3, "kill"))], threads=threads)[0] == [-signal.SIGKILL]
    assert checkpoint.saved(out) == [out / "checkpoint-2", out / "checkpoint-4"]
    assert any(out.glob(".partial-checkpoint-*/*"))
    assert_identical(run(SHORT, out), whole)
    assert not any(out.glob(".partial-*"))


def test_a_resumed_run_keeps_the_encoder_scale_that_it_began_with(whole, tmp_path):
    stopped(SHORT, tmp_path / "run", 1)
    with patch.object(train, "fit_encoder_norm", side_effect=AssertionError("the data may have been corrected since")):
        assert_identical(run(SHORT, tmp_path / "run"), whole)


@pytest.mark.parametrize("damage", ["cut", "flip", "progress"])
def test_a_damaged_checkpoint_is_refused_and_the_log_is_kept(tmp_path, damage):
    folder = stopped(SHORT, tmp_path / "run", 1)
    [path] = folder.glob("progress.json" if damage == "progress" else "*.safetensors")
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data if damage == "flip" else data[:100])
    with pytest.raises(InputError, match="checkpoint-1 is damaged"):
        run(SHORT, tmp_path / "run")
    assert column(tmp_path / "run", "step") == [1]


def test_a_loss_that_is_not_finite_stops_the_run_before_it_reaches_a_checkpoint(tmp_path):
    with pytest.raises(InputError, match="is not finite"):
        run(replace(SHORT, learning_rate=1e30, save_every=1), tmp_path)
    folder = checkpoint.saved(tmp_path)[-1]
    assert all(tensor.isfinite().all() for tensor in tensors(folder).values())
    assert folder.name == f"checkpoint-{len(column(tmp_path))}" and not (tmp_path / "model").exists()


def test_a_bad_row_in_mid_run_saves_first_and_the_corrected_run_carries_on(tmp_path):
    sources = [Source("sums", write_chats(tmp_path / "sums.jsonl", 500))]
    recipe = toy(sources=sources, steps=20, pack_tokens=128, packs_per_step=1, save_every=100, train=["decoder"])
    clean = run(recipe, tmp_path / "clean")
    late = spoil_later(sources[0], recipe)
    with pytest.raises(InputError, match=re.escape(late) + r".*\nStep \d+ is saved"):
        run(replace(recipe, max_bad_rows=0), tmp_path / "run")
    assert checkpoint.saved(tmp_path / "run")[0].name == f"checkpoint-{len(column(tmp_path / 'run'))}"
    write_chats(tmp_path / "sums.jsonl", 500)
    assert_identical(run(recipe, tmp_path / "run"), clean)
    write_chats(tmp_path / "sums.jsonl", 400)
    with pytest.raises(InputError, match="sums.jsonl .500 rows, now 400. has changed since"):
        run(recipe, tmp_path / "run")


def test_bad_rows_are_skipped_up_to_a_budget_and_a_resumed_run_counts_the_same(tmp_path):
    sources = [Source("sums", write_chats(tmp_path / "sums.jsonl", 700, bad=range(1, 700, 20)))]
    recipe = toy(sources=sources, steps=14, pack_tokens=128, packs_per_step=2, train=["decoder"])
    whole = run(recipe, tmp_path / "whole")
    listed = (whole / "bad_rows.txt").read_text().splitlines()
    assert len(listed) > 8 and all(int(re.search(r"sums.jsonl, line (\d+): ", row)[1]) % 20 == 1 for row in listed)

    # Neither shard is over this budget by itself.
    tight, out = replace(recipe, max_bad_rows=len(listed) - 2), tmp_path / "run"
    stopped(tight, out, 1)
    with pytest.raises(InputError, match=r"sums.jsonl, line \d+: .*max_bad_rows.*\nStep \d+ is saved"):
        run(tight, out)
    with pytest.raises(InputError, match="max_bad_rows"):
        run(tight, out)
    assert_identical(run(recipe, out), whole)
    assert (out / "bad_rows.txt").read_text().splitlines() == listed


def test_workers_change_nothing_even_when_every_process_is_told_to_stop(whole, tmp_path):
    def stop_all(*args):
        for process in psutil.Process().children(recursive=True):
            if process not in others:
                process.terminate()
                told.append(process)
        signal.raise_signal(signal.SIGTERM)

    others, told = psutil.Process().children(recursive=True), []
    with after(train.Student, "update", stop_all), pytest.raises(InputError, match="Step 1 is saved"):
        run(replace(SHORT, loader_workers=2), tmp_path)
    assert len(told) == 3
    assert_identical(run(replace(SHORT, loader_workers=1), tmp_path), whole)


def test_cached_frames_change_no_loss_and_spare_the_encoder(whole, tmp_path):
    heard = {0: [], 1: []}
    for gib, clips in heard.items():
        with after(Encoder, "forward", lambda encoder, waveforms, clips=clips: clips.extend(waveforms)):
            run(replace(SHORT, frame_cache_gib=gib), tmp_path / str(gib))
    assert column(tmp_path / "0") == pytest.approx(column(tmp_path / "1"), abs=1e-5)
    assert len(heard[1]) < len(heard[0])


def test_a_folder_with_other_work_is_left_alone(whole, tmp_path, capsys):
    before = (whole / "metrics.jsonl").read_bytes()
    with pytest.raises(InputError, match="different run .learning_rate was 0.002, not 0.1"):
        run(replace(SHORT, learning_rate=0.1), whole)
    run(SHORT, whole)
    assert "finished already" in capsys.readouterr().out and (whole / "metrics.jsonl").read_bytes() == before
    shutil.copytree(whole / "model", tmp_path / "model")
    with pytest.raises(InputError, match="holds model"):
        run(SHORT, tmp_path)


def test_a_folder_takes_one_job_at_a_time(tmp_path):
    with (
        parallel.join(*hardware(), 0) as cluster,
        checkpoint.claim(tmp_path, SHORT, cluster),
        pytest.raises(InputError, match="another job"),
    ):
        run(SHORT, tmp_path)


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("learning_rate", "lerning_rate", "did you mean learning_rate"),
        ("steps = 20", "steps = 0", "steps must be positive"),
        ("steps = 20", 'steps = "20"', "steps must be int"),
        ('"decoder"]', '"decodr"]', "train must list"),
        ('"decoder"]', '"decoder.layer.1"]', "did you mean decoder.layers.1"),
        ("toy:calls", "nowhere.jsonl", "nowhere.jsonl not found"),
    ],
)
def test_a_mistyped_setting_is_named_and_does_not_use_up_the_folder(tmp_path, old, new, message):
    (tmp_path / "typo.toml").write_text((ROOT / "recipes/toy.toml").read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        train.main(tmp_path / "typo.toml", tmp_path / "run")
    assert column(run(replace(SHORT, steps=1), tmp_path / "run"), "step") == [1]


def test_tensorboard_shows_what_the_log_does(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    board = EventAccumulator(str(run(replace(SHORT, steps=2, tensorboard=True), tmp_path) / "tensorboard")).Reload()
    for name in "loss", "tokens_per_second", "mfu", "teacher_wait":
        assert [event.value for event in board.Scalars(name)] == pytest.approx(column(tmp_path, name))


def test_activation_checkpointing_runs_each_layer_twice(tmp_path):
    from model import Attention

    calls = {False: [], True: []}
    for on, seen in calls.items():
        with after(Attention, "forward", lambda *args, seen=seen: seen.append(torch.is_grad_enabled())):
            run(toy("toy-gemma", steps=2, packs_per_step=1, activation_checkpointing=on), tmp_path / str(on))
    assert sum(calls[True]) == 2 * sum(calls[False]) > 0
    assert_identical(tmp_path / "True", tmp_path / "False")


def test_bf16_follows_fp32_and_keeps_fp32_master_weights(whole, tmp_path):
    run(replace(SHORT, precision="bf16"), tmp_path)
    assert column(tmp_path) != column(whole) and column(tmp_path) == pytest.approx(column(whole), abs=0.05)
    for name, tensor in tensors(tmp_path / "model").items():
        assert tensor.dtype == (torch.bfloat16 if name.startswith("audio_tower.") else torch.float32)


def shipped(name):
    return read_recipe(ROOT / "recipes" / f"{name}.toml")


@pytest.fixture
def offline(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "support.formats.weights.fetch", lambda *args: pytest.fail("a dry run of our own recipes went looking")
    )


@pytest.mark.parametrize(
    "name, machines, teachers, expected",
    [
        ("apriel-1", plan.Machines(8, 8), 2, "of which 47,723,264 learn"),
        ("apriel-2", plan.Machines(8, 8), 2, "52,646,903,808 tokens"),
        ("one-gpu", plan.Machines(), 0, "each student"),
        ("librispeech-2", plan.Machines(gpu_gib=24), 0, "each student"),
    ],
)
def test_the_shipped_recipes_fit_their_machines(offline, capsys, name, machines, teachers, expected):
    plan.dry_run(shipped(name), machines, teachers)
    printed = capsys.readouterr().out
    assert expected in printed and "hours" in printed and ("each teacher" in printed) == bool(teachers)


@pytest.mark.parametrize(
    "recipe, machines, teachers, message",
    [
        (shipped("apriel-2"), plan.Machines(1, 8), 2, "a student needs more than 80 GiB"),
        (shipped("apriel-1"), plan.Machines(8, 8, gpu_gib=40), 2, "a teacher needs more than 40 GiB"),
        (toy(), plan.Machines(1, 8), 5, "from 0 to 4"),
        (toy(), plan.Machines(1, 8), -1, "from 0 to 4"),
        (toy(sources=toy().sources[:1]), plan.Machines(1, 8), 2, "nothing to do"),
    ],
)
def test_a_layout_that_cannot_work_is_refused(offline, recipe, machines, teachers, message):
    with pytest.raises(InputError, match=message):
        plan.dry_run(recipe, machines, teachers)


def test_the_plan_counts_the_bytes_that_training_holds(tmp_path):
    recipe, held = toy("toy-gemma", steps=1, precision="bf16"), {}

    def weigh(student, *args):
        moments = [
            x for name, x in checkpoint.tensors(student.model, student.optimizers, 0).items() if "exp_avg" in name
        ]
        held["weights"] = sum(parameter.nbytes for parameter in student.model.parameters())
        held["gradients and AdamW"] = 1.5 * sum(moment.nbytes for moment in moments)

    with after(train.Student, "backward", weigh):
        run(recipe, tmp_path)
    for parts in recipe.model, Parts(str(tmp_path / "model")):
        model = recipe.set_trainable(plan.on_meta(plan.model_config(parts)), torch.bfloat16)
        assert held and held.items() <= plan.student_memory(model, recipe, 2, students=1).items()


@pytest.mark.parametrize("shape", [(24, 40), (40, 24)])
def test_muon_equals_torchs_in_bf16_and_is_close_to_it_in_fp32(shape):
    start, gradients = torch.randn(shape), torch.randn(3, *shape)

    def trained(make):
        weight = torch.nn.Parameter(start.clone())
        muon = make([{"params": [weight], "lr": 0.01}])
        for weight.grad in gradients:
            muon.step()
        return weight.detach() - start

    theirs = trained(lambda groups: torch.optim.Muon(groups, weight_decay=0.0, adjust_lr_fn="match_rms_adamw"))
    torch.testing.assert_close(trained(lambda groups: Muon(groups, torch.bfloat16)), theirs, rtol=0, atol=1e-6)
    assert 0 < (trained(lambda groups: Muon(groups, torch.float32)) - theirs).norm() < 0.05 * theirs.norm()


def test_a_recipe_can_select_the_plain_loss_and_an_edit_to_it_takes_effect(whole, tmp_path, monkeypatch):
    plain = replace(SHORT, loss="plain")
    assert column(run(plain, tmp_path / "plain")) == pytest.approx(column(whole), abs=1e-4)

    def doubled(*args, original=train.plain_mixture_loss, **kwargs):
        loss, ce, kl = original(*args, **kwargs)
        return 2 * loss, ce, kl

    monkeypatch.setattr(train, "plain_mixture_loss", doubled)
    assert column(run(replace(plain, steps=1), tmp_path / "edited")) == pytest.approx([2 * column(whole)[0]])


def test_the_stack_factor_and_the_fitting_of_the_norm_are_settings(tmp_path):
    recipe = replace(SHORT, model=replace(SHORT.model, stack_factor=3, fit_encoder_norm=False), steps=1)
    assert not any(name.startswith("audio_tower.") for name in changed(run(recipe, tmp_path), recipe))
    assert len(load(tmp_path / "model").slots(beeps("aaa"))) == 24 // 3
    assert not shipped("apriel-1").model.fit_encoder_norm
