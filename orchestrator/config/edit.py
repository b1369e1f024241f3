"""Changing the hosts in `orchestrate.toml`, and leaving the rest as its author wrote it."""

import difflib
import itertools
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

import tomlkit
from tomlkit.exceptions import TOMLKitError
from tomlkit.items import InlineTable

from orchestrator.config.load import Config, load_config, parse_config
from orchestrator.errors import InputError, suggest
from orchestrator.files import locked, replacing
from orchestrator.text import read_text

Keys = Mapping[str, object]


def preview_host(path: Path, name: str, keys: Keys) -> Config:
    """The configuration that `add_host` would leave, or the error that it would raise."""
    return _parse(_with_host(_current(path), name, keys), path)


def add_host(path: Path, name: str, keys: Keys) -> Config:
    """Add a host, creating the file if needed. If it exists at that address, update its keys."""
    return _rewrite(path, lambda text: _with_host(text, name, keys))


def remove_host(path: Path, name: str) -> Config:
    """Remove a host, from the groups that list it too."""
    return _rewrite(path, lambda text: _without_host(text, name))


def _with_host(text: str, name: str, keys: Keys) -> str:
    document = tomlkit.parse(text)
    if (existing := document.get("hosts", {}).get(name)) is not None:
        if existing.get("ssh", name) != keys["ssh"]:
            raise InputError(
                f"There is already a host {name!r}, at another address.",
                f"Choose another name, or run `orchestrate targets remove {name}` first.",
            )
        existing.update(keys)
        return document.as_string()
    if isinstance(hosts := document.get("hosts"), InlineTable):
        hosts[name] = keys
        return document.as_string()
    # Append it: placed after the last host, it would separate the next table from its comment.
    return f"{text.rstrip()}\n\n{tomlkit.dumps({'hosts': {name: keys}})}".lstrip("\n")


def _without_host(text: str, name: str) -> str:
    document = tomlkit.parse(text)
    hosts = document.get("hosts", {})
    if name not in hosts:
        raise InputError(f"There is no host {name!r}.", suggest(name, hosts))
    del hosts[name]
    for members in document.get("groups", {}).values():
        while name in members:
            members.remove(name)
    return _restore_comments(text, document.as_string())


def _restore_comments(before: str, after: str) -> str:
    """tomlkit counts the comment above a table as the end of the one before, and drops it too."""
    old, new = before.splitlines(keepends=True), after.splitlines(keepends=True)
    lines: list[str] = []
    for change, start, end, new_start, new_end in difflib.SequenceMatcher(
        None, old, new
    ).get_opcodes():
        lines += new[new_start:new_end]
        if change == "delete":
            tail = itertools.takewhile(
                lambda line: line.strip()[:1] in ("", "#"), reversed(old[start:end])
            )
            lines.append("".join(reversed(list(tail))).lstrip("\n"))
    kept = "".join(lines).strip("\n")
    return kept and f"{kept}\n"


def _current(path: Path) -> str:
    if not path.exists():
        return ""
    load_config(path)  # A file that is already wrong gets the error that every command gives.
    return read_text(path)


def _parse(text: str, path: Path) -> Config:
    try:
        return parse_config(tomlkit.parse(text).unwrap(), path.absolute())
    except TOMLKitError as error:
        raise InputError(f"Cannot edit {path}: {error}.", "Edit it by hand.") from error


def _rewrite(path: Path, change: Callable[[str], str]) -> Config:
    real = path.resolve()
    real.parent.mkdir(parents=True, exist_ok=True)
    with locked(real.parent):
        text = change(_current(path))
        config = _parse(text, path)
        with replacing(real) as stream:
            if real.exists():
                shutil.copymode(real, stream.name)
                text = text.replace("\n", "\r\n") if b"\r\n" in real.read_bytes() else text
            stream.write(text.encode())
    return config
