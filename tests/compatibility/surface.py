"""Today's Python API, commands and config as plain data, with no internal name in it."""

import dataclasses
import inspect
from pathlib import PurePath
from typing import Literal, get_args, get_origin, get_type_hints

import typer.main
from pydantic import BaseModel

import orchestrator
import orchestrator.fleet
from orchestrator.cli.app import app
from orchestrator.config.load import load_config
from tests.compatibility.snapshots import PROJECT

EVERY_TABLE = """
version = 1
images = {}
hosts.gate.images = {}
groups.gates = ["gate"]
models.tiny.source = "tiny.cfg"
deploy = [{ to = "gates", models = ["tiny"], path = "/opt/engines" }]
fleet = {}
"""


def public():
    return {
        f"{package.__name__}.{name}": getattr(package, name)
        for package in (orchestrator, orchestrator.fleet)
        for name in package.__all__
    }


def kind_of(value):
    if not inspect.isclass(value):
        return type(value).__name__
    if issubclass(value, BaseException):
        return "exception"
    if issubclass(value, BaseModel):
        return "pydantic model"
    if issubclass(value, tuple):
        return "named tuple"
    return "dataclass" if dataclasses.is_dataclass(value) else "class"


def api():
    """Each public name, then each nested value under each path by which it is reached."""
    found = {}
    paths = {value: name for name, value in public().items() if inspect.isclass(value)}
    for name, value in public().items():
        found[name] = {"kind": kind_of(value)}
        if inspect.isclass(value):
            _describe(value, name, found, paths, is_public=True)
        elif callable(value):
            found[name]["parameters"] = parameters_of(value)
    return found


def _describe(cls, path, found, paths, is_public=False):
    entry = found.setdefault(path, {})
    kind, hints = kind_of(cls), _hints(cls)
    if kind == "pydantic model":
        entry["fields"] = _fields(cls)
    elif is_public or kind == "named tuple":
        entry["parameters"] = parameters_of(cls)
    entry["kind"], entry["members"] = kind, dict.fromkeys(hints, "attribute")
    if kind == "exception":
        bases = [base for base in cls.__mro__[1:] if base in paths or not _is_ours(base)]
        entry |= {"bases": [base.__name__ for base in bases], "exit_code": cls.exit_code}
        entry["members"] |= dict.fromkeys(vars(cls("cause", "remedy")), "attribute")
    inherited = {*dir(BaseModel), *dir(Exception), *dir(()), *hints}
    for name in dir(cls):
        if not name.startswith("_") and name not in inherited:
            member = getattr(cls, name)
            entry["members"][name] = parameters_of(member) if callable(member) else "attribute"
            if isinstance(member, property):
                hints[name] = get_type_hints(member.fget).get("return")
    if path == "orchestrator.BuildResult":
        del hints["plan"]  # See `plan`.
    for name, hint in hints.items():
        if choices := _choices(hint):
            entry.setdefault("choices", {})[name] = choices
        for inner in filter(_is_ours, _leaves(hint)):
            # Every path is described, since two that share a class today need not tomorrow.
            if inner in paths:
                entry.setdefault("holds", {})[name] = paths[inner]
            else:
                _describe(inner, f"{path}.{name}", found, paths)


def _hints(cls):
    if issubclass(cls, BaseModel):
        return {name: field.annotation for name, field in cls.model_fields.items()}
    return get_type_hints(cls)


def _leaves(hint):
    if get_origin(hint) in (None, Literal):
        return [hint]
    return [leaf for inner in get_args(hint) for leaf in _leaves(inner)]


def _choices(hint):
    return [v for leaf in _leaves(hint) if get_origin(leaf) is Literal for v in get_args(leaf)]


def _is_ours(hint):
    return inspect.isclass(hint) and hint.__module__.partition(".")[0] == "orchestrator"


def _default(value):
    if isinstance(value, BaseModel):
        value = value.model_dump(exclude_defaults=True)
    return {"default": repr(str(value) if isinstance(value, PurePath) else value)}


def _fields(model):
    return {
        field.alias or name: {"required": True}
        if field.is_required()
        else _default(field.get_default(call_default_factory=True))
        for name, field in model.model_fields.items()
    }


def parameters_of(function):
    found = {}
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for position, each in enumerate(parameters):
        found[each.name] = entry = {"kind": each.kind.name.lower()}
        if each.kind <= each.POSITIONAL_OR_KEYWORD:
            entry["position"] = position
        if each.default is not each.empty:
            entry |= _default(each.default)
        elif each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            entry["required"] = True
    return found


def _attributes(value):
    return [name for name in dir(value) if not name.startswith("_")]


def plan(folder):
    (folder / "orchestrate.toml").touch()
    [result] = orchestrator.build(
        PROJECT / "tiny.cfg", "xavier-nx", config=folder / "orchestrate.toml", dry_run=True
    )
    names = [part for part in ("model", "target", "route") if getattr(result.plan, part).name]
    return {
        "attributes": _attributes(result.plan),
        "named": names,
        "summary": list(result.plan.summary()),
    }


def fetched(folder):
    """`folder` holds the model already, so nothing is downloaded."""
    return {"attributes": _attributes(orchestrator.fetch("yolo-fastest-1.1", folder)[0])}


def config(folder):
    (folder / "orchestrate.toml").write_text(EVERY_TABLE)
    read = load_config(folder / "orchestrate.toml")
    assert read.groups == {"gates": ("gate",)}
    tables = {
        "images": read.images,
        "hosts.NAME": read.hosts["gate"],
        "models.NAME": read.models["tiny"],
        "deploy": read.deploy[0],
        "fleet": read.fleet,
    }
    found = {}
    for name, table in tables.items():
        _describe_table(type(table), name, found)
    return found


def _describe_table(model, path, found):
    found[path] = keys = _fields(model)
    for key, hint in zip(keys, _hints(model).values(), strict=True):
        if choices := _choices(hint):
            keys[key]["choices"] = choices
        for inner in filter(_is_ours, _leaves(hint)):
            if issubclass(inner, BaseModel):
                _describe_table(inner, f"{path}.{key}", found)


def commands():
    return dict(_commands(typer.main.get_command(app), "orchestrate", None))


def _commands(command, name, parent):
    context = command.context_class(command, parent, name, **command.context_settings)
    flags, arguments = {}, {}
    for each in command.get_params(context):
        entry = {"repeatable": each.multiple or each.nargs == -1}
        if each.expose_value and "completion" not in each.name:  # Typer's own vary by version.
            entry |= {"required": True} if each.required else _default(each.default)
        if each.param_type_name == "argument":
            arguments[each.name] = {"position": len(arguments), **entry}
            continue
        for spellings in (sorted(each.opts), sorted(each.secondary_opts)):
            entry = {**entry, "spellings": spellings, "takes_value": not each.is_flag}
            flags |= dict.fromkeys(spellings, entry)
    children = getattr(command, "commands", {})
    yield name, {"is_group": bool(children), "arguments": arguments, "flags": flags}
    for word, child in children.items():
        yield from _commands(child, f"{name} {word}", context)
