"""Every command answers --help at once, and the README's reading order is the order of the imports."""

import ast
import importlib
import inspect
import re
import subprocess
import sys

import pytest
from conftest import ROOT

import flags

COMMANDS = sorted(path.stem for path in ROOT.glob("*.py") if " cli(main)" in path.read_text())


@pytest.mark.parametrize("command", COMMANDS)
def test_help_comes_before_torch_and_describes_the_real_main(command):
    done = subprocess.run([sys.executable, "-X", "importtime", ROOT / f"{command}.py", "--help"], capture_output=True)
    assert done.returncode == 0 and b"usage" in done.stdout and not re.search(rb"\| +(torch|numpy)\b", done.stderr)
    name = "survey" if command == "data" else command
    assert inspect.signature(flags.stand_in(name)) == inspect.signature(importlib.import_module(name).main)


def test_a_mistyped_flag_is_named_before_torch():
    command = [sys.executable, "-X", "importtime", ROOT / "train.py", "recipes/toy.toml", "--stpes", "3"]
    done = subprocess.run(command, capture_output=True)
    assert done.returncode == 2 and b"--steps" in done.stderr + done.stdout and b" torch" not in done.stderr


def test_the_installed_command_has_them_all():
    done = subprocess.run([sys.executable, ROOT / "__main__.py", "--help"], capture_output=True, text=True)
    assert sorted(re.search("{(.*)}", done.stdout)[1].split(",")) == COMMANDS


def test_a_file_imports_only_files_that_come_before_it_in_the_readme():
    table = (ROOT / "README.md").read_text().partition("## Reading order")[2].partition("\n## ")[0]
    order = re.findall(r"`(\w+)\.py`", table)
    modules = {path.stem for path in ROOT.glob("*.py") if not path.stem.startswith(("bench_", "__"))}
    assert sorted(order) == sorted(modules)
    for place, name in enumerate(order):
        for node in ast.parse((ROOT / f"{name}.py").read_bytes()).body:
            names = (
                [alias.name for alias in node.names] if isinstance(node, ast.Import) else [getattr(node, "module", "")]
            )
            assert not {*names} & {*order[place:]}, name
