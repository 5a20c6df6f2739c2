"""Training runs for the tests. As a script, under torchrun or alone, it does a list of them and may come to harm.

Starting a process costs more than a toy run does, so one launch takes many jobs.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import teacher
import train
from data import POOL, Mixture
from support.formats import weights
from support.formats.config import InputError, build
from support.training import checkpoint, metrics
from support.training.recipe import HeldOut, Recipe, read_recipe
from voila.train import VoilaRecipe

ROOT = Path(__file__).parents[1]
LOOPBACK = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
HELD_OUT = [HeldOut("heard", "toy:transcripts", 7), HeldOut("asked", "toy:calls", 6)]


def toy(name="toy", **changes):
    return replace(read_recipe(ROOT / "recipes" / f"{name}.toml"), **changes)


def run(recipe, out):
    """In this process, and without the plot, which takes as long as the run."""
    with patch.object(metrics, "plot"):
        train.train(recipe, out)
    return out


def column(out, name="loss"):
    return [line[name] for line in metrics.read(out)]


def tensors(folder):
    return {name: stored[...] for name, stored in weights.open_tensors(folder).items()}


def assert_identical(out, other):
    assert column(out) == column(other)
    torch.testing.assert_close(tensors(out / "model"), tensors(other / "model"), rtol=0, atol=0)


def validated(out):
    """Every validation score of a run, by step, source and kind."""
    sources = [(line["step"], *source) for line in metrics.read(out) for source in line.get("validation", {}).items()]
    return {(step, name, kind): score for step, name, scores in sources for kind, score in scores.items()}


def write_chats(path, count, bad=()):
    """Short text chats. The `bad` lines are not JSON."""
    rows = [[("user", f"{i} + 1?"), ("assistant", str(i + 1))] for i in range(count)]
    lines = [json.dumps({"messages": [{"role": role, "content": text} for role, text in row]}) for row in rows]
    path.write_text("".join("{oops\n" if number in bad else line + "\n" for number, line in enumerate(lines, 1)))
    return str(path)


def spoil_later(source, recipe):
    """Break a row that the last shard draws a few packs into the run, and return where it is."""
    shards, corpus = recipe.packs_per_step, source.open()
    where = Mixture([source], None, recipe.seed).conversation(0, (POOL + 30) * shards - 1).where
    write_chats(Path(source.path), len(corpus), bad=[int(where.split()[-1])])
    return where


def job(recipe, out, teachers=0, harm=None, trace=False):
    """`harm` is (rank, where, at which call, what): see `PLACES` and `HARMS`."""
    return {"recipe": asdict(recipe), "out": str(out), "teachers": teachers, "harm": harm, "trace": trace}


def start(arguments, log, threads=1):
    env = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": str(threads)}
    with log.open("w") as file:
        return subprocess.Popen([sys.executable, *map(str, arguments)], cwd=ROOT, env=env, stdout=file, stderr=file)


def torchrun(processes, *flags):
    flags = flags or ("--standalone", "--local-addr", "127.0.0.1")
    return ["-m", "torch.distributed.run", "--nproc-per-node", processes, *flags]


def launch(folder, jobs, *launchers, threads=1):
    """Run the jobs, with one launcher for each node, or in a plain process. Returns the statuses and the output."""
    (folder / "jobs.json").write_text(json.dumps(jobs))
    logs = {folder / f"node-{node}.log": launcher for node, launcher in enumerate(launchers or [[]])}
    nodes = [start([*launcher, __file__, folder / "jobs.json"], log, threads) for log, launcher in logs.items()]
    try:
        return [node.wait(600) for node in nodes], "".join(log.read_text() for log in logs)
    finally:
        for node in nodes:
            node.terminate()


def kill_and_resume(folder, recipe):
    """Two students and a teacher on one device. A student is killed in step 4, and a second launch ends the run."""
    out, shared = folder / "run", {"SHARE_ONE_GPU": "1", "GLOO_SOCKET_IFNAME": LOOPBACK}
    with patch.dict(os.environ, shared):
        statuses, output = launch(folder, [job(recipe, out, 1, harm=(1, "step", 4, "kill"))], torchrun(3))
        assert all(statuses) and Path(f"{out}.harmed").exists(), output[-5000:]
        timings = column(out, "seconds")[:2]
        assert [path.name for path in checkpoint.saved(out)] == ["checkpoint-2"]
        statuses, output = launch(folder, [job(recipe, out, 1)], torchrun(3))
    assert statuses == [0], output[-5000:]
    assert column(out, "seconds")[:2] == timings  # it resumed, and did not start again
    return out


def share_one_gpu():
    """NCCL refuses two ranks with the same host and GPU. So each claims a host of its own, and they talk by socket."""
    os.environ["LOCAL_RANK"] = "0"
    os.environ["NCCL_HOSTID"] = f"rank-{os.environ['RANK']}"
    os.environ["NCCL_NET"] = "Socket"
    os.environ["NCCL_SOCKET_IFNAME"] = LOOPBACK


def reports(out):
    """What each rank noted in the last job that wrote to `out`."""
    return [json.loads(path.read_bytes()) for path in sorted(out.parent.glob(f"{out.name}.rank-*"))]


class Recorder(TorchDispatchMode):
    """Notes each operation that reaches a process group, whoever made it: our code, FSDP or the checkpointer."""

    def __init__(self, calls):
        super().__init__()
        self.calls = calls

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(hasattr(kind, "to_local") for kind in types):
            return NotImplemented  # a DTensor comes back here as plain operations
        space, name = op.name().split("::")
        if name == "wait_tensor":
            self.calls.append({"op": "wait"})
        elif space == "c10d" or (space == "_c10d_functional" and not name.startswith("_wrap")):
            if space == "c10d":
                group = dist.ProcessGroup.unbox(next(arg for arg in args if isinstance(arg, torch.ScriptObject)))
            else:
                group = dist.distributed_c10d._resolve_process_group(args[-1]) if type(args[-1]) is str else args[-1]
            ranks = dist.get_process_group_ranks(group)
            sizes = sorted({(x.numel(), str(x.dtype)) for x in tree_leaves(args) if isinstance(x, torch.Tensor)})
            call = {"op": name.strip("_"), "group": group.group_name, "ranks": ranks, "sizes": sizes}
            self.calls.append(call | ({"peer": ranks[args[2]], "tag": args[3]} if name in ("send", "recv_") else {}))
        return op(*args, **kwargs or {})


def after(owner, name, action):
    """Patch a function to call `action` with its arguments, once it has returned."""
    original = getattr(owner, name)

    def wrapper(*args, **kwargs):
        result = original(*args, **kwargs)
        action(*args)
        return result

    return patch.object(owner, name, wrapper)


def stop_launcher():
    """As a scheduler does: SIGTERM for torchrun, which passes it on."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    os.kill(os.getppid(), signal.SIGTERM)
    signal.sigtimedwait([signal.SIGTERM], 1)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


PLACES = {"step": (train.Student, "update"), "read": (teacher, "read"), "save": (checkpoint, "transfer")}
HARMS = {
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "stop": lambda: signal.raise_signal(signal.SIGTERM),
    "stop torchrun": stop_launcher,
    "sleep": lambda: time.sleep(1),
}


def harming(out, place, moment, harm):
    calls = []

    def count(*args):
        calls.append(place)
        if len(calls) == moment:
            Path(f"{out}.harmed").touch()
            HARMS[harm]()

    return after(*PLACES[place], count)


def work(recipe, out, teachers, harm, trace):
    rank, report = int(os.environ.get("RANK", 0)), {"error": None, "calls": [], "fitted": False}

    def weigh(student, *args):
        parameters = list(student.model.decoder.parameters())
        report["share"] = sum(weights.local(p).numel() for p in parameters) / sum(p.numel() for p in parameters)
        report["backend"] = student.cluster.group and dist.get_backend(student.cluster.group)
        report["norm"] = student.model.encoder.layer_norm.weight.tolist() if student.model.hears else None

    def mark(op):
        return lambda *args: report["calls"].append({"op": op})

    with ExitStack() as stack:
        stack.enter_context(patch.object(metrics, "plot"))
        stack.enter_context(patch.object(weights, "SHARD_BYTES", 2**17))
        stack.enter_context(patch.object(checkpoint, "FILE_BYTES", 2**18))
        stack.enter_context(after(train.Student, "backward", weigh))
        stack.enter_context(after(train, "fit_encoder_norm", lambda *args: report.update(fitted=True)))
        if harm and harm[0] == rank:
            stack.enter_context(harming(out, *harm[1:]))
        if trace:
            for owner, name in (dist.Work, "wait"), (train.Student, "update"), (checkpoint, "save"):
                stack.enter_context(after(owner, name, mark(name)))
            stack.enter_context(after(dist.Work, "is_completed", mark("poll")))
            stack.enter_context(Recorder(report["calls"]))
        try:
            train.train(build(VoilaRecipe if "code_noise" in recipe else Recipe, recipe), Path(out), teachers)
        except InputError as error:
            report["error"] = str(error)
    Path(f"{out}.rank-{rank}").write_text(json.dumps(report))
    return report["error"]


if __name__ == "__main__":
    jobs = json.loads(Path(sys.argv[1]).read_bytes())
    if "SHARE_ONE_GPU" in os.environ:
        share_one_gpu()
    together = "RANK" in os.environ and len(jobs) > 1
    if together:
        dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    for settings in jobs:
        error = work(**settings)
        if together:
            dist.barrier()
    if together:
        dist.destroy_process_group()
    sys.exit(error)
