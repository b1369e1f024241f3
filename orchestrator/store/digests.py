"""File hashes, cached for as long as the file provably has not changed."""

import hashlib
import os
import time
from contextlib import suppress
from pathlib import Path

from orchestrator.files import sha256_of
from orchestrator.formats.onnx.hashes import OnnxHashes, hash_onnx

# A write within one tick of the file system's clock after our read would leave no trace.
_FINE_TICK_SECONDS = 0.02
_COARSE_TICK_SECONDS = 2.0


class Digests:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def of(self, path: Path) -> str:
        """The SHA-256, without reading the file if it was hashed before."""
        signature = _stat_signature(path)
        with suppress(OSError, ValueError):
            remembered, digest = self._record(path).read_text().split()
            if remembered == signature and len(digest) == 64:
                return digest
        is_cacheable = _wait_for_next_tick(path)
        digest = sha256_of(path)
        if is_cacheable and _stat_signature(path) == signature:
            self._remember(self._record(path), signature, digest)
        return digest

    def of_onnx(self, path: Path) -> OnnxHashes:
        """The hashes of an ONNX file, without reading it if its content was hashed before."""
        if not (hashes := self.known_onnx(self.of(path))):
            hashes = hash_onnx(path)
            self._remember(self._folder / f"onnx-{hashes.whole}", *hashes)
        return hashes

    def known_onnx(self, sha256: str) -> OnnxHashes | None:
        """The hashes of an ONNX file that was hashed here, even if it has since been replaced."""
        with suppress(OSError, ValueError):
            words = (self._folder / f"onnx-{sha256}").read_text().split()
            if list(map(len, words)) == [64] * 3 and words[0] == sha256:
                return OnnxHashes(*words)
        return None

    def _remember(self, record: Path, *words: str) -> None:
        # The record is only a cache, and a half-written one is ignored when it is read.
        with suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            record.write_text(" ".join(words))

    def _record(self, path: Path) -> Path:
        return self._folder / hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:32]


def _stat_signature(path: Path) -> str:
    """Size and mtime can be put back after a change; ctime and the inode cannot."""
    s = path.stat()
    return f"{s.st_dev}:{s.st_ino}:{s.st_size}:{s.st_mtime_ns}:{s.st_ctime_ns}"


def _wait_for_next_tick(path: Path) -> bool:
    """Wait briefly, and return whether any later write is sure to change the ctime."""
    changed = path.stat().st_ctime_ns
    age = time.time() - changed / 1e9
    if changed % 1_000_000_000 == 0:
        return age > _COARSE_TICK_SECONDS
    time.sleep(min(max(_FINE_TICK_SECONDS - age, 0), _FINE_TICK_SECONDS))
    return True
