"""What the first release promised, and whether today still contains it.

Never edit release-1/: a later release gets a folder of its own, from freeze.py.
"""

import json
from pathlib import Path

RELEASE = Path(__file__).parent / "release-1"
PROJECT = RELEASE / "project"  # Generated models and pictures, committed so that no byte changes.


def frozen(name):
    return json.loads((RELEASE / f"{name}.json").read_text())


def breaks(old, new, path=""):
    """Each way in which `new` fails a user of `old`. Lists are sets, and additions pass."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key, value in old.items():
            if key in new:
                yield from breaks(value, new[key], f"{path}/{key}")
            elif key != "required":
                yield f"{path}/{key} is gone"
        for key, value in new.items():
            if key not in old and _is_a_new_demand(value, old):
                yield f"{path}/{key} is new, and required"
    elif isinstance(old, list) and isinstance(new, list):
        yield from (f"{path} has lost {item}" for item in old if item not in new)
    elif old != new:
        yield f"{path} was {old}, and is {new}"


def _is_a_new_demand(entry, old):
    required = isinstance(entry, dict) and entry.get("required") is True
    return required and old.keys().isdisjoint(entry.get("spellings", ()))


def assert_kept(name, today):
    found = list(breaks(frozen(name), today, name))
    assert not found, "\n".join(found)
