"""Answer `--help` and a mistyped flag before torch is imported, which takes seconds.

A command's flags are the parameters of its `main`, at the foot of its file. So the first thing that a command does
is to read its own source, make a `main` with the same signature and no body, and parse the command line with that.
This has nothing to do with speech, and can be skipped.
"""

import ast
import importlib
from pathlib import Path
from typing import Any, cast

HERE = Path(__file__).parent


class Names:
    """What a module or a class defines, such as a default's constant, found in its source and without running it."""

    def __init__(self, body: list[ast.stmt]) -> None:
        self.body = body

    def __getitem__(self, name: str) -> Any:
        for node in self.body:
            match node:
                case ast.Import(aliases) if name in [alias.name for alias in aliases]:
                    return module(name)
                case ast.ImportFrom(str(source), aliases) if name in [alias.name for alias in aliases]:
                    return getattr(module(source), name)
                case ast.ClassDef() if node.name == name:
                    return Names(node.body + self.body)
                case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                    if name in (assigned := [part.id for part in ast.walk(target) if isinstance(part, ast.Name)]):
                        result = eval(ast.unparse(value), {}, cast(dict, self))
                        return result[assigned.index(name)] if len(assigned) > 1 else result
        raise KeyError(name)  # so it is a builtin

    __getattr__ = __getitem__

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self, name, value)


def module(name: str) -> Any:
    path = HERE / f"{name}.py"
    return Names(ast.parse(path.read_bytes()).body) if path.exists() else importlib.import_module(name)


def stand_in(command: str) -> Any:
    names = module(command)
    [main] = [node for node in names.body if isinstance(node, ast.FunctionDef) and node.name == "main"]
    main.body = main.body[:1]  # the docstring, which is the help
    exec(ast.unparse(main), {}, names)
    return names.main


def check(command: str) -> None:
    """Returns only if the command line is one that `command`.main takes."""
    import tyro

    tyro.cli(stand_in(command))
