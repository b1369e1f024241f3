"""The well-known models, and where their publishers keep them."""

import re
from functools import cache
from pathlib import Path

from orchestrator.text import read_toml
from orchestrator.values import Setting


class CatalogFile(Setting):
    path: str
    """Where it goes in the models folder."""
    url: str
    size: int
    sha256: str | None = None


class CatalogEntry(Setting):
    name: str
    licence: str
    files: tuple[CatalogFile, ...]


@cache
def catalog() -> dict[str, CatalogEntry]:
    table = read_toml(Path(__file__).with_suffix(".toml"))
    return {name: CatalogEntry(name=name, **row) for name, row in table.items()}


def catalog_entry_for(name: str) -> CatalogEntry | None:
    """The entry for a name, which may end in a size."""
    return catalog().get(name) or catalog().get(re.sub(r"-\d+(x\d+)?$", "", name))
