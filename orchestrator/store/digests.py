"""File hashes, cached for as long as the file provably has not changed."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from orchestrator.files import sha256_of, signature_of, wait_for_next_tick
from orchestrator.formats.onnx.hashes import OnnxHashes, hash_onnx


class Digests:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def of(self, path: Path) -> str:
        """The SHA-256, without reading the file if it was hashed before."""
        signature = _signature(path)
        with suppress(OSError, ValueError):
            remembered, digest = self._record(path).read_text().split()
            if remembered == signature and len(digest) == 64:
                return digest
        is_cacheable = wait_for_next_tick(path)
        digest = sha256_of(path)
        if is_cacheable and _signature(path) == signature:
            self._remember(self._record(path), signature, digest)
        return digest

    def record(self, path: Path, digest: str) -> None:
        """Take the hash of a file that nobody else can have written since it was computed."""
        if wait_for_next_tick(path):
            self._remember(self._record(path), _signature(path), digest)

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


def _signature(path: Path) -> str:
    return ":".join(map(str, signature_of(path)))
