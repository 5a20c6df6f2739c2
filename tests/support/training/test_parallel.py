"""Real torchrun and gloo, on loopback. Each fixture is one launch, whose jobs several tests then look at.

gloo forgives much that hangs NCCL, so the ranks' calls are also recorded, and replayed under NCCL's rules.
"""

import copy
import json
import re
import shutil
import socket
import time
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from PIL import Image
from runs import (
    HELD_OUT,
    LOOPBACK,
    assert_identical,
    column,
    job,
    kill_and_resume,
    launch,
    reports,
    run,
    spoil_later,
    start,
    tensors,
    torchrun,
    toy,
    validated,
    write_chats,
)

from data import Source, batches
from model import load
from support.formats.released import Parts
from support.training import checkpoint, parallel

TOY, GEMMA = toy(), toy("toy-gemma")
SHORT = toy(steps=6, save_every=2)
SPARSE = toy(steps=6, packs_per_step=2, pack_tokens=48, sources=[TOY.sources[0], TOY.sources[3]])


@pytest.fixture(scope="module", autouse=True)
def on_the_cpu_and_loopback():
    with pytest.MonkeyPatch.context() as patcher:
        patcher.setenv("CUDA_VISIBLE_DEVICES", "")
        patcher.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
        patcher.setattr(torch.cuda, "is_available", lambda: False)
        yield


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("runs")


@pytest.fixture(scope="module")
def recipes(folder):
    pictures = folder / "pictures.jsonl"
    with pictures.open("w") as file:
        for i in range(5):
            Image.fromarray(np.random.default_rng(i).integers(0, 256, (9 + i, 14, 3), np.uint8)).save(
                folder / f"{i}.png"
            )
            question = {"role": "user", "content": [{"type": "image", "path": f"{i}.png"}]}
            print(json.dumps({"messages": [question, {"role": "assistant", "content": f"noise {i}"}]}), file=file)
    saved = Parts(str(run(toy(steps=1), folder / "earlier") / "model"))
    untied = replace(TOY.model, decoder=TOY.model.decoder | {"tie_word_embeddings": False})
    return {
        "toy": TOY,
        "gemma": GEMMA,
        "short": SHORT,
        "stage-one": replace(SHORT, model=saved, train=["projector"], activation_checkpointing=True),
        "text-only-rank": SPARSE,
        "idle-rank": replace(GEMMA, steps=3, packs_per_step=1),
        "head-only": replace(SHORT, model=untied, train=["decoder.lm_head"], steps=3),
        "no-kl": replace(SHORT, sources=TOY.sources[:2], steps=2),
        "pictures": replace(GEMMA, steps=3, sources=[*GEMMA.sources, Source("pictures", str(pictures), kl=1.0)]),
        "skipping": replace(
            SHORT, sources=[Source("sums", write_chats(folder / "spoilt.jsonl", 300, range(1, 300, 15)))]
        ),
        "epochs": replace(SPARSE, steps=8, sources=[Source("sums", write_chats(folder / "few.jsonl", 7), kl=1.0)]),
    }


@pytest.fixture(scope="module")
def alone(folder, recipes):
    """The same recipe in one process."""
    return cache(lambda name: run(recipes[name], folder / "alone" / name))


def assert_same_run(out, reference, tolerance=1e-4):
    assert column(out) == pytest.approx(column(reference), abs=tolerance)
    assert column(out, "grad_norm") == pytest.approx(column(reference, "grad_norm"), rel=10 * tolerance)


def succeed(folder, jobs, *launchers):
    statuses, output = launch(folder, jobs, *launchers)
    assert not any(statuses), output[-5000:]
    return folder


def errors(out):
    return [report["error"] for report in reports(out)]


def fresh(folder):
    folder.mkdir()
    return folder


@pytest.fixture(scope="module")
def three(folder, recipes):
    """Three processes: 2 students + 1 teacher, or 3 students."""
    here = fresh(folder / "three")
    jobs = [job(recipes[name], here / f"2+1-{name}", 1) for name in ("toy", "gemma", "pictures", "epochs", "head-only")]
    jobs += [job(recipes[name], here / f"3-{name}") for name in ("toy", "gemma")]
    jobs += [
        job(recipes["stage-one"], here / "2+1-stage-one", 1, harm=(2, "read", 9, "sleep")),
        job(SPARSE, here / "2+1-text-only-rank", 1, trace=True),
        job(SHORT, here / "traced", 1, trace=True),
        job(recipes["epochs"], here / "twice", 1, harm=(1, "step", 2, "stop")),
        job(recipes["epochs"], here / "twice", 1, harm=(2, "read", 4, "stop")),
        job(recipes["epochs"], here / "twice", 1),
        job(SHORT, here / "teacher-stopped", 1, harm=(2, "read", 5, "stop")),
        job(replace(SHORT, learning_rate=1e30), here / "diverged", 1),
        job(GEMMA, here / "stopped", harm=(0, "step", 3, "stop")),
        job(recipes["no-kl"], here / "3-no-kl"),
    ]
    return succeed(here, jobs, torchrun(3))


@pytest.fixture(scope="module")
def two(folder, recipes, three):
    """Two students."""
    here = fresh(folder / "two")
    for name in "resumed", "damaged":
        shutil.copytree(three / "stopped", here / name)
    min((here / "damaged").glob("checkpoint-3/*.safetensors")).unlink()
    sums = toy(sources=[Source("sums", write_chats(here / "sums.jsonl", 500))], packs_per_step=2, pack_tokens=64)
    spoil_later(sums.sources[0], sums)
    jobs = [
        job(GEMMA, here / "damaged"),
        job(replace(sums, max_bad_rows=0), here / "bad-row"),
        job(replace(recipes["skipping"], loader_workers=1), here / "skipping"),
        job(GEMMA, here / "resumed"),
        job(replace(SHORT, precision="bf16"), here / "bf16-short"),
        job(replace(recipes["stage-one"], precision="bf16"), here / "bf16-stage-one"),
        *(job(recipes[name], here / name) for name in ("toy", "gemma")),
        *(job(recipes[name], here / name, trace=True) for name in ("stage-one", "text-only-rank", "idle-rank")),
    ]
    return succeed(here, jobs, torchrun(2))


def two_nodes(processes):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        meeting = "--master-addr", "127.0.0.1", "--master-port", probe.getsockname()[1]
    return [torchrun(processes, "--nnodes", 2, "--node-rank", node, *meeting) for node in (0, 1)]


@pytest.fixture(scope="module")
def nodes(folder):
    """Two torchrun agents, each with a student and a teacher."""
    here = fresh(folder / "nodes")
    jobs = [job(TOY, here / "toy", 1), job(GEMMA, here / "gemma", 1), job(SHORT, here / "traced", 1, trace=True)]
    return succeed(here, jobs, *two_nodes(2))


def test_teachers_are_the_last_ranks_of_a_node_and_share_its_students():
    assert parallel.assign(16, 8, 2) == {
        0: 6,
        1: 7,
        2: 6,
        3: 7,
        4: 6,
        5: 7,
        8: 14,
        9: 15,
        10: 14,
        11: 15,
        12: 14,
        13: 15,
    }


@pytest.mark.parametrize("name", ["toy", "gemma"])
def test_every_layout_gives_the_losses_of_one_process(name, alone, two, three, nodes):
    for out in two / name, three / f"2+1-{name}", three / f"3-{name}", nodes / name:
        assert_same_run(out, alone(name))


@pytest.mark.slow
def test_six_students_and_two_teachers_give_the_losses_of_one_process(alone, tmp_path):
    """Two of the students get no pack, and one holds none of the five experts."""
    stopped = job(GEMMA, tmp_path / "gemma", 2, harm=(5, "step", 3, "stop"))
    jobs = [stopped, job(GEMMA, tmp_path / "gemma", 2), job(TOY, tmp_path / "toy", 2, trace=True)]
    succeed(tmp_path, jobs, torchrun(8))
    for name in "toy", "gemma":
        assert_same_run(tmp_path / name, alone(name))
    replay(traces(tmp_path / "toy"))


def test_a_rank_with_only_text_keeps_step_with_one_that_has_audio(alone, two, three):
    model = SPARSE.blueprint().on_meta()
    stream = batches(SPARSE.mixture(model), model, {}, 0, 1)
    steps = [next(stream).packs for _ in range(SPARSE.steps)]
    assert {True, False} in [{len(pack.audio_view.inputs.clips.sizes) > 0 for pack in packs} for packs in steps]
    assert any(not len(pack.text_view.predictors) for packs in steps for pack in packs)  # nothing to ask of the teacher
    for out in two / "text-only-rank", three / "2+1-text-only-rank":
        assert_same_run(out, alone("text-only-rank"))


def test_a_rank_with_no_supervised_rows_and_unused_experts_keeps_step(alone, two):
    assert_same_run(two / "idle-rank", alone("idle-rank"))


def test_a_sharded_frozen_decoder_teaches_itself(alone, two):
    assert_same_run(two / "stage-one", alone("stage-one"))


def test_a_recipe_without_kl_needs_no_teacher(alone, three):
    assert_same_run(three / "3-no-kl", alone("no-kl"))


def test_an_untied_head_learns_even_alone(alone, three):
    assert_same_run(three / "2+1-head-only", alone("head-only"))


def test_images_reach_a_teacher_rank(alone, three):
    assert all("pictures" in sources for sources in column(three / "2+1-pictures", "sources"))
    assert_same_run(three / "2+1-pictures", alone("pictures"))


def test_a_slow_teacher_is_waited_for(alone, three):
    assert (three / "2+1-stage-one.harmed").exists()
    assert_same_run(three / "2+1-stage-one", alone("stage-one"))


@pytest.mark.parametrize("name", ["short", "stage-one"])
def test_sharded_bf16_follows_fp32(name, alone, two):
    assert_same_run(two / f"bf16-{name}", alone(name), tolerance=0.05)
    assert tensors(two / f"bf16-{name}" / "model")["multi_modal_projector.linear_1.weight"].dtype == torch.float32


def test_each_student_holds_only_its_share(three):
    assert [report["share"] for report in reports(three / "3-toy")] == pytest.approx([1 / 3] * 3, abs=0.03)


@pytest.mark.parametrize("name", ["toy", "gemma"])
def test_the_export_comes_in_shards_equal_to_one_process_with_its_head_still_tied(name, alone, three):
    folder = three / f"3-{name}" / "model"
    assert len(list(folder.glob("*.safetensors"))) > 1
    torch.testing.assert_close(tensors(folder), tensors(alone(name) / "model"), rtol=0, atol=1e-3)
    decoder = load(folder, "fp32").decoder
    assert decoder.head is decoder.embed_tokens.weight


@pytest.mark.parametrize("name", ["toy", "gemma"])
def test_the_slices_of_three_students_open_as_the_model_that_they_exported(name, three):
    out = three / f"3-{name}"
    ours, exported = (load(folder, "fp32").state_dict() for folder in (checkpoint.saved(out)[-1], out / "model"))
    torch.testing.assert_close(ours, exported, rtol=0, atol=0)


def test_only_the_first_student_fits_the_encoders_norm_and_all_get_it(three):
    first, *others = reports(three / "3-toy")
    assert first["fitted"] and not any(other["fitted"] for other in others)
    assert all(other["norm"] == first["norm"] for other in others)


def test_resuming_twice_across_epochs_with_a_batch_in_flight_changes_nothing(three):
    assert_identical(three / "twice", three / "2+1-epochs")


def test_sigterm_to_a_teacher_saves_and_stops_the_students(three):
    first, second, teacher = errors(three / "teacher-stopped")
    assert first == second and "Step 2 is saved" in first and teacher is None
    assert [path.name for path in checkpoint.saved(three / "teacher-stopped")] == ["checkpoint-2"]


def test_a_checkpoint_resumes_at_another_world_size(alone, two, three, tmp_path):
    assert column(three / "stopped", "step") == [1, 2, 3]
    assert_same_run(two / "resumed", alone("gemma"))
    shutil.copytree(three / "stopped", tmp_path / "one")
    assert_same_run(run(GEMMA, tmp_path / "one"), alone("gemma"))
    assert column(two / "resumed", "seconds")[:3] == column(three / "stopped", "seconds")  # not taken again


def test_a_checkpoint_that_lacks_one_students_file_is_refused_by_all(two):
    assert ["checkpoint-3 is damaged" in error for error in errors(two / "damaged")] == [True, True]


def test_one_students_bad_row_is_saved_and_reported_by_all(two):
    first, second = errors(two / "bad-row")
    assert first == second and "sums.jsonl, line" in first
    assert checkpoint.saved(two / "bad-row")[-1].name == f"checkpoint-{len(column(two / 'bad-row'))}"


def test_two_students_with_workers_skip_the_rows_that_one_process_skips(alone, two):
    assert_same_run(two / "skipping", alone("skipping"))
    assert (two / "skipping/bad_rows.txt").read_text() == (alone("skipping") / "bad_rows.txt").read_text() != ""


def test_a_loss_that_is_not_finite_ends_every_rank_in_order(three):
    first, second, teacher = errors(three / "diverged")
    assert first == second and "is not finite" in first and teacher is None


def traces(out):
    return [report["calls"] for report in reports(out)]


def replay(traces):
    """NCCL at its strictest: no tags, no polling, no buffering, equal sizes, and one group busy at a time."""
    for calls in traces:
        busy = None
        for call in calls:
            assert call["op"] != "poll" and not call.get("tag"), "NCCL has neither"
            assert busy is None or call.get("group", busy) == busy, "a group is used while another is busy"
            busy = None if call["op"] == "wait" else call.get("group", busy)

    def ready(call):
        heads = [queues[rank][0] for rank in call["ranks"] if queues[rank]]
        if len(heads) < len(call["ranks"]) or any(head["group"] != call["group"] for head in heads):
            return False
        ops = sorted(head["op"] for head in heads)
        assert ops == (["recv", "send"] if "peer" in call else [call["op"]] * len(heads)), "the operations differ"
        assert all(head["sizes"] == call["sizes"] for head in heads), "the sizes differ"
        return True

    queues = [[call for call in calls if "group" in call] for calls in traces]
    assert all(queues)
    while any(queues):
        call = next((queue[0] for queue in queues if queue and ready(queue[0])), None)
        assert call, "deadlock"
        for rank in call["ranks"]:
            del queues[rank][0]


def test_the_recorded_calls_obey_nccl(two, three, nodes):
    outs = [three / "traced", three / "2+1-text-only-rank", nodes / "traced"]
    for out in outs + [two / name for name in ("stage-one", "text-only-rank", "idle-rank")]:
        ops = " ".join(call["op"] for call in traces(out)[0])
        assert all(op in ops for op in ("allreduce", "allgather", "reduce_scatter", "all_gather_into_tensor"))
        replay(traces(out))


@pytest.mark.parametrize(
    "spoil, complaint",
    [
        (lambda calls, i: calls[i]["sizes"].clear(), "sizes differ"),
        (lambda calls, i: calls[i].update(op="send"), "operations differ"),
        (lambda calls, i: calls[i].update(tag=1), "neither"),
        (lambda calls, i: calls.insert(i + 1, next(c for c in calls if c["op"] == "allreduce")), "busy"),
        (lambda calls, i: calls.pop(i), "deadlock|differ"),
    ],
)
def test_the_replay_catches_what_gloo_forgives(three, spoil, complaint):
    spoiled = copy.deepcopy(traces(three / "traced"))
    calls = spoiled[0]
    spoil(calls, max(i for i, call in enumerate(calls) if call["op"] == "recv"))
    with pytest.raises(AssertionError, match=complaint):
        replay(spoiled)


def test_the_teacher_is_one_batch_ahead_and_is_drained_before_a_save(three):
    asked = answered = 0
    moments = []
    for call in traces(three / "traced")[0]:
        asked += call["op"] == "send" and call["sizes"][0][1] == "torch.uint8"
        answered += call["op"] == "recv" and call["sizes"][0][1] == "torch.float32"
        if call["op"] in ("update", "save"):
            moments.append((call["op"], asked - answered))
    ahead, drained = ("update", 1), ("save", 0)
    closed = "save", 1  # the last step's checkpoint follows the closing message, which gets no answer
    assert moments == [ahead, ahead, drained, ahead, ahead, drained, ahead, ahead, closed]


def test_teacher_traffic_stays_in_its_node_and_is_hidden_rows(nodes):
    ranks, width = traces(nodes / "traced"), TOY.model.decoder["hidden_size"]
    for student, teacher in (0, 1), (2, 3):
        calls = [call for call in ranks[teacher] if "ranks" in call]
        assert [call["op"] for call in calls[:2]] == 2 * ["broadcast"]  # the size and the bytes of claim's verdict
        assert {tuple(call["ranks"]) for call in calls[2:]} == {(student, teacher)}
    # A teacher's last answer is for the batch after the last step.
    sent = [
        [call["sizes"][0][0] for call in calls if call["op"] == "send" and call["sizes"][0][1] == "torch.float32"][:-1]
        for calls in ranks[1::2]
    ]
    rows = [row["loss_tokens"] for step in column(nodes / "traced", "sources") for row in step.values() if "kl" in row]
    assert sum(map(sum, sent)) == sum(rows) * width


def test_validation_is_the_same_in_any_layout_and_changes_no_loss(tmp_path):
    """With small packs the students have unequal numbers of them, and of passes to decode."""
    two = toy(steps=3, packs_per_step=2, pack_tokens=192, validation=HELD_OUT, validate_every=2)
    one = replace(two, train=["projector"], activation_checkpointing=True, validation=[replace(HELD_OUT[0], rows=2)])
    layouts = {"teacher": (two, 1), "sharded": (two, 0), "teaches-itself": (one, 0)}
    jobs = [job(recipe, tmp_path / name, teachers, trace=True) for name, (recipe, teachers) in layouts.items()]
    succeed(tmp_path, [*jobs, job(replace(two, validation=[]), tmp_path / "without", 1)], torchrun(3))
    assert_identical(tmp_path / "teacher", tmp_path / "without")
    for name, (recipe, _) in layouts.items():
        alone = run(recipe, tmp_path / f"alone-{len(recipe.train)}")
        assert_same_run(tmp_path / name, alone)
        assert (3, "heard", "wer") in validated(alone)
        assert validated(tmp_path / name) == pytest.approx(validated(alone), abs=1e-4)
        replay(traces(tmp_path / name))


def test_two_students_and_a_teacher_on_gloo_give_one_process_through_a_kill(tmp_path):
    """The twin of the test on NCCL in test_train_gpu.py."""
    recipe = replace(SHORT, validation=HELD_OUT[1:], validate_every=3)
    out, alone = kill_and_resume(tmp_path, recipe), run(recipe, tmp_path / "alone")
    assert [report["backend"] for report in reports(out)[:2]] == ["gloo", "gloo"]
    assert_same_run(out, alone)
    assert validated(alone) and validated(out) == pytest.approx(validated(alone), abs=1e-4)


def harm(folder, launchers, *what):
    """One launch that comes to harm. It must fail, and within a minute. Returns its output."""
    statuses, output = launch(folder, [job(TOY, folder / "run", 1, harm=what)], *launchers)
    assert all(statuses), output[-5000:]
    assert time.time() - (folder / "run.harmed").stat().st_mtime < 60
    return output


def latest(folder):
    return [path.name for path in checkpoint.saved(folder / "run")]


def finish(folder):
    command = [*torchrun(3), "train.py", "recipes/toy.toml", "--out", folder / "run", "--teachers", 1]
    assert start(command, folder / "last.log").wait(600) == 0, (folder / "last.log").read_text()[-5000:]
    return folder / "run"


def test_a_run_outlives_a_student_killed_in_mid_save_and_a_killed_teacher(three, tmp_path):
    ended = re.compile("lost contact with another process|exitcode +: -15")  # torchrun may end them before they say so
    assert ended.search(harm(tmp_path, [torchrun(3)], 0, "save", 2, "kill"))
    assert latest(tmp_path) == ["checkpoint-5"] and any(tmp_path.glob("run/.partial-checkpoint-*/*"))
    assert ended.search(harm(tmp_path, [torchrun(3)], 2, "read", 30, "kill"))
    assert latest(tmp_path) == ["checkpoint-5", "checkpoint-10"]
    assert_identical(finish(tmp_path), three / "2+1-toy")


def test_sigterm_to_torchrun_saves_the_step_under_way(alone, tmp_path):
    assert "is saved" in harm(tmp_path, [torchrun(2)], 0, "step", 2, "stop torchrun")
    assert latest(tmp_path) == [f"checkpoint-{len(column(tmp_path / 'run'))}"]
    assert_same_run(run(TOY, tmp_path / "run"), alone("toy"))


@pytest.mark.slow
def test_a_student_killed_on_one_node_ends_the_other(alone, tmp_path):
    harm(tmp_path, two_nodes(2), 2, "step", 7, "kill")
    assert "lost contact with another process" in (tmp_path / "node-0.log").read_text()
    assert latest(tmp_path) == ["checkpoint-5"]
    assert_same_run(run(TOY, tmp_path / "run"), alone("toy"))
