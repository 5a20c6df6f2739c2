"""What the dry run counts, and what it advises."""

import json
import re
from dataclasses import replace

import pytest
import torch
from runs import ROOT

from support.formats.config import InputError
from support.training import plan
from support.training.recipe import read_recipe


@pytest.fixture(autouse=True)
def without_the_corpora(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def shipped(name, **changes):
    return replace(read_recipe(ROOT / "recipes" / f"{name}.toml"), **changes)


@pytest.mark.parametrize("students", [1, 3, 48, 128, 200])
def test_a_slice_is_the_largest_that_torch_deals_out(students):
    experts = torch.empty(128, 5, 7)
    assert plan.slice_values(experts, students) == experts.chunk(students)[0].numel()


def test_stage_one_gathers_the_frozen_decoder_twice_a_step_and_a_slow_network_sets_the_pace(capsys):
    def printed(**machines):
        plan.dry_run(shipped("apriel-1"), plan.Machines(8, 8, **machines), 2)
        return capsys.readouterr().out

    fast, slow = printed(), printed(network_gbps=100)
    decoder_gib = 25.2e9 * 2 / 2**30
    assert 2 * decoder_gib < float(re.search(r"communication: ([\d.]+) GiB", fast)[1]) < 2 * decoder_gib * 144 / 128
    assert "beside the computing" in fast and "sets the pace" in slow
    fast_hours, slow_hours = (float(re.search(r"([\d.]+) hours", text)[1]) for text in (fast, slow))
    assert slow_hours > 5 * fast_hours


@pytest.mark.parametrize(
    "recipe, machines, teachers, expected",
    [
        (shipped("apriel-2"), plan.Machines(1, 8), 2, "--nodes 2"),
        (shipped("apriel-2"), plan.Machines(8, 8, host_gib=32), 2, "a host needs more than 32 GiB"),
        (shipped("one-gpu", activation_checkpointing=False), plan.Machines(gpu_gib=56), 0, "activation_checkpointing"),
        (shipped("apriel-2", precision="fp32"), plan.Machines(8, 8), 2, 'precision = "bf16"'),
    ],
)
def test_every_setting_that_is_advised_does_fit(recipe, machines, teachers, expected):
    with pytest.raises(InputError, match=expected) as refusal:
        plan.dry_run(recipe, machines, teachers)
    for line in str(refusal.value).splitlines()[1:]:
        keys = {key: json.loads(value) for key, value in re.findall(r"(\w+) = ([^,]+)", line)}
        flags = {flag.replace("-", "_"): int(value) for flag, value in re.findall(r"--([\w-]+) (\d+)", line)}
        advised_teachers = flags.pop("teachers", teachers)
        plan.dry_run(replace(recipe, **keys), replace(machines, **flags), advised_teachers)


def test_missing_corpora_fail_a_dry_run_only_where_the_run_would_start(tmp_path, capsys):
    recipe = shipped("one-gpu")
    plan.dry_run(recipe, plan.Machines(), 0)
    assert "data/LibriSpeech not found" in capsys.readouterr().out
    with pytest.raises(InputError, match="data/LibriSpeech not found"):
        plan.dry_run(recipe, plan.Machines(), 0, tmp_path / "out")
    (tmp_path / "data/LibriSpeech").mkdir(parents=True)
    with pytest.raises(InputError, match="text-chats.jsonl not found"):
        plan.dry_run(recipe, plan.Machines(), 0)
