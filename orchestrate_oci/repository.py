"""Artifacts in a repository: sets of named files, each under a tag.

An artifact is an OCI image manifest whose config has a media type of its own. Registries took that
form before version 1.1 of the specification, and `oras pull` reads it.
"""

import hashlib
import json
import os
import re
import ssl
from pathlib import Path
from typing import IO, Any, Callable, Dict, Iterator, List, NamedTuple, Optional, Tuple, Union

from orchestrate_oci.address import RepositoryAddress
from orchestrate_oci.errors import Corrupt, NotFound, RegistryError, Unavailable
from orchestrate_oci.session import (
    LoginSource,
    RegistrySession,
    json_object,
    linked,
    network_errors,
    read_document,
    retrying,
)

CHUNK_BYTES = 1 << 20
TAGS_PER_PAGE = 1000
"""The most that ECR gives."""
OCI_MANIFEST = "application/vnd.oci.image.manifest.v1+json"
_ANY_MANIFEST = (
    f"{OCI_MANIFEST}, application/vnd.oci.image.index.v1+json, "
    "application/vnd.docker.distribution.manifest.v2+json, "
    "application/vnd.docker.distribution.manifest.list.v2+json"
)
_BYTES = "application/octet-stream"
_TITLE = "org.opencontainers.image.title"
_DIGEST = re.compile("sha256:([0-9a-f]{64})")

Content = Union[bytes, Path]
OnProgress = Callable[[float], None]


class Descriptor(NamedTuple):
    sha256: str
    size: int

    @classmethod
    def of(cls, content: Content) -> "Descriptor":
        digest, size = hashlib.sha256(), 0
        for chunk in _chunks(content):
            digest.update(chunk)
            size += len(chunk)
        return cls(digest.hexdigest(), size)

    def to_json(self, media_type: str) -> Dict[str, Any]:
        return {"mediaType": media_type, "digest": "sha256:" + self.sha256, "size": self.size}


class Artifact(NamedTuple):
    kind: str
    files: Dict[str, Descriptor]
    """The registry chose these names, so none may be used as a path unchecked."""
    annotations: Dict[str, str]


def _quietly(fraction: float) -> None:
    pass


class Repository:
    def __init__(self, address: RepositoryAddress, logins: LoginSource, tls: ssl.SSLContext):
        self.address = address
        self._session = RegistrySession(address, logins, tls)

    def get(self, tag: str, kind: str) -> Optional[Artifact]:
        found = self._manifest(tag)
        if not found:
            return None
        document = json_object(found[1])
        try:
            layers = document["layers"]
            files = {str(layer["annotations"][_TITLE]): _descriptor(layer) for layer in layers}
            annotations = {k: str(v) for k, v in (document.get("annotations") or {}).items()}
            if document["config"]["mediaType"] == _media_type(kind) and len(files) == len(layers):
                return Artifact(kind, files, annotations)
        except (KeyError, TypeError, AttributeError):
            pass
        raise Corrupt(f"{tag} is not an artifact of the kind `{kind}`")

    def put(self, tag: str, artifact: Artifact) -> None:
        """Tag files that have been uploaded. Until this one step, nothing of them shows."""
        document = {
            "schemaVersion": 2,
            "mediaType": OCI_MANIFEST,
            "config": self.upload(b"{}").to_json(_media_type(artifact.kind)),
            "layers": [
                dict(file.to_json(_BYTES), annotations={_TITLE: name})
                for name, file in artifact.files.items()
            ],
            "annotations": artifact.annotations,
        }
        body = json.dumps(document).encode()
        self._do("PUT", "manifests/" + tag, {"Content-Type": OCI_MANIFEST}, body)

    def digest_of(self, tag: str) -> Optional[str]:
        """The digest of an artifact or an image, or None if there is no such tag."""
        found = self._manifest(tag)
        return found[0] if found else None

    def delete(self, tag: str) -> None:
        """Delete a manifest. Many registries refuse to."""
        digest = self.digest_of(tag)
        if digest:
            self._do("DELETE", "manifests/" + digest)

    def tags(self) -> List[str]:
        tags: Dict[str, None] = {}
        url = self._session.url(f"tags/list?n={TAGS_PER_PAGE}")
        while url:
            before = len(tags)
            page, url = self._page_of_tags(url)
            tags.update(dict.fromkeys(page))
            if url and len(tags) == before:
                raise Corrupt("its list of tags has no end")
        return list(tags)

    def upload(
        self,
        content: Content,
        blob: Optional[Descriptor] = None,
        progress: OnProgress = _quietly,
        even_if_present: bool = False,
    ) -> Descriptor:
        """Send a blob unless the registry has it. `blob` saves hashing it here."""
        described = blob or Descriptor.of(content)
        if even_if_present or not self._has(described):
            retrying(lambda: self._upload(content, described, progress))
        return described

    def download(self, blob: Descriptor, out: IO[bytes], progress: OnProgress = _quietly) -> None:
        """Write a blob to an empty stream, and resume it if the connection breaks.

        After any error, the stream holds bytes that have not been checked.
        """
        download = _Download(self._session, blob, out, progress)
        try:
            retrying(download.resume, out.tell)
        except NotFound:
            raise Corrupt(f"the blob {blob.sha256[:12]} is missing") from None

    def require_push(self) -> None:
        """Raise unless uploads are allowed."""
        self._do("POST", "blobs/uploads/", body=b"")

    def _do(
        self,
        method: str,
        path: str,
        headers: Optional[Dict[str, str]] = None,
        body: Optional[bytes] = None,
    ) -> None:
        url = self._session.url(path)
        retrying(lambda: self._session.send(method, url, headers, body)).close()

    def _manifest(self, tag: str) -> Optional[Tuple[str, bytes]]:
        def fetch() -> Tuple[str, bytes]:
            url = self._session.url("manifests/" + tag)
            response = self._session.send("GET", url, {"Accept": _ANY_MANIFEST})
            content = read_document(response)
            digest = "sha256:" + Descriptor.of(content).sha256
            claimed = response.getheader("Docker-Content-Digest", "")
            if claimed.startswith("sha256:") and claimed != digest:
                raise Corrupt(f"the manifest of {tag} does not match its digest")
            return digest, content

        try:
            return retrying(fetch)
        except NotFound:
            return None

    def _page_of_tags(self, url: str) -> Tuple[List[str], str]:
        def fetch() -> Tuple[List[str], str]:
            response = self._session.send("GET", url)
            tags = json_object(read_document(response, 64 << 20)).get("tags") or []
            if not isinstance(tags, list):
                raise Corrupt("its list of tags is not a list")
            link = re.search(r'<([^>]+)>\s*;[^,]*rel="?next', response.getheader("Link", ""))
            return list(map(str, tags)), linked(response, link.group(1)) if link else ""

        try:
            return retrying(fetch)
        except NotFound:  # Nothing has been pushed yet.
            return [], ""

    def _has(self, blob: Descriptor) -> bool:
        url = self._session.url("blobs/sha256:" + blob.sha256)
        try:
            with retrying(lambda: self._session.send("HEAD", url)) as response:
                return response.getheader("Content-Length", str(blob.size)) == str(blob.size)
        except Unavailable:
            raise
        except RegistryError:  # GHCR denies it for a new repository, and so may blob storage.
            return False

    def _upload(self, content: Content, blob: Descriptor, progress: OnProgress) -> None:
        """In one PUT, since registries disagree on the size of a chunk."""

        def stream() -> Iterator[bytes]:
            sent = 0
            for chunk in _chunks(content):
                chunk = chunk[: blob.size - sent]
                sent += len(chunk)
                yield chunk
                progress(sent / max(blob.size, 1))

        if isinstance(content, Path):
            os.close(os.open(str(content), os.O_RDONLY))  # Or its error would seem the network's.
        with self._session.send("POST", self._session.url("blobs/uploads/"), body=b"") as started:
            url = linked(started, started.getheader("Location", ""))
        url += ("&" if "?" in url else "?") + "digest=sha256:" + blob.sha256
        headers = {"Content-Type": _BYTES, "Content-Length": str(blob.size)}
        self._session.send("PUT", url, headers, stream).close()


class _Download:
    def __init__(
        self, session: RegistrySession, blob: Descriptor, out: IO[bytes], progress: OnProgress
    ) -> None:
        self._session, self._blob, self._out, self._progress = session, blob, out, progress
        self._digest = hashlib.sha256()

    def resume(self) -> None:
        blob, out = self._blob, self._out
        # Asked of the registry each time, since a redirect's signature soon expires.
        url = self._session.url("blobs/sha256:" + blob.sha256)
        headers = {"Range": f"bytes={out.tell()}-"} if out.tell() else {}
        with self._session.send("GET", url, headers) as response:
            if response.status != 206:
                out.seek(0)
                out.truncate()
                self._digest = hashlib.sha256()
            if response.length not in (None, blob.size - out.tell()):
                raise Corrupt(f"the blob {blob.sha256[:12]} has the wrong size")
            buffer = memoryview(bytearray(min(CHUNK_BYTES, blob.size)))
            while out.tell() < blob.size:
                with network_errors():
                    count = response.readinto(buffer[: blob.size - out.tell()])
                if not count:
                    raise Unavailable(f"the blob {blob.sha256[:12]} was cut short")
                self._digest.update(buffer[:count])
                out.write(buffer[:count])
                self._progress(out.tell() / blob.size)
        if self._digest.hexdigest() != blob.sha256:
            raise Corrupt(f"the blob {blob.sha256[:12]} does not match its digest")


def _media_type(kind: str) -> str:
    return f"application/vnd.trt-orchestrator.{kind}.v1+json"


def _descriptor(layer: Dict[str, Any]) -> Descriptor:
    digest, size = _DIGEST.fullmatch(layer["digest"]), layer["size"]
    if not digest or type(size) is not int or size < 0:
        raise TypeError
    return Descriptor(digest.group(1), size)


def _chunks(content: Content) -> Iterator[bytes]:
    if isinstance(content, bytes):
        yield content
        return
    with content.open("rb") as stream:
        yield from iter(lambda: stream.read(CHUNK_BYTES), b"")
