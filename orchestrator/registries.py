"""Reaching a registry as this user, and turning its failures into errors with a remedy."""

import io
import os
import shutil
import ssl
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from orchestrate_oci.address import RepositoryAddress
from orchestrate_oci.credentials import docker_folder, docker_login
from orchestrate_oci.errors import Corrupt, Denied, RegistryError, Unavailable, Untrusted
from orchestrate_oci.repository import Descriptor, Repository
from orchestrator.config.store import checked_repository
from orchestrator.errors import BuildFailed, InputError, Unreachable
from orchestrator.events import Reporter
from orchestrator.text import format_bytes, printable, read_text

DOCKER_CERTIFICATES = Path("/etc/docker/certs.d")
SYNC_SECONDS = 0.05


class DamagedArtifact(BuildFailed):
    """The registry works, but what it holds under one tag cannot be used."""


class RegistryDown(Unreachable):
    """It is not only refusing this user."""


def open_repository(text: str, ca_bundle: Path | None) -> Repository:
    """Nothing is contacted yet."""
    address = checked_repository(text, "The registry")
    tls = ssl.create_default_context()
    if sys.platform == "darwin":  # Python does not read the keychain.
        import certifi

        tls.load_verify_locations(certifi.where())
    if certificates := private_authorities(address, ca_bundle):
        tls.load_verify_locations(cadata=certificates)
    return Repository(address, docker_login, tls)


def private_authorities(address: RepositoryAddress, ca_bundle: Path | None) -> str:
    """The certificates of `ca_bundle`, and those that Docker trusts for this registry."""
    folders = (DOCKER_CERTIFICATES / address.host, docker_folder() / "certs.d" / address.host)
    certificates = _certificates_in(ca_bundle) if ca_bundle else ""
    for folder in folders:
        with suppress(InputError, OSError):  # Docker's may be for root alone.
            for path in sorted(folder.glob("*.crt")):
                certificates += _certificates_in(path)
    return certificates


def _certificates_in(path: Path) -> str:
    """Only the certificates, since they are sent to pods and the file may also hold a key."""
    begin, end = "-----BEGIN CERTIFICATE-----", "-----END CERTIFICATE-----"
    bodies = [part.partition(end)[0] for part in read_text(path).split(begin)[1:]]
    certificates = "".join(f"{begin}{body}{end}\n" for body in bodies)
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=certificates)
    except (ssl.SSLError, ValueError, TypeError):
        raise InputError(
            f"{path} holds no certificate in PEM form.",
            "Convert a DER file with: openssl x509 -inform der -in FILE",
        ) from None
    return certificates


@contextmanager
def registry_errors(address: RepositoryAddress) -> Iterator[None]:
    try:
        yield
    except RegistryError as error:
        name, why = f"The registry {address}", printable(str(error))
        if isinstance(error, Corrupt):
            raise DamagedArtifact(
                f"{name} holds something damaged: {why}.",
                "Build it again, or replace it with `orchestrate engines push --force`. If it "
                "stays damaged, delete its tag and run the registry's garbage collection.",
            ) from None
        if isinstance(error, Unavailable):
            remedy = "Check its address and its free space, then run the same command again."
            raise RegistryDown(f"{name} is unavailable: {why}.", remedy) from None
        if isinstance(error, Untrusted):
            raise Unreachable(
                f"{name} is not trusted: {why}.",
                "Name its CA's certificate as `ca_bundle` under [store]. If it has no TLS, "
                "start its address with http://.",
            ) from None
        if isinstance(error, Denied):
            raise Unreachable(
                f"{name} refused access: {why}.",
                f"Run `docker login {address.host}` with an account that has the right. "
                "With none to push, set `read_only = true` under [store].",
            ) from None
        remedy = "Check that the repository exists, its quota, and whether its tags may move."
        if address.plain_http:
            remedy += " If it has TLS, leave out http://."
        raise BuildFailed(f"{name} refused: {why}.", remedy) from None


def download_bytes(repository: Repository, blob: Descriptor, max_bytes: int) -> bytes:
    if blob.size > max_bytes:
        raise Corrupt(f"the blob {blob.sha256[:12]} is larger than {format_bytes(max_bytes)}")
    repository.download(blob, content := io.BytesIO())
    return content.getvalue()


def download_file(repository: Repository, blob: Descriptor, path: Path, reporter: Reporter) -> None:
    """`path` is a new file in a scratch folder, since it is left unchecked after an error."""
    if blob.size > (free := shutil.disk_usage(path.parent).free):
        raise BuildFailed(
            f"{repository.address} has {format_bytes(blob.size)} to send, "
            f"but only {format_bytes(free)} is free here.",
            "Free some space, for example with `orchestrate engines prune`.",
        )
    with path.open("xb") as stream, _syncing_meanwhile(stream.fileno()):
        repository.download(blob, stream, reporter.progress)


@contextmanager
def _syncing_meanwhile(descriptor: int) -> Iterator[None]:
    """Let the disk work while a file arrives, so that the last sync has little left to do."""
    done = threading.Event()

    def keep_syncing() -> None:
        while not done.wait(SYNC_SECONDS):
            os.fsync(descriptor)

    with ThreadPoolExecutor(1) as background:
        syncing = background.submit(keep_syncing)
        try:
            yield
        finally:
            done.set()
    syncing.result()  # Only one sync is told of a failed write.
