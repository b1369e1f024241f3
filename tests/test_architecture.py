"""Which part may import which, as docs/architecture.md draws it."""

import ast
import re
import sys
from collections import Counter

import pytest

from tests.support.data import ROOT

# A part may import those on earlier lines.
LAYERS = [
    "version errors locations arrays",
    "events files text",
    "values",
    "options",
    "capabilities config job_format",
    "graph heads images registries",
    "data dla fp16 platforms",
    "formats remote",
    "quantisation end_to_end doctor",
    "strategies verification inference",
    "planning",
    "store",
    "building export",
    "tuning",
    "api fleet",
    "cli",
    "__init__ __main__",
]
WHAT = {"graph", "heads", "data", "dla", "fp16", "formats", "quantisation", "strategies"}
WHAT |= {"verification", "inference", "end_to_end"}
WHERE = {"images", "platforms", "remote", "doctor"}
LEVEL = {part: level for level, line in enumerate(LAYERS) for part in line.split()}
RUNTIME = {"orchestrate_runtime", "numpy", "cv2"}
BESIDE_TENSORRT = {"builders", "orchestrate_oci", "orchestrate_runtime"}
BESIDE_TENSORRT |= {"numpy", "tensorflow", "uff"}


def imports_in(folder):
    for path in sorted((ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from ((path.relative_to(ROOT), alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
                yield from ((path.relative_to(ROOT), f"{node.module}.{a.name}") for a in node.names)


def imports_between_parts():
    for path, name in imports_in("orchestrator"):
        importer = path.parts[1].removesuffix(".py")
        package, _, part = ".".join(name.split(".")[:2]).partition(".")
        if package == "orchestrator" and part != importer:
            yield importer, part, f"{path} imports {name}"


def nodes_in(*folders):
    for path in sorted(path for folder in folders for path in (ROOT / folder).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            yield str(path.relative_to(ROOT)), node


def test_the_host_imports_only_downward():
    upward = [line for a, b, line in imports_between_parts() if LEVEL[b] >= LEVEL[a]]
    assert upward == []


@pytest.mark.parametrize(("wing", "other"), [(WHAT, WHERE), (WHERE, WHAT)], ids=["what", "where"])
def test_one_wing_never_reaches_the_other(wing, other):
    """Not even through a part that both share."""
    imports, reached = list(imports_between_parts()), set(wing)
    while more := {b for a, b, _ in imports if a in reached} - reached - other:
        reached |= more
    assert [line for a, b, line in imports if a in reached and b in other] == []


def test_only_heads_tell_layouts_apart():
    """Elsewhere a layout's name is only passed on, and a head is asked what to do."""

    def is_layout(node):
        return getattr(node, "attr", getattr(node, "id", "")) == "layout"

    branches = [
        f"{path}:{node.lineno}"
        for path, node in nodes_in("orchestrator")
        if not path.startswith("orchestrator/heads/")
        and (
            (isinstance(node, ast.Compare) and any(map(is_layout, [node.left, *node.comparators])))
            or (isinstance(node, ast.Match) and is_layout(node.subject))
            or (isinstance(node, ast.Subscript) and is_layout(node.slice))
        )
    ]
    assert branches == []


@pytest.mark.parametrize("part", ["building/engine.py", "building/sources.py", "store"])
def test_the_build_loop_and_the_store_know_no_int8(part):
    place = ROOT / "orchestrator" / part
    for path in [place] if place.is_file() else place.glob("*.py"):
        assert not re.search("(?i)int8|quantis", path.read_text()), path


def test_no_two_classes_share_a_name():
    """But for `Model`, which the runtime's users know and the host never imports."""
    nodes = nodes_in("orchestrator", "orchestrate_oci", "orchestrate_runtime", "builders")
    names = Counter(node.name for _, node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == ["Model"]


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("orchestrator", ("builders.", "tests.", "tensorrt")),
        ("orchestrator/remote", ("orchestrator.formats.",)),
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
    ("folder", "allowed"),
    [
        ("builders", BESIDE_TENSORRT),
        ("orchestrate_runtime", RUNTIME),
        ("orchestrate_oci", {"orchestrate_oci"}),
        ("builders/onboard", {"builders"}),
    ],
)
def test_a_board_needs_nothing_installed(folder, allowed):
    packages = {name.split(".")[0] for _, name in imports_in(folder)}
    assert packages - sys.stdlib_module_names - allowed == set()
