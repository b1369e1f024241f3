"""Write the pages that come from the code: `make docs`. A test keeps them current."""

import json
import re
import tempfile
import types
from pathlib import Path
from typing import Annotated, Literal, Union, get_args, get_origin

import typer

from orchestrator.cli.app import app
from orchestrator.config.deploy import Deploy, FleetSettings
from orchestrator.config.hosts import Host, ImageSettings
from orchestrator.config.load import ModelEntry
from orchestrator.config.pools import PoolSettings
from orchestrator.config.store import StoreSettings
from orchestrator.options import Options, Preprocessing
from orchestrator.store.manifest import Manifest
from tests.docs.pairings import PAIRINGS, RELEASES
from tests.support.data import ROOT

DOCS = ROOT / "docs"
COMMON_FLAGS = {"config", "json", "verbose", "debug"}


def table(headings, rows):
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(
        "| " + " | ".join(c.replace("|", "\\|") for c in line) + " |" for line in lines
    )


def commands(command=None, words=("orchestrate",)):
    command = command or typer.main.get_command(app)
    if not hasattr(command, "commands"):
        yield " ".join(words), command
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, (*words, name))


def usage(parameter):
    if not parameter.opts[0].startswith("-"):
        return f"`{parameter.name.upper()}`"
    value = "" if parameter.is_flag else f" {parameter.metavar or parameter.name.upper()}"
    return f"`{', '.join([*parameter.opts, *parameter.secondary_opts])}{value}`"


def command_reference():
    """Flags that a command shares with `build` are only named there."""
    build = {(p.name, p.help) for p in dict(commands())["orchestrate build"].params}
    parts = []
    for name, command in commands():
        own = [p for p in command.params if p.name not in COMMON_FLAGS]
        shared = [p for p in own if (p.name, p.help) in build and name != "orchestrate build"]
        parts += [f"### `{name}`", " ".join(command.help.partition("\b")[0].split())]
        if rows := [[usage(p), p.help or ""] for p in own if p not in shared]:
            parts.append(table(["Argument", "Meaning"], rows))
        if shared:
            parts.append(f"As for `build`: {', '.join(f'`{p.opts[0]}`' for p in shared)}.")
    return "\n\n".join(parts)


def choices(annotation):
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    if get_origin(annotation) in (Union, types.UnionType, Annotated):
        return [choice for inner in get_args(annotation) for choice in choices(inner)]
    return []


def keys(kind, without=()):
    rows = []
    for name, key in kind.model_fields.items():
        if name not in without:
            shown = isinstance(key.default, int | float | str)
            default = (
                "required" if key.is_required() else f"`{json.dumps(key.default)}`" if shown else ""
            )
            allowed = ", ".join(f"`{choice}`" for choice in choices(key.annotation))
            rows.append([f"`{name}`", default, f"{key.description} {allowed}".strip()])
    return table(["Key", "Default", "Meaning"], rows)


def config_reference():
    flags = {p.name for p in dict(commands())["orchestrate build"].params}
    options = "Any option of `build` can be set too, spelt as its flag is."
    sections = {
        "[store]": [keys(StoreSettings)],
        "[hosts.NAME]": [keys(Host, {"name"})],
        "[hosts.NAME.kubernetes]": [keys(PoolSettings)],
        "[groups]": ['`gates = ["gate-1", "gate-2"]` adds hosts to a group, as their `groups` do.'],
        "[images]": [keys(ImageSettings)],
        "[models.NAME]": [keys(ModelEntry, flags), options],
        "[models.NAME.preprocessing]": [keys(Preprocessing)],
        "[[deploy]]": [keys(Deploy, Options.model_fields), options],
        "[fleet]": [keys(FleetSettings)],
    }
    return "\n\n".join(part for name, body in sections.items() for part in (f"### `{name}`", *body))


def support_table():
    rows = []
    for pairing in PAIRINGS:
        with tempfile.TemporaryDirectory() as folder:
            model_set = pairing.select(Path(folder))
            cells = [pairing.evidence(model_set, generation) or "-" for generation in RELEASES]
        rows.append([pairing.model, pairing.route, *cells])
    headings = [f"`{generation}` ({release})" for generation, release in RELEASES.items()]
    return table(["Model", "Route", *headings], rows)


def filled(page, **blocks):
    """The page, with new text between each `<!-- name -->` and the `<!-- end -->` after it."""
    text = (DOCS / page).read_text()
    for name, block in blocks.items():
        before, _, after = re.split(rf"(?s)<!-- {name} -->(.*?)<!-- end -->", text)
        text = f"{before}<!-- {name} -->\n{block}\n<!-- end -->{after}"
    return text


GENERATED = {
    "manifest.schema.json": lambda: json.dumps(Manifest.model_json_schema(), indent=1) + "\n",
    "reference.md": lambda: filled(
        "reference.md", commands=command_reference(), config=config_reference()
    ),
    "models.md": lambda: filled("models.md", support=support_table()),
}

if __name__ == "__main__":
    for page, content in GENERATED.items():
        (DOCS / page).write_text(content())
