"""Which part may import which, as docs/architecture.md draws it."""

import ast
import sys

import pytest

from tests.support.data import ROOT

# A part may import those on earlier lines.
LAYERS = [
    "version errors events files locations prompts values",
    "options text",
    "config",
    "images models",
    "dla",
    "int8",
    "planning",
    "dispatch doctor store",
    "export verification",
    "pipeline",
    "api fleet",
    "cli",
    "__init__ __main__",
]
LEVEL = {part: level for level, line in enumerate(LAYERS) for part in line.split()}
BESIDE_TENSORRT = {"builders", "numpy", "pycuda", "tensorflow", "tensorrt", "tensorrt_rtx", "uff"}


def imports_in(folder):
    for path in sorted((ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((path.relative_to(ROOT), alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
                yield from ((path.relative_to(ROOT), f"{node.module}.{a.name}") for a in node.names)


def test_the_host_imports_only_downward():
    upward = []
    for path, name in imports_in("orchestrator"):
        importer = path.parts[1].removesuffix(".py")
        package, _, part = ".".join(name.split(".")[:2]).partition(".")
        if package == "orchestrator" and part != importer and LEVEL[part] >= LEVEL[importer]:
            upward.append(f"{path} imports {name}")
    assert upward == []


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("orchestrator", ("builders.", "tests.", "tensorrt", "pycuda")),
        ("orchestrator/dispatch", ("orchestrator.formats.",)),
    ],
)
def test_some_parts_know_nothing_of_others(folder, forbidden):
    assert [
        f"{p} imports {name}" for p, name in imports_in(folder) if name.startswith(forbidden)
    ] == []


def test_only_the_command_line_talks_to_the_terminal():
    users = {
        path.parts[1]
        for path, name in imports_in("orchestrator")
        if name.startswith(("typer", "rich"))
    }
    assert users == {"cli"}


@pytest.mark.parametrize(
    ("folder", "allowed"), [("builders", BESIDE_TENSORRT), ("builders/onboard", {"builders"})]
)
def test_a_board_needs_nothing_installed(folder, allowed):
    packages = {name.split(".")[0] for _, name in imports_in(folder)}
    assert packages - sys.stdlib_module_names - allowed == set()
