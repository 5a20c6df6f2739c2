"""The top level keeps to its thirteen files, imports go one way, and every command starts."""

import ast
import re
import runpy
import sys
from graphlib import TopologicalSorter

import pytest
from conftest import ROOT

EIGHT = ["projector", "model", "data", "losses", "teacher", "train", "serve", "eval"]
SCRIPTS = [*EIGHT, "generate", "synth", "align", "bench", "__main__"]
FOLDERS = ["support", "voila", "examples", "benchmarks"]
FILES = [*ROOT.glob("*.py"), *(path for folder in FOLDERS for path in ROOT.glob(f"{folder}/**/*.py"))]
MODULES = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in FILES}
COMMANDS = runpy.run_path(str(ROOT / "__main__.py"))["COMMANDS"]


def imports(module):
    """Each of our modules that this one imports, at any depth, with the top-level definition that holds the import."""
    for top in ast.parse(MODULES[module].read_bytes()).body:
        for node in ast.walk(top):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import | ast.ImportFrom) else []
            if isinstance(node, ast.ImportFrom):
                assert not node.level, f"{module} has a relative import"
                names = [node.module, *(f"{node.module}.{name}" for name in names)]
            yield from ((name, getattr(top, "name", None)) for name in names if name in MODULES)


def owner(module):
    """A script, or the folder that a file is in."""
    return module.rpartition(".")[0] or module


def test_the_top_level_has_thirteen_files():
    assert sorted(path.stem for path in ROOT.glob("*.py")) == sorted(SCRIPTS)


def test_imports_go_one_way():
    graph, scripts_and_folders = {}, set()
    for module in MODULES:
        top = module.partition(".")[0]
        for name, inside in imports(module):
            other = name.partition(".")[0]
            if top in ("support", "voila", *SCRIPTS):
                assert other not in ("examples", "benchmarks"), f"{module} imports {name}"
            if top in ("support", *SCRIPTS) and other == "voila":
                assert top in SCRIPTS and inside == "main", f"{module} imports {name} outside a command's main"
                continue
            graph.setdefault(module, set()).add(name)
            if (module in SCRIPTS) != (name in SCRIPTS):
                scripts_and_folders.add((owner(module), owner(name)))
    assert not [pair for pair in scripts_and_folders if pair[::-1] in scripts_and_folders]
    TopologicalSorter(graph).prepare()  # raises on a cycle


def test_the_readme_gives_each_of_the_eight_its_length():
    listed = re.findall(r"(?m)^\| \[`(\w+)\.py`\].*\| (\d+) \|$", (ROOT / "README.md").read_text())
    assert [name for name, _ in listed] == EIGHT
    for name, lines in listed:
        assert len(MODULES[name].read_text().splitlines()) == pytest.approx(int(lines), rel=0.1), name


def test_every_script_with_flags_is_a_command():
    assert {name for name, path in MODULES.items() if " cli(main)" in path.read_text()} == set(COMMANDS.values())


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_has_help(command, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["nanovoice", command, "--help"])
    monkeypatch.setattr(sys, "path", list(sys.path))
    with pytest.raises(SystemExit) as stop:
        runpy.run_path(str(ROOT / "__main__.py"), run_name="__main__")
    assert stop.value.code == 0 and "usage" in capsys.readouterr().out
