"""TensorRT's timing caches: those that a job is sent, and those that this machine keeps.

A build merges them all, and its own cache replaces the ones that it read. So builds that finish
together each leave one, and the next build merges those.
"""

import hashlib
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, Dict, List, Optional

from builders.log import Log
from builders.onboard.disk import locked
from builders.report import OUT, write_atomically

# TensorRT 8.5 cannot read back Myelin's part of its own caches. It says that the whole cache is
# unused, and `combine` returns False, yet it merges and uses all the other timings.
_ONLY_MYELIN = re.compile(r"myelinCache|The timing cache will not be used")


class TimingCache:
    """The cache of one build. It must be kept until the build ends."""

    def __init__(self, config: Any, spec: Dict[str, Any], log: Log) -> None:
        self._config, self._log = config, log
        self._merged: Any = None
        root, fingerprint = os.environ.get("ORCHESTRATE_CACHE"), spec.get("fingerprint")
        self._folder = Path(root, "timing", fingerprint) if root and fingerprint else None
        sent = [Path(file) for file in spec.get("timing_caches") or []]
        contents = {path.name: path.read_bytes() for path in sent}
        contents.update(_read_kept(self._folder))
        self.read: List[str] = list(contents)
        for name, content in contents.items():
            self._merge(name, content)
        if self._merged is None:
            self._merged = config.create_timing_cache(b"")
            config.set_timing_cache(self._merged, False)

    def save(self) -> None:
        cache = self._config.get_timing_cache()
        content = None if cache is None else cache.serialize()
        if content is None:
            return
        write_atomically(OUT / "timing.cache", content)
        if self._folder:
            with suppress(OSError):  # It only saves time, so it fails no build.
                self._keep(self._folder, content)

    def _merge(self, name: str, content: bytes) -> None:
        cache = self._config.create_timing_cache(content)
        if cache is None:
            usable = False
        elif self._merged is None:
            usable = self._config.set_timing_cache(cache, False)
            self._merged = cache if usable else None
        else:
            usable = self._merged.combine(cache, False)
        errors = self._log.take_errors()
        if usable or (errors and all(_ONLY_MYELIN.search(error) for error in errors)):
            return
        self._log.warn(
            f"The timing cache {name} was left out: it is damaged, "
            f"or from another GPU or TensorRT. {' '.join(errors)}".strip()
        )

    def _keep(self, folder: Path, content: Any) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        own = _name_for(content)
        with locked(str(folder)):
            write_atomically(folder / own, content)
            for path in folder.iterdir():
                if path.name != own and path.name in self.read:
                    path.unlink()


def _read_kept(folder: Optional[Path]) -> Dict[str, bytes]:
    """One that a power cut has damaged is removed, since TensorRT may crash on it."""
    contents = {}
    if folder and folder.is_dir():
        with suppress(OSError), locked(str(folder)):
            for path in sorted(folder.iterdir()):
                with suppress(OSError):  # Pruning takes no lock here.
                    content = path.read_bytes()
                    if _name_for(content) == path.name:
                        contents[path.name] = content
                    else:
                        path.unlink()
    return contents


def _name_for(content: Any) -> str:
    """As the host names it, so that one that is both sent and kept is read once."""
    return hashlib.sha256(content).hexdigest()[:16] + ".cache"
