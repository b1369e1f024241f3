"""Write a release's snapshots from the code as it is. No existing file is replaced.

python -m tests.compatibility.freeze tests/compatibility/release-2
"""

import json
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from tests.compatibility import surface
from tests.compatibility.scenarios import SCENARIOS, Session, play, trained_model
from tests.compatibility.test_keys import CASES, key_of


def keys(folder, patch):
    Session(folder, patch)
    return {case: key_of(model, **options) for case, (model, options) in CASES.items()}


def cases(scenario, folder, patch):
    """A path with its type says all that the bare path does."""
    found = play(scenario, folder, patch)
    for case in found.values():
        typed = {key.rpartition(": ")[0] for key in case["keys"]}
        case["keys"] = [key for key in case["keys"] if key not in typed]
    return found


SNAPSHOTS = {
    "api": lambda *_: surface.api(),
    "commands": lambda *_: surface.commands(),
    "config": lambda folder, _: surface.config(folder),
    "plan": lambda folder, _: surface.plan(folder),
    "fetched": lambda folder, _: surface.fetched(trained_model(folder / "models")),
    "keys": keys,
    **{f"json/{scenario}": partial(cases, scenario) for scenario in SCENARIOS},
}


def render(value, indent=""):
    """JSON, with each short value on one line."""
    line = json.dumps(value)
    if len(line) <= 110 or not isinstance(value, dict | list):
        return line
    if isinstance(value, list):
        return json.dumps(value, indent=2).replace("\n", f"\n{indent}")
    inner = indent + "  "
    rows = [f"{inner}{json.dumps(key)}: {render(each, inner)}" for key, each in value.items()]
    return "{\n" + ",\n".join(rows) + f"\n{indent}}}"


if __name__ == "__main__":
    for name, take in SNAPSHOTS.items():
        if (path := Path(sys.argv[1], f"{name}.json").absolute()).exists():
            continue
        with TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
            patch.setenv("ORCHESTRATE_HOME", f"{folder}/store")
            snapshot = take(Path(folder), patch)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(render(snapshot) + "\n")
