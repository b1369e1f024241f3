"""Hashing an ONNX file without its annotations. The file is streamed, and onnx is not imported."""

import hashlib
import os
from pathlib import Path
from typing import BinaryIO, NamedTuple

from orchestrator.files import CHUNK_BYTES, sha256_of

# Field numbers from onnx.proto.
_METADATA_PROPS = 14
_ANNOTATIONS = {
    # producer_name, producer_version, domain, model_version, doc_string and metadata_props
    "model": {2, 3, 4, 5, 6, _METADATA_PROPS},
    # The rest are doc_string and metadata_props.
    "graph": {10, 16},
    "node": {6, 9},
    "value": {3, 4},
    "tensor": {12, 16},
}
_MESSAGES = {
    ("model", 7): "graph",
    ("graph", 1): "node",
    ("graph", 5): "tensor",
    **{("graph", number): "value" for number in (11, 12, 13)},
}
_DATE_KEY = b"\n\x04date"
_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


class OnnxHashes(NamedTuple):
    whole: str
    undated: str
    """Without the `date` entry of `metadata_props`. It equals `whole` if there is none."""
    network: str
    """Without any metadata, doc string or producer, none of which conversion reads."""


def hash_onnx(path: Path) -> OnnxHashes:
    with path.open("rb") as stream:
        hasher = _OnnxHasher(stream)
        try:
            hasher.message("model", os.fstat(stream.fileno()).st_size)
        except ValueError:  # Nothing is left out of a file that is not understood.
            return OnnxHashes(*[sha256_of(path)] * 3)
    return OnnxHashes(*(h.hexdigest() for h in (hasher.whole, hasher.undated, hasher.network)))


class _OnnxHasher:
    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self.whole, self.undated, self.network = (hashlib.sha256() for _ in range(3))

    def message(self, kind: str, end: int) -> None:
        while self._stream.tell() < end:
            number, header, length = self._header()
            if self._stream.tell() + length > end:
                raise ValueError("a field is longer than its message")
            if header[0] & 7 == _DELIMITED and (inner := _MESSAGES.get((kind, number))):
                self.whole.update(header)
                self.undated.update(header)
                # Its length counts its annotations, so it is bracketed by tags that no field has.
                self.network.update(bytes([0, number]))
                self.message(inner, self._stream.tell() + length)
                self.network.update(bytes([0, 0]))
                continue
            start = self._read(min(length, len(_DATE_KEY)))
            hashes = [self.whole]
            if (kind, number, start) != ("model", _METADATA_PROPS, _DATE_KEY):
                hashes.append(self.undated)
            if number not in _ANNOTATIONS[kind]:
                hashes.append(self.network)
            chunk, left = header + start, length - len(start)
            while chunk:
                for each in hashes:
                    each.update(chunk)
                chunk = self._read(min(left, CHUNK_BYTES))
                left -= len(chunk)

    def _header(self) -> tuple[int, bytes, int]:
        """A field's number, its bytes up to any payload, and the payload's length."""
        tag, header = self._varint()
        number, wire_type = tag >> 3, tag & 7
        if not number or wire_type not in (_VARINT, _DELIMITED, *_FIXED_BYTES):
            raise ValueError("not a field")
        if wire_type in _FIXED_BYTES:
            return number, header, _FIXED_BYTES[wire_type]
        value, more = self._varint()
        return number, header + more, value if wire_type == _DELIMITED else 0

    def _varint(self) -> tuple[int, bytes]:
        raw = self._read(1)
        while raw[-1] & 0x80 and len(raw) < 10:
            raw += self._read(1)
        return sum((byte & 0x7F) << 7 * index for index, byte in enumerate(raw)), raw

    def _read(self, count: int) -> bytes:
        if len(content := self._stream.read(count)) < count:
            raise ValueError("the file ends early")
        return content
