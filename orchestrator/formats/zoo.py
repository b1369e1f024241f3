"""The catalog of `fetch`, and resumable downloads that are checked against a SHA-256."""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from urllib.parse import urlsplit

from orchestrator.errors import BuildFailed, InputError, Unreachable
from orchestrator.events import Reporter
from orchestrator.files import CHUNK_BYTES, locked, sha256_of, sync, write_atomically
from orchestrator.text import read_toml
from orchestrator.values import Setting

TIMEOUT_SECONDS = 30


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


@dataclass(frozen=True)
class FetchedFile:
    path: Path
    size: int
    sha256: str
    downloaded: bool


def download(
    entry: CatalogEntry, folder: Path, mirror: str | None, reporter: Reporter
) -> list[FetchedFile]:
    """Fetch what `folder` lacks. A mirror has the files at the same paths as the folder."""
    if mirror and not mirror.lower().startswith(("http://", "https://")):
        raise InputError("--from is not a web address.", "Start it with https:// or http://.")
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder):
        return [_fetch(file, mirror, folder, reporter) for file in entry.files]


def _fetch(file: CatalogFile, mirror: str | None, folder: Path, reporter: Reporter) -> FetchedFile:
    url = f"{mirror.rstrip('/')}/{file.path}" if mirror else file.url
    path = folder / file.path
    record = path.with_name(f"{path.name}.sha256")
    expected = file.sha256 or (record.read_text()[:64] if record.exists() else None)
    if path.exists():
        digest = sha256_of(path)
        if path.stat().st_size != file.size or expected not in (None, digest):
            raise InputError(
                f"{path} exists, and is not the published file.",
                "Move it away, or choose another folder with --models-dir.",
            )
        return FetchedFile(path, file.size, digest, downloaded=False)

    reporter.stage(f"downloading {path.name}")
    partial = path.with_name(f"{path.name}.part")
    partial.parent.mkdir(parents=True, exist_ok=True)
    partial.touch()
    if partial.stat().st_size != file.size:
        _receive(url, partial, file.size, reporter)
    if expected not in (None, digest := sha256_of(partial)):
        partial.unlink()
        raise BuildFailed(
            f"{_redacted(url)} has the SHA-256 {digest}, not {expected}.",
            f"Try again. If the file has rightly changed, delete {record}.",
        )
    write_atomically(record, f"{digest}  {path.name}\n")
    sync(partial)
    partial.replace(path)
    return FetchedFile(path, file.size, digest, downloaded=True)


def _receive(url: str, partial: Path, size: int, reporter: Reporter) -> None:
    import requests

    have = partial.stat().st_size
    headers = {"Accept-Encoding": "identity"}
    if 0 < have < size:
        headers["Range"] = f"bytes={have}-"
    try:
        with requests.get(url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS) as reply:
            if not reply.ok:
                raise Unreachable(
                    f"{_redacted(url)} answered {reply.status_code} {reply.reason}.",
                    "Try again later, or name a mirror with --from.",
                )
            have = have if reply.status_code == requests.codes.partial_content else 0
            with partial.open("ab" if have else "wb") as stream:
                for chunk in reply.iter_content(CHUNK_BYTES // 16):
                    have += stream.write(chunk)
                    reporter.progress(min(have / size, 1))
                    if have > size:
                        break
    except requests.RequestException as error:
        raise Unreachable(
            f"The download of {_redacted(url)} stopped at {have:,} of {size:,} bytes "
            f"({type(error).__name__}).",
            "Check the connection, and run the command again to resume.",
        ) from error
    if have != size:
        partial.unlink()
        raise BuildFailed(
            f"{_redacted(url)} sent {'more than' if have > size else f'{have:,} bytes, not'} "
            f"the published {size:,} bytes.",
            "A proxy or a login page may be in the way. A mirror can be named with --from.",
        )


def _redacted(url: str) -> str:
    """The address without a password or token."""
    parts = urlsplit(url)
    return parts._replace(netloc=re.sub(".*@", "", parts.netloc), query="").geturl()
