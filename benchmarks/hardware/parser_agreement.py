"""Measure how often `check` agrees with a real TensorRT's ONNX parser.

    python -m benchmarks.hardware.parser_agreement write build/graphs --tensorrt 8.5.2
    python3 parse_graphs.py graphs          # beside that TensorRT, with a copy of the folder
    python -m benchmarks.hardware.parser_agreement compare build/graphs --tensorrt 8.5.2

`compare` reads verdicts.json from the folder. With `--save`, it also writes the short form that
tests/graph/test_parser_verdicts.py reads.
"""

import argparse
import json
import shutil
import tempfile
import textwrap
from contextlib import suppress
from pathlib import Path

from onnx import defs

from orchestrator.capabilities import capabilities_of
from orchestrator.errors import Blocked, InputError
from orchestrator.formats.base import Route
from orchestrator.formats.onnx.fitting import try_fitting
from orchestrator.graph.graph import ONNX_ERRORS
from orchestrator.graph.passes.old_parsers import for_old_parsers
from tests.support.parser_cases import disagreements, example_cases, file_cases, node_cases

FORMS = ("original", "fitted")


def best_effort(case, tensorrt):
    """The graph that a build would send, or for a blocked one, the nearest that we can write."""
    try:
        return case.fitted(tensorrt)
    except Blocked:
        return try_fitting(case.load().reference(), Route("onnx", tensorrt))[0]


def write(cases, tensorrt, folder):
    for case in cases:
        original, fitted = (folder / f"{case.name}.{form}.onnx" for form in FORMS)
        original.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(case.path, original)
        with suppress(InputError, *ONNX_ERRORS):
            for_old_parsers(best_effort(case, tensorrt), tensorrt).save(fitted)
    operators = {schema.name for schema in defs.get_all_schemas() if not schema.domain}
    (folder / "operators.txt").write_text("\n".join(sorted(operators)))


def compare(cases, tensorrt, folder, save):
    report = json.loads((folder / "verdicts.json").read_text())
    said = {
        case.name: [report["verdicts"].get(f"{case.name}.{form}.onnx", "none") for form in FORMS]
        for case in cases
    }
    verdicts = {name: [text.partition(":")[0] for text in pair] for name, pair in said.items()}
    for group in dict.fromkeys(name.partition("/")[0] for name in verdicts):
        members = [case for case in cases if case.name.startswith(f"{group}/")]
        passed, blocked = disagreements(members, tensorrt, verdicts)
        print(f"{group}: {len(members) - len(passed) - len(blocked)} of {len(members)} agree")
        for name in passed:
            print(f"  {name} passes, but is {said[name][1]}")
        for name in blocked:
            print(f"  {name} is blocked, but the parser reads it")
    if save:
        save.write_text(short_form(report, verdicts))


def short_form(report, verdicts):
    """TOML, with the cases grouped by their verdicts on the original and on the fitted graph."""
    groups = {}
    for name, pair in sorted(verdicts.items()):
        group, _, case = name.partition("/")
        if group != "newer":  # Too many for the tests' time.
            groups.setdefault(f"{group}.{'-'.join(pair)}", []).append(case)
    lists = {"operators": report["operators"], "plugins": report["plugins"]}
    lists |= {f"cases.{key}": names for key, names in sorted(groups.items())}
    lines = [
        "# Written by benchmarks/hardware/parser_agreement.py. A list of cases is named after the",
        "# parser's verdict on the original graph, and then on the fitted one.",
        f'version = "{report["version"]}"',
        *(f'{key} = """\n{textwrap.fill(" ".join(names), 100)}"""' for key, names in lists.items()),
    ]
    return "\n".join(lines) + "\n"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("step", choices=["write", "compare"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tensorrt", required=True, help="a version, such as 8.5.2 or rtx-1.7")
    parser.add_argument("--save", type=Path, help="where `compare` writes the short form")
    arguments = parser.parse_args()
    version = arguments.tensorrt.removeprefix("rtx-")
    tensorrt = capabilities_of(version, rtx=version != arguments.tensorrt)
    with tempfile.TemporaryDirectory() as scratch:
        cases = [*file_cases(), *example_cases(Path(scratch)), *node_cases(Path(scratch))]
        if arguments.step == "write":
            write(cases, tensorrt, arguments.folder)
        else:
            compare(cases, tensorrt, arguments.folder, arguments.save)


if __name__ == "__main__":
    main()
