import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from conftest import ROOT

from support.synthesis.workers import in_order


def test_results_come_in_order_and_an_error_keeps_its_own_message(tmp_path):
    files = [tmp_path / str(i) for i in range(100)]
    for file in files[:-1]:
        file.write_text(file.name)
    results = in_order(Path.read_text, ((file,) for file in files), 2)
    assert [next(results) for _ in files[:-1]] == [file.name for file in files[:-1]]
    with pytest.raises(FileNotFoundError) as caught:
        next(results)
    assert str(caught.value) == f"[Errno 2] No such file or directory: '{files[-1]}'"


def test_workers_with_unread_results_end_with_a_killed_parent():
    script = """
from support.synthesis.workers import in_order
results = in_order(bytes, [(2**20,)] * 20, 2)
next(results), next(results), print(flush=True), input()
"""
    with subprocess.Popen([sys.executable, "-c", script], cwd=ROOT, stdin=-1, stdout=-1) as parent:
        parent.stdout.readline()
        children = psutil.Process(parent.pid).children()
        parent.kill()
        try:
            parent.communicate(timeout=30)  # the pipe closes once every worker has ended
        except subprocess.TimeoutExpired:
            for child in children:
                child.kill()
            raise
    assert len(children) >= 2
